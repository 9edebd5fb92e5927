"""The real huggingface-hub client, against a Hub on loopback."""

import json
import logging
import shutil

import pytest
import yaml

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, read_json
from tests.support.commands import run
from tests.support.hub import READER, WRITER

REPO = "owner/quantized"
SOURCE_CARD = (
    "\ufeff---\r\nlicense: apache-2.0\r\nbase_model: owner/older\r\ntags: [moe]\r\n---\r\n# Tiny\r\nIts own words.\r\n"
)


@pytest.fixture
def hosted(hub, qwen, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "source")
    (source / "README.md").write_bytes(SOURCE_CARD.encode())
    (source / "tokenizer.json").write_text("{}")
    return hub.host("owner/tiny", source)


def weights_sent(hub):
    return sum(size for name, size in hub.sent.items() if name.endswith(".safetensors"))


def test_a_hub_id_is_pinned_and_converted(hub, hosted, converted, tmp_path):
    hub.commit("owner/tiny", {"config.json": b"{}"})
    report = moeconv.quantize("owner/tiny", tmp_path / "out", format="mxfp8", revision=hosted, device="cpu")
    assert (report.source.model, report.source.revision) == ("owner/tiny", hosted)
    assert_same_tensors(load(tmp_path / "out"), load(converted("mxfp8")))


def test_a_cached_model_converts_offline(hub, hosted, tmp_path, monkeypatch):
    moeconv.quantize("owner/tiny", tmp_path / "first", format="mxfp8", device="cpu")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert moeconv.quantize("owner/tiny", tmp_path / "second", format="mxfp8", device="cpu").source.revision == hosted
    assert_same_tensors(load(tmp_path / "second"), load(tmp_path / "first"))


def test_headers_alone_download_no_weights(hub, hosted, tmp_path):
    assert moeconv.inspect("owner/tiny").bits_per_weight == 16
    assert moeconv.verify("owner/tiny", headers_only=True).sound
    assert moeconv.quantize("owner/tiny", tmp_path / "out", format="nvfp4", dry_run=True).compatibility
    assert 0 < weights_sent(hub) < 20_000


@pytest.mark.parametrize(
    ("name", "revision", "message"), [("owner/none", None, "no such model"), ("owner/tiny", "v9", "no such revision")]
)
def test_a_model_that_the_hub_lacks(hosted, name, revision, message):
    with pytest.raises(MoeconvError, match=message):
        moeconv.inspect(name, revision=revision)


def test_quantize_push_download_and_verify(hub, hosted, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    words = ["quantize", "owner/tiny", "--format", "nvfp4", "-o", str(tmp_path / "out"), "--push", REPO, "--private"]
    result = run(*words)
    assert result.exit_code == 0 and f"{hub.url}/{REPO}/commit/" in result.stdout and hub.private[REPO]
    verification = moeconv.verify(REPO, source="owner/tiny")
    assert verification.sound and [check.ran for check in verification.checks[:3]] == [True] * 3

    card = hub.files(REPO)["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1]) == {
        "license": "apache-2.0",
        "tags": ["moe", "moeconv", "nvfp4"],
        "base_model": "owner/tiny",
        "base_model_relation": "quantized",
    }
    for words in (
        "Its own words.",
        "moeconv quantize owner/tiny --format nvfp4",
        f"vllm serve {REPO}",
        "| nvfp4 | 0.08",
        "sm100",
        "not run",
    ):
        assert words in card
    written = [*hub.files(REPO).values(), *(path.read_bytes() for path in (tmp_path / "out").iterdir())]
    assert not any(WRITER.encode() in data for data in [*written, result.output.encode(), caplog.text.encode()])
    assert not any(str(tmp_path).encode() in data for data in hub.files(REPO).values())


def test_a_local_source_leaves_no_path_and_text_stays_text(hub, converted, tmp_path):
    folder = shutil.copytree(converted("mxfp8"), tmp_path / "out")
    report = read_json(folder, "moeconv-report.json")
    report["checks"][0]["detail"] = "<script>alert(1)</script> | [x](y)\n# heading"
    (folder / "moeconv-report.json").write_text(json.dumps(report))
    card = moeconv.push(folder, REPO, base_model="owner/tiny", source=report["source"]["model"]).card
    assert not any(text in card for text in ("<script", "[x]", "\n# heading"))
    assert not any(str(tmp_path.parent).encode() in data for data in hub.files(REPO).values())


def test_a_new_push_replaces_old_shards_in_one_commit(hub, converted):
    moeconv.push(converted("nvfp4", max_shard_size="400kB"), REPO)
    hub.commit(REPO, hub.files(REPO) | {"notes.txt": b"mine"})
    before = len(hub.commits)
    done = moeconv.push(converted("mxfp8"), REPO)
    assert len(hub.commits) == before + 1 and "hf_quant_config.json" in done.deleted
    assert set(hub.files(REPO)) == {*done.files, ".gitattributes", "notes.txt"}
    for files in (commit for commit in hub.commits.values() if "config.json" in commit):
        assert set(json.loads(files["model.safetensors.index.json"])["weight_map"].values()) <= set(files)


@pytest.mark.parametrize("route", ["put", "batch", "commit", "create"])
@pytest.mark.parametrize("fault", ["drop", 429])
def test_a_dropped_connection_or_a_rate_limit(hub, converted, route, fault):
    hub.faults += [(route, fault, 0)] * 2
    moeconv.push(converted("mxfp8"), REPO, revision="v1")
    assert not hub.faults and "config.json" not in hub.files(REPO)
    assert hub.files(REPO, "v1")["model.safetensors"] == (converted("mxfp8") / "model.safetensors").read_bytes()


def test_an_interrupted_push_shows_nothing_and_resumes(hub, converted):
    folder = converted("nvfp4", max_shard_size="400kB")
    hub.faults.append(("put", 400, 2))
    with pytest.raises(MoeconvError, match="again: it resumes"):
        moeconv.push(folder, REPO)
    assert set(hub.files(REPO)) == {".gitattributes"}
    moeconv.push(folder, REPO)
    assert hub.calls["put"] == len(list(folder.glob("*.safetensors"))) + 1


@pytest.mark.parametrize(
    ("token", "message"), [("", "needs a token"), ("hf_wrong", "refused the token"), (READER, "may not write")]
)
def test_a_bad_token_is_found_before_converting(hub, qwen, token, message, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(MoeconvError, match=message) as failure:
        moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", push=REPO)
    assert not (tmp_path / "out").exists() and "hf_" not in str(failure.value)


def test_what_is_not_pushed(hub, converted, tmp_path):
    faulty = edited(
        converted("mxfp8"), tmp_path / "in", lambda all: all[f"{EXPERT}.up_proj.weight_scale"][0, 0].fill_(255)
    )
    with pytest.raises(MoeconvError, match=r"faulty, so nothing was pushed\. not-finite"):
        moeconv.push(faulty, REPO)
    result = run("push", converted("mxfp8"), REPO, "--dry-run")
    assert "## Compatibility" in result.stdout and "Would push" in result.stdout
    assert not hub.branches
    hub.commit(REPO, {})
    with pytest.raises(MoeconvError, match="exists and is public"):
        moeconv.push(converted("mxfp8"), REPO, private=True)
    assert not hub.files(REPO)


def test_a_working_folders_files_are_neither_pushed_nor_named(hub, qwen, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "run")
    for name in ("hf_token.txt", "slurm-123.out", "notes.txt"):
        (source / name).write_text("private")
    report = moeconv.quantize(source, tmp_path / "out", format="mxfp8", include="notes.txt", push=REPO)
    assert any("slurm-123.out" in warning for warning in report.warnings)
    assert "notes.txt" in hub.files(REPO) and "hf_token.txt" not in hub.files(REPO)
    assert not any(b"slurm-123" in data for data in hub.files(REPO).values())
