"""The Blackwell calls, through FlashInfer's real signatures and Python checks, down to a stand-in for the binary."""

import contextlib
from collections import defaultdict
from unittest import mock

import pytest
import torch
from flashinfer import fused_moe
from flashinfer.fused_moe import core
from flashinfer.gemm import gemm_base

import moeconv
from moeconv.kernels.archs import ARCHS
from moeconv.kernels.flashinfer.library import ACTIVATION_TYPES
from moeconv.kernels.table import KERNELS
from moeconv.numerics.tensor import dequantize
from moeconv.verification.checks.kernel import packed_for_probes
from moeconv.verification.checks.probes import make_probes
from tests.support.experts import CLAMPED, RELU2, SWIGLU, digest, make_experts
from tests.support.simulated_kernels import TRTLLM_STEMS
from tests.support.weights import gaussian, quantized
from tests.upstream.helpers import shuffle, swizzle

LAYERS = [(SWIGLU, False, 512, 256), (CLAMPED, True, 320, 192), (RELU2, False, 384, 192)]
CASES = [
    pytest.param(kernel, activation, biases, hidden, intermediate, id=f"{kernel.name}-{activation.kind}")
    for kernel in KERNELS.values()
    for activation, biases, hidden, intermediate in LAYERS
    if 90 not in kernel.archs and kernel.limit(activation, biases) is None
]


@pytest.mark.parametrize(("kernel", "activation", "biases", "hidden", "intermediate"), CASES)
def test_the_call_reaches_the_binary(kernel, activation, biases, hidden, intermediate, monkeypatch):
    experts = make_experts(kernel.weights, 4, hidden, intermediate, activation, biases)
    layer = packed_for_probes(kernel, experts, make_probes(experts.map(dequantize)))
    if kernel.provider == "cutile":  # its runner needs the GPU; test_flashinfer_layouts.py compares its weights
        (backend,) = layer.arguments["config"].backend
        runner = fused_moe.layer._BACKEND_RUNNERS[type(backend)]
        assert runner.supports_quant(layer.arguments["config"].quant)
        assert layer.arguments["weight_pack"].get_view(runner.backend_key)
        return
    binary = mock.Mock()
    for name in (*TRTLLM_STEMS, "fp8_per_tensor_scale_routed"):
        getattr(binary, f"trtllm_{name}_moe").return_value = [torch.zeros(8, layer.packing.sizes.output_rows)]
    monkeypatch.setattr(core, "get_trtllm_moe_sm100_module", lambda *_, **__: binary)
    monkeypatch.setattr(core, "get_cutlass_fused_moe_module", lambda *_, **__: binary)
    monkeypatch.setattr(core, "get_compute_capability", lambda _: (10, 0))
    monkeypatch.setattr(core, "device_support_pdl", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    functions = kernel.caller.entry_points(layer)
    for function in functions:
        output = layer(gaussian(8, hidden), torch.arange(8)[:, None] % 4, torch.ones(8, 1), function)
        assert output.shape == (8, hidden)
    assert len(binary.method_calls) == len(functions)


def test_the_enumerations():
    kinds = fused_moe.ActivationType
    assert {name: kinds(value).name for name, value in ACTIVATION_TYPES.items()} == {
        "swiglu": "Swiglu",
        "clamped-swiglu": "Swiglu",
        "relu2": "Relu2",
        "late-clamp-swiglu": "SwigluStep",
        "geglu": "GegluTanh",
        "situ": "Situ",
    }
    assert fused_moe.RoutingMethodType.Renormalize == core.Fp8QuantizationType.DeepSeekFp8 == 1
    assert fused_moe.WeightLayout.BlockMajorK == core.Fp8QuantizationType.MxFp8 == 2


def test_cutiles_architectures():
    archs_by_config = defaultdict(set)
    for kernel in KERNELS.values():
        if kernel.provider == "cutile":
            archs_by_config[kernel.options["config"]].update(kernel.archs)
    for config, archs in archs_by_config.items():
        assert archs == {arch for arch in ARCHS if getattr(fused_moe, config).supported(arch)}


@pytest.mark.parametrize("kernel", ["cutlass", "trtllm"])
def test_the_dense_gemm(kernel, monkeypatch):
    weight = quantized(gaussian(1, 160, 512), "mxfp8")
    linear = moeconv.pack_mxfp8_linear(weight.codes[0], weight.block_scales[0], kernel=kernel)
    codes = weight.codes
    scales = weight.block_scales
    if kernel == "trtllm":
        codes = shuffle(codes, interleave=False)
        scales = shuffle(scales, interleave=False)
    assert digest([linear.arguments["b"].T, linear.arguments["b_descale"]]) == digest([codes, swizzle(scales)])

    monkeypatch.setattr(gemm_base, "_check_mm_mxfp8_tensor_devices", lambda *_: None, raising=False)  # from 0.7.7 on
    monkeypatch.setattr(gemm_base, "is_sm12x_supported", lambda _: False)
    checks = gemm_base._check_mm_mxfp8_problem_size, getattr(gemm_base, f"_{kernel}_gemm_mxfp8_requirement")
    monkeypatch.setattr("flashinfer.mm_mxfp8", lambda **arguments: all(check(**arguments) for check in checks))
    assert linear(gaussian(5, 512)) is True
