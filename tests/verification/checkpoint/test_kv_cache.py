"""Each way in which a KV cache's declaration or scales can be wrong."""

import pytest
import torch

import moeconv
from tests.support.findings import fault_codes, warning_codes
from tests.support.kv_cache import ATTENTION, COMPRESSED_FP8, MODELOPT_FP8, scales_named, with_cache

SOUND = scales_named("{0}_proj.{0}_scale")
KEYS, VALUES = f"{ATTENTION[1]}.k_proj.k_scale", f"{ATTENTION[1]}.v_proj.v_scale"


def without(*names):
    return {name: scale for name, scale in SOUND.items() if name not in names}


def codes(result):
    """The faults, and the warnings about the cache."""
    return fault_codes(result), {code for code in warning_codes(result) if code.startswith("kv-")}


@pytest.mark.parametrize(
    ("scales", "faults", "warnings"),
    [
        (SOUND, [], []),
        (SOUND | {f"{ATTENTION[0]}.k_zero_point": torch.zeros(1)}, [], []),
        ({}, [], ["kv-scales-missing"]),
        (without(VALUES), [], ["kv-scales-incomplete"]),
        (without(KEYS, VALUES), [], ["kv-scales-incomplete"]),
        (without(KEYS), ["kv-scale-invalid"], []),
        (SOUND | {KEYS: torch.ones(4)}, ["kv-scale-invalid"], []),
        (SOUND | {KEYS: torch.ones(0)}, ["kv-scale-invalid"], []),
        (SOUND | {KEYS: torch.tensor(1)}, ["kv-scale-invalid"], []),
        (SOUND | {VALUES: torch.tensor(0.0)}, ["kv-scale-invalid"], []),
        (SOUND | {VALUES: torch.tensor(-0.1)}, ["kv-scale-invalid"], []),
        (SOUND | {VALUES: torch.tensor(torch.nan)}, ["kv-scale-invalid", "not-finite"], []),
        (scales_named("{0}_proj.output_scale"), ["kv-scale-misnamed"], []),
        (scales_named("{0}_cache_scale"), ["kv-scale-misnamed"], []),
        (scales_named("o_proj.{0}_scale"), ["kv-scale-misnamed"], []),
        (SOUND | {"model.layers.0.mlp.kv_scale": torch.tensor(0.1)}, ["kv-scale-misnamed"], []),
    ],
)
def test_planted_scales(converted, scales, faults, warnings, tmp_path):
    folder = with_cache(converted("nvfp4"), tmp_path, scales, kv_cache_scheme=MODELOPT_FP8)
    found_faults, found_warnings = codes(moeconv.verify(folder))
    assert (found_faults, found_warnings - {"kv-scales-ignored"}) == (set(faults), set(warnings))


def test_scales_without_a_declaration(converted, tmp_path):
    result = moeconv.verify(with_cache(converted("nvfp4"), tmp_path, SOUND), headers_only=True)
    assert "kv-scales-undeclared" in warning_codes(result)


@pytest.mark.parametrize(("heads", "is_sound"), [(4, True), (3, False)])
def test_scales_per_head(converted, heads, is_sound, tmp_path):
    scales, scheme = scales_named("{0}_scale", (heads, 1, 1)), COMPRESSED_FP8 | {"strategy": "attn_head"}
    folder = with_cache(converted("nvfp4", dialect="compressed-tensors"), tmp_path, scales, kv_cache_scheme=scheme)
    assert fault_codes(moeconv.verify(folder)) == (set() if is_sound else {"kv-scale-invalid"})


@pytest.mark.parametrize("scheme", [MODELOPT_FP8, COMPRESSED_FP8 | {"num_bits": 4}, "fp8"])
def test_a_scheme_that_vllm_refuses(converted, scheme, tmp_path):
    folder = with_cache(converted("nvfp4", dialect="compressed-tensors"), tmp_path, {}, kv_cache_scheme=scheme)
    assert fault_codes(moeconv.verify(folder, headers_only=True)) == {"kv-cache-refused"}


@pytest.mark.parametrize("scheme", [7, ["fp8"], {"num_bits": [8]}, {"num_bits": 8, "strategy": {}, "type": 1}, "int8"])
def test_a_cache_of_an_unknown_kind_is_unknown(converted, scheme, tmp_path):
    result = moeconv.verify(with_cache(converted("nvfp4"), tmp_path, {}, kv_cache_scheme=scheme), headers_only=True)
    assert result.sound and result.unknown == ["vllm", "sglang"]


@pytest.mark.parametrize(
    ("in_config", "in_file", "agree"),
    [(MODELOPT_FP8, "FP8", True), (MODELOPT_FP8, None, False), (None, "FP8", False), (MODELOPT_FP8, "NVFP4", False)],
)
def test_modelopts_two_configs(converted, in_config, in_file, agree, tmp_path):
    folder = with_cache(converted("nvfp4"), tmp_path, {}, {"kv_cache_quant_algo": in_file}, kv_cache_scheme=in_config)
    result = moeconv.verify(folder, engine="trtllm", headers_only=True)
    assert fault_codes(result) == (set() if agree else {"configs-disagree"})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("granitemoe", {("kv-scale-misnamed", "sglang")}),
        ("qwen3_moe", {("kv-scales-ignored", "sglang")}),
        ("deepseek_v3", {("kv-scales-ignored", "vllm"), ("kv-scale-misapplied", "sglang")}),
        ("minimax_m2", set()),
    ],
)
def test_what_each_familys_loader_does(converted, name, expected, tmp_path):
    folder = with_cache(converted("nvfp4", name), tmp_path, SOUND, kv_cache_scheme=MODELOPT_FP8)
    findings = [finding for finding in moeconv.verify(folder).findings if finding.code.startswith("kv-")]
    assert {(finding.code, *finding.engines) for finding in findings} == expected


def test_a_scale_that_differs_from_the_sources_under_another_name(converted, tmp_path):
    source = with_cache(converted("nvfp4"), tmp_path / "in", SOUND, kv_cache_scheme=MODELOPT_FP8)
    name = f"{ATTENTION[0]}.v_scale"
    scales = scales_named("{0}_scale", (1,), torch.bfloat16)
    plain = converted("nvfp4", dialect="compressed-tensors")
    same = with_cache(plain, tmp_path / "same", scales, kv_cache_scheme=COMPRESSED_FP8)
    assert moeconv.verify(same, source=source).sound
    other = with_cache(plain, tmp_path / "other", scales | {name: scales[name] * 1.1}, kv_cache_scheme=COMPRESSED_FP8)
    (fault,) = [finding for finding in moeconv.verify(other, source=source).findings if finding.severity == "fault"]
    assert (fault.code, fault.tensors) == ("tensor-changed", [name])
