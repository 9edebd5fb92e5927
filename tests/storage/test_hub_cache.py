"""The Hub's cache, with the store of Xet files that its repositories share."""

import hashlib
import shutil
from pathlib import Path

import huggingface_hub
import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.storage.hub import locate

SHARD = "model-00001-of-00003.safetensors"


@pytest.fixture
def contents(qwen):
    return {path.name: path.read_bytes() for path in qwen.iterdir()} | {"tokenizer.json": b'{"model": {}}'}


@pytest.fixture
def cache(hub, tmp_path):
    return tmp_path / "hub-cache"


@pytest.fixture
def shared_store(cache, monkeypatch):
    """After each download of a large file, the library's own code moves it to the store, as it does with Xet."""
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    plain_download = huggingface_hub.hf_hub_download

    def download(repo, name, **options):
        link = Path(plain_download(repo, name, **options))
        blob = link.parent.parent.parent / "blobs" / link.readlink().name
        if name.endswith((".safetensors", "tokenizer.json")) and not blob.is_symlink():
            xet_hash = hashlib.sha256(b"xet" + blob.read_bytes()).hexdigest()
            assert store.publish_blob_to_shared_store(
                blob_path=str(blob), xet_hash=xet_hash, cache_dir=cache, expected_size=blob.stat().st_size
            )
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


@pytest.mark.parametrize("given_as", ["id", "snapshot", "links"])
def test_a_cached_tokenizer_is_copied(hub, cache, shared_store, contents, given_as, tmp_path):
    hub.commit("owner/tiny", contents)
    files = locate("owner/tiny")
    files.fetch(["tokenizer.json"] if given_as == "id" else list(contents))
    assert (files.folder / "tokenizer.json").resolve().is_relative_to(cache / "blobs")
    (tmp_path / "links").mkdir()
    for path in files.folder.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    model = {"id": "owner/tiny", "snapshot": files.folder, "links": tmp_path / "links"}[given_as]
    moeconv.quantize(model, tmp_path / "out", format="mxfp8", device="cpu")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == contents["tokenizer.json"]


def test_a_blob_that_links_out_of_the_cache_is_not_copied(hub, contents, tmp_path):
    hub.commit("owner/tiny", contents)
    files = locate("owner/tiny")
    files.fetch(list(contents))
    blob = (files.folder / "tokenizer.json").resolve()
    blob.symlink_to(blob.rename(tmp_path / "private"))
    report = moeconv.quantize(files.folder, tmp_path / "out", format="mxfp8", dry_run=True)
    assert "tokenizer.json" not in report.files and "tokenizer.json" in report.warnings[0]


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.parametrize("other_repo", ["owner/tiny", "owner/other"])
def test_dropping_frees_only_what_nothing_else_uses(hub, cache, contents, other_repo, has_store, request, tmp_path):
    if has_store:
        request.getfixturevalue("shared_store")
    hub.commit(other_repo, {"config.json": b"{}", "renamed.safetensors": contents[SHARD]})
    other = locate(other_repo)
    other.fetch(["renamed.safetensors"])
    hub.commit("owner/tiny", contents)
    moeconv.quantize("owner/tiny", tmp_path / "out", format="mxfp8", device="cpu", keep_source=False)

    assert (other.folder / "renamed.safetensors").read_bytes() == contents[SHARD]
    assert all(path.exists() for path in cache.rglob("*"))
    stored = [path.read_bytes() for path in cache.rglob("*") if path.is_file() and not path.is_symlink()]
    kept = [name for data in stored for name in contents if name.endswith(".safetensors") and data == contents[name]]
    assert kept == [SHARD]
    for manifest in cache.glob("blobs/*/*.refs"):
        assert {(cache / user).resolve() for user in manifest.read_text().split()} == {manifest.with_suffix("")}


@pytest.mark.parametrize(
    ("path", "name", "revision"),
    [
        (f"models--owner--tiny/snapshots/{'a' * 40}", "tiny", "a" * 40),
        ("run/snapshots/step-100", "step-100", None),
        (f"run/snapshots/{'a' * 40}", "a" * 40, None),
        ("models--owner--tiny/snapshots/mine", "mine", None),
    ],
)
def test_only_a_snapshot_of_the_cache_has_a_revision(qwen, path, name, revision, tmp_path):
    files = locate(shutil.copytree(qwen, tmp_path / path))
    assert (files.name, files.revision) == (name, revision)


def test_the_home_of_an_unknown_user():
    with pytest.raises(MoeconvError, match="unknown home folder"):
        locate("~no-such-user/x")
