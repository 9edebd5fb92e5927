"""moeconv's packed bytes against FlashInfer's helpers. These tests need FlashInfer, and a few need a GPU."""

from dataclasses import replace

import flashinfer
import pytest
import torch
from flashinfer import fused_moe
from flashinfer.fused_moe import core, prepare

from moeconv.kernels import steps
from moeconv.kernels.flashinfer.cutile import weight_view
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.table import KERNELS
from moeconv.numerics.tensor import dequantize
from tests.support.experts import RELU2, SWIGLU, digest, fixed_bytes, make_experts
from tests.support.layout_cases import CASES, known_answers
from tests.upstream.helpers import (
    cutile_view,
    for_each_expert,
    needs_hopper,
    swizzle,
    swizzle_bf16,
    up_then_gate,
    upstream_digest,
)

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
STEPS = [
    ([steps.INTERLEAVE], lambda stack: for_each_expert(core.reorder_rows_for_gated_act_gemm, stack)),
    ([steps.SHUFFLE_16], lambda stack: for_each_expert(flashinfer.shuffle_matrix_a, stack, 64)),
    ([steps.SHUFFLE_32], lambda stack: for_each_expert(flashinfer.shuffle_matrix_a, stack, 128)),
    ([steps.BLOCK_MAJOR_K], lambda stack: for_each_expert(core.convert_to_block_layout, stack, 128)),
    ([steps.FOLD_SM90], fused_moe.interleave_moe_scales_for_sm90_mixed_gemm),
    (steps.SWIZZLE, swizzle),
    (steps.MIX_SM90, lambda stack: fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(stack.cuda(), "fp4")),
]


@pytest.mark.parametrize(("sequence", "helper"), STEPS, ids=[sequence[-1].name for sequence, _ in STEPS])
def test_each_step(sequence, helper):
    if sequence is steps.MIX_SM90 and not HOPPER:
        pytest.skip("the helper is a Hopper kernel")
    stack = fixed_bytes("step", (2, 192, 256), torch.uint8)
    assert digest([steps.apply_steps(sequence, stack)]) == digest([helper(stack)])


def described(tensors):
    return {name: (tensor.dtype, tensor.shape, digest([tensor])) for name, tensor in tensors.items()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_each_layout(case):
    if needs_hopper(case) and not HOPPER:
        pytest.skip("the helper gives this layout only on Hopper")
    assert upstream_digest(case) == case.packed_digest() == known_answers()[case.key]
    if case.kernel.provider == "cutile":
        layer = PackedLayer.of(case.kernel, case.experts(), top_k=1)
        assert described(weight_view(layer)) == described(cutile_view(case.kernel, case.experts()))


def with_largest_code_and_power_of_two_scales(stack):
    codes = stack.codes.clone()
    codes[:, ::128, ::128] = 448
    return replace(stack, codes=codes).map(lambda part: part if part.itemsize == 1 else part.log2().round().exp2())


def prepared_by_flashinfer(kernel_id, experts):
    w1, _, w2, _ = up_then_gate(experts.map(lambda stack: dequantize(stack, torch.bfloat16)))
    options = {
        "num_local_experts": 4,
        "hidden_size": 256,
        "intermediate_size": 128,
        "activation": fused_moe.SwiGLU() if experts.activation.gated else fused_moe.ReLU2(),
    }
    input_scales = {"hidden_states_scale_global": 4.0, "intermediate_scale_global": 8.0}
    if kernel_id == "C2":
        return prepare.prepare_cutlass_fp8_per_tensor_weights(w1, w2, **options, **input_scales)
    if kernel_id == "C3":
        return prepare.prepare_cutlass_fp8_block_weights(w1, w2, **options)
    if kernel_id == "T1":
        return prepare.prepare_trtllm_bf16_weights(w1, w2, **options)
    if kernel_id == "T2":
        deepseek = fused_moe.QuantFormat.DeepSeekFp8
        quant = fused_moe.QuantConfig(weight=deepseek, activation=deepseek)
        return prepare.prepare_trtllm_fp8_block_weights(w1, w2, quant=quant, **options)
    return prepare.prepare_trtllm_fp8_per_tensor_weights(w1, w2, **options, **input_scales)


@pytest.mark.parametrize("activation", [SWIGLU, RELU2], ids=lambda activation: activation.kind)
@pytest.mark.parametrize(("kernel_id", "shared_count"), [("C2", 2), ("C3", 4), ("T1", 2), ("T2", 4), ("T4", 5)])
def test_the_helpers_that_quantize_for_themselves(kernel_id, shared_count, activation):
    """On weights whose scales are powers of two, FlashInfer's rounding and moeconv's agree."""
    kernel = KERNELS[kernel_id]
    limit = kernel.limit(activation, biases=False)
    if limit:
        pytest.skip(limit)
    experts = make_experts(kernel.weights, activation=activation)
    if kernel.weights:
        experts = experts.map(with_largest_code_and_power_of_two_scales)
    experts = replace(experts, input_scale=torch.full((4,), 0.25), down_input_scale=torch.full((4,), 0.125))
    arguments = dict(PackedLayer.of(kernel, experts, top_k=1).arguments)
    prepared = prepared_by_flashinfer(kernel_id, experts)

    if kernel_id == "C2":
        keys = ("fc1_dequant_scale", "fc2_act_quant_scale", "fc2_dequant_scale", "fc1_act_dequant_scale")
        for scale, key in zip(arguments["quant_scales"], keys, strict=True):
            assert torch.equal(scale, prepared[key].expand(scale.shape)), key
    elif kernel_id == "C3":
        arguments["fc1_block_scale"], arguments["fc2_block_scale"] = arguments["quant_scales"]
    shared_keys = prepared.keys() & arguments.keys()
    assert len(shared_keys) == shared_count
    for key in shared_keys:
        assert arguments[key].shape == prepared[key].shape, key
        assert digest([arguments[key]]) == digest([prepared[key]]), key


def int4_that_flashinfer_rounds_alike(fmt, least_code):
    """Return experts and their BF16 values. Each group holds `least_code`, from which FlashInfer finds its scale."""

    def change(stack):
        low, high = (nibble.clamp(min=least_code + 8) for nibble in (stack.codes % 16, stack.codes // 16))
        low[..., ::16] = least_code + 8
        return replace(stack, codes=low + 16 * high, block_scales=stack.block_scales.log2().round().exp2())

    experts = make_experts(fmt, hidden=512, intermediate=256).map(change)
    w1, _, w2, _ = up_then_gate(experts.map(lambda stack: dequantize(stack, torch.bfloat16)))
    return experts, w1, w2


INT4_SIZES = {"num_local_experts": 4, "hidden_size": 512, "intermediate_size": 256}


def test_the_helper_that_quantizes_for_t7(monkeypatch):
    monkeypatch.setattr(  # the real one is compiled, for Blackwell
        "flashinfer.quantization.fp4_quantization.block_scale_interleave", lambda scales: swizzle_bf16(scales[None])
    )
    experts, w1, w2 = int4_that_flashinfer_rounds_alike("int4", least_code=-8)
    arguments = PackedLayer.of(KERNELS["T7"], experts, top_k=1).arguments
    prepared = prepare.prepare_trtllm_mxint4_weights(w1, w2, **INT4_SIZES)
    for gemm in ("gemm1", "gemm2"):
        assert torch.equal(arguments[f"{gemm}_weights"], prepared[f"{gemm}_weights"])
        assert digest([arguments[f"{gemm}_weights_scale"]]) == digest([prepared[f"{gemm}_weights_scale"]])


@pytest.mark.skipif(not HOPPER, reason="the helper is a Hopper kernel")
def test_the_helper_that_quantizes_for_c8():
    experts, w1, w2 = int4_that_flashinfer_rounds_alike("int4a8", least_code=-7)
    experts = replace(experts, input_scale=torch.ones(4), down_input_scale=torch.ones(4))
    arguments = PackedLayer.of(KERNELS["C8"], experts, top_k=1).arguments
    parts = ("expert_scales", "act_scale", "zero", "alpha")
    names = [f"{matrix}_{part}" for part in parts for matrix in ("fc1", "fc2")]
    ours = dict(zip(names, arguments["quant_scales"], strict=True))
    ours |= {name: arguments[name] for name in ("fc1_expert_weights", "fc2_expert_weights")}
    prepared = prepare.prepare_cutlass_w4a8_weights(w1.cuda(), w2.cuda(), **INT4_SIZES)
    assert described(ours) == described(prepared)
