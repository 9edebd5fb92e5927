"""Zeros are a fault only where no working model has them."""

import pytest

import moeconv
from tests.support.checkpoints import edited
from tests.support.edits import configure, zero_bytes
from tests.support.findings import fault_codes, warning_codes


@pytest.mark.parametrize("name", ["embed_tokens", "lm_head", "0.self_attn.k_proj", "o_proj", "1.self_attn.q_norm"])
def test_zeros_that_no_model_has(qwen, name, tmp_path):
    assert fault_codes(moeconv.verify(edited(qwen, tmp_path, zero_bytes(name)))) == {"tensor-dead"}


def test_quantized_attention_of_zeros(whole_nvfp4, tmp_path):
    folder = edited(whole_nvfp4, tmp_path, zero_bytes(r"0\.self_attn\.v_proj\.weight$"))
    assert fault_codes(moeconv.verify(folder)) == {"tensor-dead"}


@pytest.mark.parametrize(
    ("model", "name", "is_dead"),
    [
        ("qwen3_next", "layernorm|q_norm", False),
        ("qwen3_next", "dt_bias", False),
        ("qwen3_next", "linear_attn.norm", True),
        ("qwen3_next", "in_proj_qkvz", True),
        ("deepseek_v32", "indexer.wk", True),
        ("deepseek_v3", "correction_bias", False),
        ("deepseek_v3", "kv_a_layernorm", True),
        ("deepseek_v3", "layers.0.mlp.up_proj", True),
    ],
)
def test_it_depends_on_the_family(family, model, name, is_dead, tmp_path):
    result = moeconv.verify(edited(family(model)[0], tmp_path, zero_bytes(name)))
    assert fault_codes(result) == ({"tensor-dead"} if is_dead else set())
    assert "tensor-zero" not in warning_codes(result)


def test_a_norm_of_an_unknown_family_is_only_a_warning(qwen, tmp_path):
    result = moeconv.verify(edited(qwen, tmp_path, zero_bytes("model.norm"), configure(model_type="novel_moe")))
    assert result.sound
    assert "tensor-zero" in warning_codes(result)


def test_only_an_output_projection_is_cleared_by_a_source_with_the_same_zeros(qwen, tmp_path):
    switched_off = edited(qwen, tmp_path / "merged", zero_bytes("1.self_attn.o_proj"))
    assert moeconv.verify(switched_off, source=switched_off).sound
    assert fault_codes(moeconv.verify(switched_off, source=qwen)) == {"tensor-changed"}
    no_router = edited(qwen, tmp_path / "broken", zero_bytes("mlp.gate.weight"))
    assert fault_codes(moeconv.verify(no_router, source=no_router)) == {"tensor-dead"}
