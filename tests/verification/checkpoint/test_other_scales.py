"""The scales of the KV cache and of inputs, in each dialect's convention."""

import pytest
import torch

import moeconv
from tests.support.checkpoints import edited
from tests.support.edits import add, change_all, declare
from tests.support.findings import fault_codes, warning_codes

FP8_CACHE = declare(kv_cache_scheme={"num_bits": 8, "type": "float", "dynamic": False})
MISTAKES = [torch.reciprocal, lambda scale: scale / 10_000]


@pytest.mark.parametrize(
    ("value", "is_sound"),
    [(0.02, True), (1.0, True), (0.0, False), (-0.02, False), (torch.inf, False), (1e-7, False), (500.0, False)],
)
def test_a_kv_cache_scale(converted, value, is_sound, tmp_path):
    with_scale = add("model.layers.0.self_attn.k_proj.k_scale", torch.tensor(value))
    faults = fault_codes(moeconv.verify(edited(converted("nvfp4"), tmp_path, with_scale, FP8_CACHE)))
    assert faults - {"not-finite"} == (set() if is_sound else {"kv-scale-invalid"})


def test_nvidias_scales_of_one_and_cache_without_scales(whole_nvfp4, tmp_path):
    result = moeconv.verify(edited(whole_nvfp4, tmp_path, change_all("input_scale", torch.ones_like), FP8_CACHE))
    assert result.sound
    assert {"input-scale-unset", "kv-scales-missing"} <= warning_codes(result)


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("projection", ["down_proj", "o_proj", "q_proj"])
def test_a_measured_input_scale_that_is_far_off(whole_nvfp4, projection, mistake, tmp_path):
    folder = edited(whole_nvfp4, tmp_path, change_all(f"{projection}.input_scale", mistake))
    assert fault_codes(moeconv.verify(folder)) == {"input-scale-invalid"}


@pytest.mark.parametrize("mistake", [torch.reciprocal, lambda divisor: divisor * 10_000])
def test_a_divisor_that_is_far_off(converted, mistake, tmp_path):
    divisors = converted("nvfp4", dialect="compressed-tensors")
    folder = edited(divisors, tmp_path, change_all("down_proj.input_global_scale", mistake))
    assert fault_codes(moeconv.verify(folder)) == {"input-scale-invalid"}


@pytest.mark.parametrize(("gain", "is_sound"), [(1, True), (10, False)])
def test_a_scale_a_little_above_the_bound_is_wrong_only_if_its_reciprocal_fits(qwen, gain, is_sound, tmp_path):
    source = edited(qwen, tmp_path / "in", change_all("post_attention_layernorm.weight", lambda weight: weight * gain))
    moeconv.quantize(source, tmp_path / "out", format="nvfp4", device="cpu")
    enlarged = edited(tmp_path / "out", tmp_path / "large", change_all("down_proj.input_scale", lambda x: x * 10))
    assert moeconv.verify(enlarged).sound == is_sound


def test_one_large_row_explains_a_large_scale(qwen, tmp_path):
    def enlarge_a_neuron(tensors):
        for projection in ("gate_proj", "up_proj"):
            tensors[f"model.layers.1.mlp.experts.3.{projection}.weight"][5] *= 20

    moeconv.quantize(edited(qwen, tmp_path / "in", enlarge_a_neuron), tmp_path / "out", format="nvfp4", device="cpu")
    assert moeconv.verify(tmp_path / "out").sound
