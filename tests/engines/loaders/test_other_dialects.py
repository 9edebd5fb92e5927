"""The forms of Quark, `w4afp8` and ModelOpt that moeconv only reads, against the real loaders."""

import re

import pytest

import moeconv
from moeconv.engines.registry import DEFAULT_TARGETS
from tests.engines.loaders.sources import source_release
from tests.support import encoders, other_dialects
from tests.support.findings import fault_codes
from tests.support.other_dialects import FP8_CHANNEL, FP8_TENSOR, FP8_TOKEN, MXFP4, quark_config, quark_layer
from tests.support.published import ROUTED, declare, quantize, unquantized_linears, w4afp8, with_scales

PER_TOKEN = quark_layer(FP8_CHANNEL, FP8_TOKEN)
SCALES = with_scales("weight_scale")


@pytest.mark.parametrize("engine", DEFAULT_TARGETS)
@pytest.mark.parametrize(
    ("encode", "layer"),
    [(encoders.fp8_tensor, quark_layer(FP8_TENSOR, FP8_TENSOR)), (other_dialects.fp8_rows, PER_TOKEN)],
)
def test_quarks_fp8_loads(loaders, zoo, engine, encode, layer, tmp_path):
    release = source_release(zoo, "qwen3_moe")
    quantize(release, r"_proj\.weight$", encode, SCALES)
    folder = declare(release, quark_config(layer, unquantized_linears(release))).save(tmp_path)
    assert loaders[engine].verdict(folder) == "ok"
    assert not fault_codes(moeconv.verify(folder, engine=engine, headers_only=True))


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_verify_knows_when_sglang_fuses_quarks_shared_expert(loaders, zoo, name, tmp_path):
    release = source_release(zoo, name)
    quantize(release, ROUTED, encoders.mxfp4, SCALES)
    quantize(release, r"shared_experts\.\w+\.weight$", other_dialects.fp8_rows, SCALES)
    shared = {name.removesuffix(".weight"): PER_TOKEN for name in release.values if "shared" in name}
    config = quark_config(quark_layer(MXFP4, MXFP4), unquantized_linears(release), shared)
    folder = declare(release, config).save(tmp_path)
    faults = fault_codes(moeconv.verify(folder, engine="sglang", headers_only=True))
    verdict = loaders["sglang"].verdict(folder)
    assert (verdict == "ok") == ("shared-expert-fusion" not in faults), verdict


@pytest.mark.parametrize("engine", DEFAULT_TARGETS)
def test_modelopts_experts_per_channel_do_not_load(loaders, zoo, engine, tmp_path):
    release = source_release(zoo, "qwen3_moe")
    quantize(release, ROUTED, other_dialects.fp8_rows, SCALES)
    config = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    folder = declare(release, config | {"ignore": unquantized_linears(release)}).save(tmp_path)
    assert loaders[engine].verdict(folder).startswith("FAIL")


@pytest.mark.parametrize("name", ["deepseek_v3", "glm_moe_dsa"])
def test_w4afp8_loads(loaders, zoo, name, tmp_path):
    release = w4afp8(source_release(zoo, name))
    # SGLang finds each input scale, and compares it with the one that is there, which the judge has overwritten.
    assert "input_scales of w1 and w3" in loaders["sglang"].verdict(release.save(tmp_path / "whole"))
    release.drop("input_scale$")
    folder = release.save(tmp_path / "without")
    # vLLM's method has room for the shapes of compressed-tensors, and does not use them.
    for engine, flags, absent in (("vllm", ["--any-width"], "weight_shape"), ("sglang", [], "input_scale")):
        verdict = loaders[engine].verdict(folder, flags)
        assert re.fullmatch(rf"FAIL never written: (\S+_{absent}(, )?)+", verdict), verdict
