"""Success means that the output holds these weights, whole."""

import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import moeconv
from moeconv import MoeconvError
from moeconv.storage.checksums import file_checksums, matches_checksum
from moeconv.storage.header import TensorInfo
from moeconv.storage.shards import SameShard, plan_shards
from moeconv.storage.spans import Span, Written, checksum_of
from tests.support.checkpoints import assert_same_tensors, load, make_qwen
from tests.support.interruptions import ONE_THREAD, After, Notices, leave_unfinished

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def source(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "in")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def flip_a_bit(path):
    """The size and the time of modification stay as they are."""
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("parent", ["models", "snapshots"])
def test_other_weights_with_equal_sizes_and_times_are_not_done_already(qwen, parent, tmp_path):
    source = shutil.copytree(qwen, tmp_path / parent / "step-100")
    moeconv.quantize(source, tmp_path / "out", **ONE_THREAD)
    twin = shutil.copytree(source, tmp_path / "twin" / parent / "step-100")
    for folder in (twin, source):
        flip_a_bit(folder / SHARD)
        with pytest.raises(MoeconvError, match="holds an earlier conversion"):
            moeconv.quantize(folder, tmp_path / "out", **ONE_THREAD)


def test_a_changed_tokenizer_is_not_done_already(source, tmp_path):
    moeconv.quantize(source, tmp_path / "out", **ONE_THREAD)
    (source / "tokenizer.json").write_text("[]")
    with pytest.raises(MoeconvError, match="holds an earlier conversion"):
        moeconv.quantize(source, tmp_path / "out", **ONE_THREAD)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "hf_quant_config.json"])
def test_a_damaged_output_is_not_done_already(source, name, tmp_path):
    options = ONE_THREAD | {"format": "nvfp4"}
    first = moeconv.quantize(source, tmp_path / "out", **options)
    assert moeconv.quantize(source, tmp_path / "out", **options) == first
    flip_a_bit(tmp_path / "out" / name)
    with pytest.raises(MoeconvError, match=f"{name} has changed since it was written. Pass --overwrite"):
        moeconv.quantize(source, tmp_path / "out", **options)


@given(
    data=st.binary(min_size=1, max_size=64),
    spans=st.lists(st.tuples(st.integers(0, 63), st.integers(1, 20))),
    position=st.integers(0),
)
def test_a_checksum_covers_every_byte_whichever_parts_were_recorded(tmp_path_factory, data, spans, position):
    folder = tmp_path_factory.getbasetemp()
    (folder / "parts").write_bytes(data)
    inside = [Span("parts", offset, length) for offset, length in spans if offset + length <= len(data)]
    checksum = file_checksums(folder, ["parts"], [Written(span, checksum_of(folder, span)) for span in inside])["parts"]
    assert matches_checksum(folder, "parts", checksum)
    changed = bytearray(data)
    changed[position % len(data)] ^= 1
    (folder / "parts").write_bytes(changed)
    assert not matches_checksum(folder, "parts", checksum)


@pytest.mark.parametrize("how", ["renamed into place", "rewritten", "shortened"])
def test_a_source_that_is_replaced_during_the_run(source, how, tmp_path):
    other = make_qwen(tmp_path / "other", shards=3, seed=1)
    replace = {
        "renamed into place": lambda: (other / SHARD).rename(source / SHARD),
        "rewritten": lambda: flip_a_bit(source / SHARD),
        "shortened": lambda: os.truncate(source / SHARD, 100),
    }
    with pytest.raises(MoeconvError, match=f"{SHARD} changed during the run"):
        moeconv.quantize(source, tmp_path / "out", **ONE_THREAD, progress=After(10, replace[how]))
    assert not (tmp_path / "out" / "config.json").exists()


def test_an_unrelated_file_does_not_block_a_resume(source, converted, tmp_path):
    leave_unfinished(source, tmp_path / "out")
    for name in ("slurm-123.out", "README.md"):
        (source / name).write_text("added meanwhile")
    notices = Notices()
    moeconv.quantize(source, tmp_path / "out", **ONE_THREAD, progress=notices)
    assert "Resuming" in notices.text and (tmp_path / "out" / "README.md").exists()
    assert_same_tensors(load(tmp_path / "out"), load(converted("mxfp8")))


def test_a_changed_digit_in_the_journal_is_not_believed(qwen, converted, tmp_path):
    leave_unfinished(qwen, tmp_path, format="nvfp4")
    journal = tmp_path / ".moeconv-partial" / ".journal-0"
    text, count = re.subn(r'("input_amax": \[)', r"\g<1>9", journal.read_text(), count=1)
    journal.write_text(text)
    moeconv.quantize(qwen, tmp_path, **ONE_THREAD | {"format": "nvfp4"})
    assert count == 1
    assert_same_tensors(load(tmp_path), load(converted("nvfp4")))


def test_no_header_passes_the_limit_of_safetensors(tmp_path):
    tensors = [TensorInfo(f"{index}{'é' * 100_000}", "U8", (1,)) for index in range(200)]
    plan = plan_shards([SameShard([tensor]) for tensor in tensors], None)
    names = []
    for shard in plan.shards:
        (tmp_path / shard.name).write_bytes(shard.header.ljust(shard.nbytes, b"\0"))
        with safe_open(tmp_path / shard.name, "pt") as file:
            names += file.keys()
    assert len(plan.shards) == 2 and len(names) == 200


def test_overwrite_keeps_a_users_file_inside_a_copied_folder(source, tmp_path):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("template")
    moeconv.quantize(source, tmp_path / "out", **ONE_THREAD)
    moeconv.quantize(source, tmp_path / "out", **ONE_THREAD, overwrite=True)
    users_file = tmp_path / "out" / "additional_chat_templates" / "mine.jinja"
    users_file.write_text("my work")
    with pytest.raises(MoeconvError, match=r"holds something else: additional_chat_templates/mine.jinja"):
        moeconv.quantize(source, tmp_path / "out", **ONE_THREAD, overwrite=True)
    assert users_file.read_text() == "my work"


def test_overwrite_leaves_a_source_that_links_into_the_output(converted, tmp_path):
    output = shutil.copytree(converted("mxfp8"), tmp_path / "out")
    (tmp_path / "links").mkdir()
    for path in output.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    with pytest.raises(MoeconvError, match=r"links into it. moeconv never changes a source"):
        moeconv.dequantize(tmp_path / "links", output, overwrite=True)
    assert_same_tensors(load(tmp_path / "links"), load(converted("mxfp8")))
