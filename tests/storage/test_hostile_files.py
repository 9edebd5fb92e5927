"""Whatever a checkpoint holds, reading it ends in a result or in an error of our own."""

import json
import shutil
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moeconv
from moeconv import MoeconvError
from moeconv.storage.files import Files
from moeconv.storage.header import read_header
from moeconv.units import parse_size
from tests.support.checkpoints import read_json

INDEX = "model.safetensors.index.json"
WORDS = st.sampled_from(
    ["fp8", "modelopt", "NVFP4", "MIXED_PRECISION", "float", "BF16", "U8", "gpt_oss", "re:", "*", "", "\0", "../x"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.integers(0, 300) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def shard(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=None):
    return {"dtype": "U8", "shape": shape or [end - begin], "data_offsets": [begin, end]}


def paths(value, prefix=()):
    if isinstance(value, list):
        value = dict(enumerate(value[:2]))
    if not isinstance(value, dict):
        return
    for key, child in value.items():
        yield (*prefix, key)
        yield from paths(child, (*prefix, key))


def replace_one(data, document, extra_keys=()):
    *parents, last = data.draw(st.sampled_from([*paths(document), *((key,) for key in extra_keys)]))
    target = document
    for key in parents:
        target = target[key]
    target[last] = data.draw(JSON)
    return document


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("model.safetensors", (2**40).to_bytes(8, "little") + b"{}", "file-damaged"),
        ("model.safetensors", shard(b'{"a":' + b"[" * 200_000 + b"]" * 200_000 + b"}"), "file-damaged"),
        ("model.safetensors", shard({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "file-damaged"),
        ("model.safetensors", shard({"a": entry(0, 4, [2**62, 2**62])}, bytes(4)), "file-damaged"),
        ("config.json", b'{"a":' * 100 + b"1" + b"}" * 100, "over-limit"),
        ("config.json", b'{"a": [' + b"0," * 9_000_000 + b"0]}", "over-limit"),
        (
            "config.json",
            b'{"quantization_config": {"quant_method": "mxfp8"}, "num_experts": 1000000000000}',
            "config-invalid",
        ),
        (INDEX, b'{"weight_map": {"a": "../../secret.safetensors"}}', "path-escapes"),
        (INDEX, b'{"weight_map": {"a": "/secret.safetensors"}}', "path-escapes"),
    ],
    ids=range(9),
)
def test_a_refusal_in_bounded_memory(converted, name, content, code, tmp_path):
    folder = shutil.copytree(converted("mxfp8"), tmp_path / "model")
    (folder / name).write_bytes(content)
    assert [finding.code for finding in moeconv.verify(folder).findings] == [code]
    tracemalloc.start()
    with pytest.raises(MoeconvError):
        moeconv.inspect(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(content) + 2**21


@settings(max_examples=300)
@given(data=st.data())
def test_fuzzed_headers(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "fuzzed-header"
    folder.mkdir(exist_ok=True)
    content = bytearray(shard(replace_one(data, {"a": entry(0, 4, [2, 2]), "b": entry(4, 6)}), bytes(6)))
    for position, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=1)
    ):
        content[position] = byte
    (folder / "x").write_bytes(content)
    with suppress(MoeconvError):
        tensors = read_header(Files(folder, "fuzzed"), "x")
        assert sum(tensor.nbytes for tensor in tensors) == 6
        assert all(tensor.offset + tensor.nbytes <= len(content) for tensor in tensors)


@pytest.mark.parametrize(
    ("fmt", "name"),
    [
        ("nvfp4", "config.json"),
        ("mxfp4", "config.json"),
        ("fp8-block", "config.json"),
        ("nvfp4", INDEX),
        ("nvfp4", "hf_quant_config.json"),
        ("nvfp4", "moeconv-report.json"),
    ],
)
def test_fuzzed_configs(converted, fmt, name, tmp_path):
    folder = shutil.copytree(converted(fmt), tmp_path / "model")
    extra = ["text_config", "vision_config", "auto_map", "num_nextn_predict_layers", "swiglu_limit", "n_shared_experts"]

    @settings(max_examples=80)
    @given(data=st.data())
    def check(data):
        (folder / name).write_text(json.dumps(replace_one(data, read_json(converted(fmt), name), extra)))
        with suppress(MoeconvError):
            assert moeconv.verify(folder, headers_only=True).checks[0].ran
        with suppress(MoeconvError):
            assert moeconv.quantize(folder, tmp_path / "out", format="mxfp8", dry_run=True).output_bytes

    check()


@given(number=st.integers(1, 999), unit=st.sampled_from([("MB", 10**6), (" gb", 10**9), ("KiB", 1024), ("", 1)]))
def test_sizes_as_people_type_them(number, unit):
    assert parse_size(f" {number}{unit[0]} ") == number * unit[1]
