"""Tensors that every layer lacks, which no comparison between layers can show."""

from pathlib import Path

import pytest

import moeconv
from tests.support.checkpoints import edited
from tests.support.edits import configure, drop, rename
from tests.support.families import SETTINGS

UNKNOWN_FAMILY = configure(model_type="novel_moe")


def missing(folder):
    findings = moeconv.verify(folder, headers_only=True).findings
    return [name for finding in findings if finding.code == "tensor-missing" for name in finding.tensors]


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        *(("qwen3_moe", absent) for absent in ("o_proj", "k_proj", "self_attn", "input_layernorm", "post_attention")),
        ("qwen2_moe", "shared_expert_gate"),
        ("deepseek_v3", "kv_b_proj"),
        ("deepseek_v3", "q_a_layernorm"),
        ("deepseek_v3", "layers.0.mlp"),
        ("deepseek_v3", "layers.0.mlp.up_proj"),
        ("qwen3_next", "linear_attn.out_proj"),
        ("qwen3_5_moe", "in_proj_z"),
        ("qwen3_vl_moe", "embed_tokens"),
        ("nemotron_h", "o_proj"),
    ],
)
def test_a_tensor_that_every_layer_lacks(family, name, absent, tmp_path):
    found = missing(edited(family(name)[0], tmp_path, drop(absent)))
    assert found
    assert all(absent in tensor for tensor in found)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_final_norm_of_every_family(family, name, tmp_path):
    def drop_final_norm(tensors):
        (norm,) = (key for key in tensors if key.endswith(("model.norm.weight", "norm_f.weight")))
        del tensors[norm]

    assert missing(family(name)[0]) == []
    expected = "norm_f.weight" if name.startswith("nemotron_h") else "norm.weight"
    assert missing(edited(family(name)[0], tmp_path, drop_final_norm)) == [expected]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ["lm_head.weight"]), ({"tie_word_embeddings": True}, []), ({"model_type": "novel_moe"}, [])],
)
def test_a_head_is_needed_unless_it_may_be_tied(qwen, settings, expected, tmp_path):
    assert missing(edited(qwen, tmp_path, drop("lm_head"), configure(**settings))) == expected


@pytest.mark.parametrize("absent", ["mlp.gate.", "o_proj", "model.norm"])
def test_an_unknown_family(qwen, absent, tmp_path):
    found = missing(edited(qwen, tmp_path, drop(absent), UNKNOWN_FAMILY))
    assert found
    assert all(absent.removeprefix("model.") in tensor for tensor in found)


def test_an_unknown_family_may_use_other_names(qwen, tmp_path):
    def rename_modules(tensors):
        for old, new in (("mlp.gate.", "mlp.chooser."), ("o_proj", "dense"), ("model.norm", "model.ln_f")):
            rename(old, new)(tensors)

    assert missing(edited(qwen, tmp_path, rename_modules, UNKNOWN_FAMILY)) == []


@pytest.mark.parametrize("name", ["source", "calibrated"])
def test_stored_checkpoints_are_whole(name):
    assert missing(Path(__file__).parents[2] / "stored" / "v1" / name) == []
