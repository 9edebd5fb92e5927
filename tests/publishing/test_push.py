"""What `push` uploads, deletes and refuses."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.models.model import open_model
from moeconv.publishing.api import check_before_converting
from moeconv.report import Evaluation, TaskResult
from moeconv.storage.hub import locate
from moeconv.storage.records import read_evaluation
from tests.support.checkpoints import EXPERT, edited, read_json
from tests.support.commands import run
from tests.support.hub import READER
from tests.support.interruptions import Notices

REPO = "owner/quantized"
STORED = Path(__file__).parents[1] / "stored/v1/calibrated"


def store_evaluation(folder, evaluation):
    (folder / "moeconv-eval.json").write_text(json.dumps(evaluation.to_dict()))


def as_snapshot(folder, cache, shared):
    """Lay a model out as the Hub's cache does. With `shared`, the files lie in the store of the whole cache."""
    repository = cache / "models--owner--cached"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for path in folder.iterdir():
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        blob = repository / "blobs" / digest
        if shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True, exist_ok=True)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        blob.write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{digest}")
    return snapshot


@pytest.mark.parametrize("branch", [None, "new"])
def test_only_the_replaced_shards_and_their_descriptions_are_deleted(hub, folder, branch):
    kept = ["gguf/model-Q4_K_M.gguf", "lora/adapter_model.safetensors", "eval/results.pkl", "spk_dict.pt"]
    kept += ["audio_tokenizer/model.safetensors", "adapter_model.safetensors", "recipe.yaml"]
    stale = ["hf_quant_config.json", "model-00001-of-00009.safetensors", "moeconv-eval.json", "odd/name.safetensors"]
    index = json.dumps({"weight_map": {"a": "odd/name.safetensors", "b": "eval/results.pkl"}}).encode()
    hub.commit(REPO, dict.fromkeys(kept + stale, b"old") | {"model.safetensors.index.json": index})
    assert moeconv.push(folder, REPO, revision=branch, dry_run=True).deleted == stale
    notices = Notices()
    done = moeconv.push(folder, REPO, revision=branch, progress=notices)
    assert done.deleted == stale and set(hub.files(REPO, branch or "main")) == {*kept, *done.files}
    assert "keeps adapter_model.safetensors, which" in notices.text


@pytest.mark.parametrize("index", [b"{", b'{"weight_map": [1]}', b'{"weight_map": {"a": []}}'])
def test_a_damaged_index_on_the_hub_is_replaced(hub, folder, index):
    hub.commit(REPO, {"model.safetensors.index.json": index, "model-1-of-2.safetensors": b"old"})
    assert moeconv.push(folder, REPO).deleted == ["model-1-of-2.safetensors"]


def test_the_base_model_is_replaced_only_by_force(hub, qwen, folder, tmp_path):
    before = hub.host("owner/tiny", qwen)
    made = tmp_path / "made"
    moeconv.quantize("owner/tiny", made, format="mxfp8", device="cpu")
    for model, options in ((made, {}), (folder, {"base_model": "owner/tiny"}), (folder, {"source": "owner/tiny"})):
        with pytest.raises(MoeconvError, match=r"base model.*--force"):
            moeconv.push(model, "Owner/TINY", **options)
    with pytest.raises(MoeconvError, match="base model"):
        moeconv.push(made, "owner/tiny", revision="main", base_model="owner/other")
    moeconv.push(made, "owner/tiny", revision="mxfp8")
    assert hub.branches["owner/tiny"]["main"] == before and "Owner/TINY" not in hub.branches
    assert "base_model" not in moeconv.push(made, "owner/tiny", force=True).card
    assert "moeconv-report.json" in hub.files("owner/tiny")


def test_a_failed_evaluation_is_published_only_by_force_and_says_so(hub, folder):
    assert "Not run: no evaluation" in moeconv.push(folder, REPO, dry_run=True).card
    store_evaluation(folder, Evaluation(tasks=[TaskResult("gsm8k", "acc", 500, 10.0, 80.0, "paired", 77, 4, False)]))
    with pytest.raises(MoeconvError, match="failed evaluation on gsm8k"):
        moeconv.push(folder, REPO)
    assert not hub.branches
    assert run("push", folder, REPO, "--force").exit_code == 0
    assert b"FAILED its evaluation" in hub.files(REPO)["README.md"]
    assert json.loads(hub.files(REPO)["moeconv-eval.json"])["passed"] is False


@pytest.mark.parametrize(("tokens", "is_a_pass"), [(99, False), (100, True)])
def test_an_old_pass_on_too_few_tokens_is_not_presented_as_one(hub, folder, tokens, is_a_pass):
    (result,) = read_evaluation(locate(STORED)).texts
    store_evaluation(folder, Evaluation([replace(result, tokens=tokens, passed=True)]))
    notices = Notices()
    section = moeconv.push(folder, REPO, dry_run=True, progress=notices).card.partition("## Evaluation")[2]
    assert ("passed" in section) is is_a_pass
    assert ("gives no verdict" not in section) is is_a_pass
    assert ("fewer than 100 tokens" not in notices.text) is is_a_pass


def test_force_does_not_publish_a_faulty_model(hub, converted, folder, tmp_path):
    faulty = edited(
        converted("mxfp8"), tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.up_proj.weight_scale"][0, 0].fill_(255)
    )
    (folder / "model.safetensors").unlink()
    for model, code in ((faulty, "not-finite"), (folder, "file-missing")):
        with pytest.raises(MoeconvError, match=f"faulty, so nothing was pushed. {code}"):
            moeconv.push(model, REPO, force=True)
    assert not hub.branches


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "moeconv-recipe.toml",
        "moeconv-eval.json",
        "moeconv-report.json",
        "moeconv-rescaling.json",
        "model.safetensors.index.json",
        "config.json",
        "hf_quant_config.json",
        "model.safetensors",
    ],
)
def test_a_link_out_of_the_folder_is_refused(hub, folder, tmp_path, name, cached):
    model = as_snapshot(folder, tmp_path / "cache", shared=False) if cached else folder
    outside = tmp_path / "outside"
    outside.write_bytes((model / name).read_bytes() if (model / name).exists() else b"secret")
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to(outside)
    with pytest.raises(MoeconvError, match=f"{name} links out"):
        moeconv.push(model, REPO, force=True)
    assert not hub.branches


def test_a_record_that_links_to_a_secret_in_the_folder_is_refused(hub, folder):
    (folder / ".env").write_text("secret")
    (folder / "moeconv-recipe.toml").symlink_to(".env")
    with pytest.raises(MoeconvError, match="links to a file that is not the model's"):
        moeconv.push(folder, REPO, force=True)


def test_a_side_file_that_links_out_is_left_behind(hub, folder, tmp_path):
    (tmp_path / "outside").write_text("secret")
    for name in ("README.md", "tokenizer.json"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(tmp_path / "outside")
    notices = Notices()
    moeconv.push(folder, REPO, include="*", progress=notices)
    assert not any(b"secret" in data for data in hub.files(REPO).values()) and "README.md" in notices.text


@pytest.mark.parametrize("shared", [False, True])
def test_a_snapshot_in_the_hub_cache_is_pushed_whole(hub, folder, tmp_path, shared):
    done = moeconv.push(as_snapshot(folder, tmp_path / "cache", shared), REPO)
    assert hub.files(REPO)["model.safetensors"] == (folder / "model.safetensors").read_bytes()
    assert "Its own words." in done.card


def test_other_files_go_up_only_when_included(hub, folder):
    for name in ("hf_token.txt", "notes.csv"):
        (folder / name).write_text("text")
    assert run("push", folder, REPO, "--include", "*.csv").exit_code == 0
    assert "notes.csv" in hub.files(REPO) and "hf_token.txt" not in hub.files(REPO)


def test_the_hub_judges_the_card_before_anything_is_made(hub, folder):
    (folder / "README.md").write_text("---\nlicense: bogus\n---\n")
    with pytest.raises(MoeconvError, match=r'refuses the card.*"license" must be one of'):
        moeconv.push(folder, REPO)
    assert not hub.branches and not hub.blobs


@pytest.mark.parametrize("route", ["create", "put", "commit"])
@pytest.mark.parametrize("status", [400, 403])
def test_an_error_gives_the_reason_of_the_hub(hub, folder, route, status):
    hub.faults.append((route, status, 0))
    with pytest.raises(MoeconvError, match=f"{status}: planted"):
        moeconv.push(folder, REPO)


def test_a_local_fine_tune_is_not_published_as_the_model_that_it_began_as(hub, qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(qwen, tmp_path / "secret-runs/tuned")
    (source / "config.json").write_text(json.dumps(read_json(source, "config.json") | {"_name_or_path": "owner/base"}))
    moeconv.quantize("secret-runs/tuned", tmp_path / "out", format="mxfp8", device="cpu")
    assert "owner/base" not in moeconv.push("out", REPO).card
    card = moeconv.push("out", REPO, base_model="owner/base").card
    assert (
        "base_model: owner/base" in card and "moeconv quantize tuned --format mxfp8 --device cpu --output out" in card
    )
    assert not any(b"secret-runs" in data for data in hub.files(REPO).values())


def test_no_local_path_is_in_the_uploaded_records(hub, folder):
    report = read_json(folder, "moeconv-report.json")
    report["warnings"].append(f"{report['source']['model']}/id_rsa and '/home/secret/key' were left behind.")
    report["checks"][1]["detail"] = "It failed (cannot open ~/secret/kernel.so)."
    (folder / "moeconv-report.json").write_text(json.dumps(report))
    (result,) = read_evaluation(locate(STORED)).texts
    names = ["/home/secret/a/test.txt", "secret/test.txt", "owner/set:en:test"]
    store_evaluation(folder, Evaluation([replace(result, text=name) for name in names]))
    moeconv.push(folder, REPO)
    for private in ("secret", str(Path(report["source"]["model"]).parent), report["output"]):
        assert not any(private.encode() in data for data in hub.files(REPO).values())
    published = [text.text for text in read_evaluation(locate(REPO)).texts]
    assert published == ["test.txt", "test.txt (2)", "owner/set:en:test"]


def test_what_is_known_before_converting(hub, qwen, tmp_path, monkeypatch):
    source = shutil.copytree(qwen, tmp_path / "source")

    def check(**options):
        check_before_converting(
            REPO, open_model(source), **{"private": False, "base_model": None, "force": False} | options
        )

    check()
    assert not hub.branches
    for base_model, message in (("not an id", "not a Hub id"), (REPO.upper(), "base model")):
        with pytest.raises(MoeconvError, match=message):
            check(base_model=base_model)
    (source / "README.md").write_text("---\nlicense: bogus\n---\n")
    with pytest.raises(MoeconvError, match="refuses the card"):
        check()
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    head = hub.commit(REPO, {"README.md": b"---\nlicense: other\n---\n"})
    with pytest.raises(MoeconvError, match="cannot keep the metadata's license"):
        check()
    check(force=True)
    monkeypatch.setenv("HF_TOKEN", READER)
    with pytest.raises(MoeconvError, match=r"may not write.*No write access"):
        check(force=True)
    assert hub.branches == {REPO: {"main": head}}


def test_quantize_refuses_its_own_source_before_converting(hub, qwen, tmp_path):
    before = hub.host("owner/tiny", qwen)
    with pytest.raises(MoeconvError, match="base model"):
        moeconv.quantize("owner/tiny", tmp_path / "out", format="mxfp8", device="cpu", push="OWNER/tiny")
    assert not (tmp_path / "out").exists() and hub.branches == {"owner/tiny": {"main": before}}


def test_quantize_makes_no_repository_when_the_output_is_refused(hub, qwen, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").write_text("mine")
    with pytest.raises(MoeconvError, match="holds something else"):
        moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", device="cpu", push=REPO)
    assert not hub.branches


def test_quantize_pushes_what_it_included(hub, qwen, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "source")
    (source / "extra").mkdir()
    (source / "extra/notes.csv").write_text("text")
    moeconv.quantize(source, tmp_path / "out", format="mxfp8", device="cpu", include=["extra/*.csv"], push=REPO)
    assert "extra/notes.csv" in hub.files(REPO) and b"--include 'extra/*.csv'" in hub.files(REPO)["README.md"]
