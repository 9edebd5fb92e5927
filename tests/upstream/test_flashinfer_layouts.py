"""Our bytes against FlashInfer's helpers. These need FlashInfer; only a few need a GPU."""

from dataclasses import replace

import flashinfer
import pytest
import torch
from flashinfer import fused_moe
from flashinfer.fused_moe import core, prepare

from moeconv.kernels import steps
from moeconv.kernels.flashinfer.cutile import weight_view
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packing import Packing
from moeconv.kernels.table import KERNELS
from tests.support.experts import RELU2, SWIGLU, digest, fixed_bytes, make_experts
from tests.support.layout_cases import CASES, experts_of, known_answers, our_digest
from tests.upstream.helpers import cutile, each_expert, needs_hopper, swizzle, up_then_gate, upstream_digest

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
STEPS = [
    ([steps.INTERLEAVE], lambda stack: each_expert(core.reorder_rows_for_gated_act_gemm, stack)),
    ([steps.SHUFFLE_16], lambda stack: each_expert(flashinfer.shuffle_matrix_a, stack, 64)),
    ([steps.SHUFFLE_32], lambda stack: each_expert(flashinfer.shuffle_matrix_a, stack, 128)),
    ([steps.BLOCK_MAJOR_K], lambda stack: each_expert(core.convert_to_block_layout, stack, 128)),
    ([steps.FOLD_SM90], fused_moe.interleave_moe_scales_for_sm90_mixed_gemm),
    (steps.SWIZZLE, swizzle),
    (steps.MIX_SM90, lambda stack: fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(stack.cuda(), "fp4")),
]


def layer_of(kernel, experts):
    packing = Packing.of(kernel.layout, experts)
    return PackedLayer(kernel, packing, packing.pack(experts))


@pytest.mark.parametrize(("ours", "theirs"), STEPS, ids=[each[-1].name for each, _ in STEPS])
def test_each_step(ours, theirs):
    if ours is steps.MIX_SM90 and not HOPPER:
        pytest.skip("the helper is a Hopper kernel")
    stack = fixed_bytes("step", (2, 192, 256), torch.uint8)
    assert digest([steps.apply_steps(ours, stack)]) == digest([theirs(stack)])


@pytest.mark.parametrize("case", CASES)
def test_each_layout(case):
    if needs_hopper(case) and not HOPPER:
        pytest.skip("the helper gives this layout only on Hopper")
    assert upstream_digest(case) == our_digest(case) == known_answers()[case]
    if (kernel := CASES[case][0]).backend == "cutile":
        ours, theirs = weight_view(layer_of(kernel, experts_of(case)))[1], cutile(kernel, experts_of(case))
        described = (
            {key: (each.dtype, each.shape, digest([each])) for key, each in view.items()} for view in (ours, theirs)
        )
        assert next(described) == next(described)


@pytest.mark.parametrize("activation", [SWIGLU, RELU2], ids=lambda each: each.kind)
@pytest.mark.parametrize("name", ["C2", "C3", "T1", "T2", "T4"])
def test_the_helpers_that_quantize_for_themselves(name, activation):
    """On weights whose scales are powers of two, their rounding and ours agree."""
    kernel, gated = KERNELS[name], activation.gated
    if kernel.limit(activation, False):
        pytest.skip(kernel.limit(activation, False))
    experts = make_experts(kernel.weights, activation=activation)
    if kernel.weights:
        experts = experts.map(with_largest_code_and_round_scales)
    inputs = {"input_scale": torch.full((4,), 0.25), "down_input_scale": torch.full((4,), 0.125)}
    ours = layer_of(kernel, replace(experts, **inputs)).arguments
    w1, _, w2, _ = up_then_gate(experts.map(lambda stack: stack.decode(torch.bfloat16)) if kernel.weights else experts)
    given = {"num_local_experts": 4, "hidden_size": 256, "intermediate_size": 128}
    given["activation"] = fused_moe.SwiGLU() if gated else fused_moe.ReLU2()
    static = {"hidden_states_scale_global": 4.0, "intermediate_scale_global": 8.0}
    quant = fused_moe.QuantConfig(
        weight=fused_moe.QuantFormat.DeepSeekFp8, activation=fused_moe.QuantFormat.DeepSeekFp8
    )
    theirs = {
        "C2": lambda: prepare.prepare_cutlass_fp8_per_tensor_weights(w1, w2, **given, **static),
        "C3": lambda: prepare.prepare_cutlass_fp8_block_weights(w1, w2, **given),
        "T1": lambda: prepare.prepare_trtllm_bf16_weights(w1, w2, **given),
        "T2": lambda: prepare.prepare_trtllm_fp8_block_weights(w1, w2, quant=quant, **given),
        "T4": lambda: prepare.prepare_trtllm_fp8_per_tensor_weights(w1, w2, **given, **static),
    }[name]()
    if name == "C2":
        keys = ("fc1_dequant_scale", "fc2_act_quant_scale", "fc2_dequant_scale", "fc1_act_dequant_scale")
        for mine, key in zip(ours["quant_scales"], keys, strict=True):
            assert torch.equal(mine, theirs[key].expand(mine.shape)), key
    elif name == "C3":
        ours = ours | dict(zip(("fc1_block_scale", "fc2_block_scale"), ours["quant_scales"], strict=True))
    shared = theirs.keys() & ours.keys()
    assert len(shared) == {"C2": 2, "C3": 4, "T1": 2, "T2": 4, "T4": 5}[name]
    for key in shared:
        assert (ours[key].shape, digest([ours[key]])) == (theirs[key].shape, digest([theirs[key]])), key


def with_largest_code_and_round_scales(stack):
    codes = stack.codes.clone()
    codes[:, ::128, ::128] = 448
    rounded = replace(stack, codes=codes).map(lambda part: part if part.itemsize == 1 else part.log2().round().exp2())
    return rounded
