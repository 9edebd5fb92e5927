"""Faults in the files, the config and the tensors' names, dtypes and shapes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import moeconv
from tests.support.checkpoints import edited, read_json
from tests.support.corpus import STRUCTURE, UP, Case
from tests.support.edits import add, add_third_layer, configure, declare, skip_only
from tests.support.findings import fault_codes, warning_codes

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", STRUCTURE)
def test_the_headers_show_exactly_these_faults(converted, name, tmp_path):
    case = STRUCTURE[name]
    result = moeconv.verify(case.build(converted, tmp_path), headers_only=True)
    assert fault_codes(result) == {case.code, *case.also} - {None}


@pytest.mark.parametrize(
    ("code", "case"),
    [
        ("kv-scales-missing", Case(None, "nvfp4", config=declare(kv_cache_scheme={"num_bits": 8}))),
        ("mtp-dropped", STRUCTURE["mtp dropped"]),
        ("code-missing", Case(None, "mxfp8", config=configure(auto_map={"AutoConfig": "settings.Config"}))),
    ],
)
def test_a_warning_leaves_it_valid(converted, code, case, tmp_path):
    result = moeconv.verify(case.build(converted, tmp_path))
    assert result.sound
    assert warning_codes(result) == {code}


@pytest.fixture
def sharded(converted, tmp_path):
    return shutil.copytree(converted("nvfp4", max_shard_size="400kB"), tmp_path / "model")


def delete_a_shard(first, second):
    first.unlink()


def cut_a_shard_short(first, second):
    first.write_bytes(first.read_bytes()[:-1])


def duplicate_a_shard(first, second):
    save_file(load_file(first) | load_file(second), second)


def lose_a_listed_tensor(first, second):
    tensors = load_file(first)
    del tensors[next(iter(tensors))]
    save_file(tensors, first)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (delete_a_shard, "file-missing"),
        (cut_a_shard_short, "file-damaged"),
        (duplicate_a_shard, "tensor-duplicated"),
        (lose_a_listed_tensor, "index-mismatch"),
    ],
)
def test_damaged_shards(sharded, damage, code):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    damage(first, second)
    assert fault_codes(moeconv.verify(sharded)) == {code}


def test_a_tensor_that_the_index_omits(sharded):
    index = read_json(sharded, INDEX)
    del index["weight_map"][f"{UP}.weight"]
    (sharded / INDEX).write_text(json.dumps(index))
    result = moeconv.verify(sharded)
    assert result.sound
    assert warning_codes(result) - {"tokenizer-missing"} == {"index-stale"}


def test_a_damaged_side_file(sharded):
    (sharded / "tokenizer_config.json").write_text("{")
    assert fault_codes(moeconv.verify(sharded)) == {"file-damaged"}


def test_a_quantized_layer_beyond_the_last(converted, tmp_path):
    folder = edited(converted("nvfp4"), tmp_path, add_third_layer)
    assert fault_codes(moeconv.verify(folder)) == {"mtp-quantized", "mtp-undeclared", "tensor-unexpected"}


def test_a_packed_checkpoint(converted):
    packed = converted("mxfp8", kernel="cutile", arch="sm90", packed=True)
    assert fault_codes(moeconv.verify(packed)) == {"packed"}


def test_a_router_with_too_few_rows(qwen, tmp_path):
    folder = edited(qwen, tmp_path, add("model.layers.0.mlp.gate.weight", torch.ones(3, 256)))
    assert fault_codes(moeconv.verify(folder)) == {"tensor-shape"}


def test_more_experts_per_token_than_there_are(converted, tmp_path):
    folder = edited(converted("mxfp8"), tmp_path, config=configure(num_experts_per_tok=5))
    assert fault_codes(moeconv.verify(folder)) == {"config-mismatch"}


@pytest.mark.parametrize("pattern", ["re:(", r"re:(.*)*(.*)*(.*)*(?:.|\w)*\1\2\3\d{9}", "re:(x{9999}){9999}"])
def test_hostile_patterns_in_the_skip_list(converted, pattern, tmp_path):
    folder = Case(None, "mxfp4", config=skip_only(pattern)).build(converted, tmp_path)
    assert fault_codes(moeconv.verify(folder)) in ({"config-invalid"}, {"over-limit"})
