"""Linears that an engine joins must have one format and one scale, in other tools' output and in ours."""

import pytest
import torch

import moeconv
from moeconv.engines.registry import SERVING_ENGINES
from moeconv.models.fusions import known_fusions
from tests.support.checkpoints import edited, load
from tests.support.corpus import also_quantized
from tests.support.edits import encode, scale, unquantize
from tests.support.findings import fault_codes, warning_codes

ATTENTION = "model.layers.0.self_attn"


def test_every_fusion_names_known_engines():
    assert {engine for fusion in known_fusions() for engine in fusion.engines or ()} <= set(SERVING_ENGINES)


def test_in_proj_z_with_its_own_global_scale(converted, tmp_path):
    folder = also_quantized(None, "nvfp4", "in_proj_qkv|in_proj_z", "qwen3_5_moe").build(converted, tmp_path)
    (fault,) = (finding for finding in moeconv.verify(folder).findings if finding.severity == "fault")
    assert fault.code == "global-scales-differ"
    assert fault.tensor.endswith("in_proj_z")


def test_a_tower_is_held_to_the_same_rule(converted, tmp_path):
    case = also_quantized(None, "fp8", "vision_model.*q_proj", "llama4")
    assert "fused-unlike" in fault_codes(moeconv.verify(case.build(converted, tmp_path), headers_only=True))


@pytest.mark.parametrize(("fmt", "faults"), [("fp8-block", set()), ("nvfp4", {"cannot-be-quantized"})])
def test_vllm_decodes_only_an_fp8_key_projection_of_the_indexer(converted, fmt, faults, tmp_path):
    folder = also_quantized(None, fmt, "indexer.wk", "deepseek_v32").build(converted, tmp_path)
    assert fault_codes(moeconv.verify(folder, engine="vllm", headers_only=True)) == faults


def test_unequal_input_scales_clip_only_where_they_are_divisors(whole_nvfp4, tmp_path):
    multipliers = edited(whole_nvfp4, tmp_path / "multipliers", scale(f"{ATTENTION}.k_proj.input_scale", 0.25))
    result = moeconv.verify(multipliers)
    assert result.sound
    assert "input-scales-differ" in warning_codes(result)

    moeconv.convert(whole_nvfp4, tmp_path / "converted", dialect="compressed-tensors")
    narrowed = scale(f"{ATTENTION}.k_proj.input_global_scale", 4)
    divisors = edited(tmp_path / "converted", tmp_path / "divisors", narrowed)
    assert fault_codes(moeconv.verify(divisors)) == {"input-scales-differ"}


def test_our_attention_takes_along_the_gates_that_vllm_joins_to_it(zoo, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('format = "fp8"\nattention = "fp8"')
    moeconv.quantize(zoo("glm5_next"), tmp_path / "out", recipe=recipe, device="cpu")
    gates = {name: tensor for name, tensor in load(tmp_path / "out").items() if name.endswith(".f_a_proj.weight")}
    assert {tensor.dtype for tensor in gates.values()} == {torch.float8_e4m3fn}
    assert not {"fused-unlike", "second-rounding"} & {item.code for item in moeconv.verify(tmp_path / "out").findings}

    apart = edited(tmp_path / "out", tmp_path / "apart", unquantize("f_a_proj"))
    unlike = [item for item in moeconv.verify(apart, headers_only=True).findings if item.code == "fused-unlike"]
    assert [item.engines for item in unlike] == [["vllm"]]


def test_ling_keeps_its_beta_projection_apart_only_beside_fp8_blocks(zoo, tmp_path):
    for fmt, is_unlike in (("fp8-block", False), ("fp8", True)):
        moeconv.quantize(zoo("bailing_hybrid"), tmp_path / fmt, format=fmt, device="cpu")
        folder = edited(tmp_path / fmt, tmp_path / f"{fmt}-edited", encode(r"layers\.0\.attention\.[qkvfg]_proj", fmt))
        codes = {finding.code for finding in moeconv.verify(folder, headers_only=True).findings}
        assert ("fused-unlike" in codes) == is_unlike
