"""Each kernel's bytes from FlashInfer's own helpers. Run this module to print the known answers."""

import json
from typing import NamedTuple

import flashinfer
import torch
from flashinfer import fused_moe
from flashinfer.fused_moe import core, prepare

from tests.support.experts import digest
from tests.support.layout_cases import CASES


class Tensors(NamedTuple):
    """The weights and block scales of FC1 and FC2, under FlashInfer's names for them."""

    w1: torch.Tensor
    w1_scale: torch.Tensor | None
    w2: torch.Tensor
    w2_scale: torch.Tensor | None


def up_then_gate(experts):
    """Return the tensors as FlashInfer's helpers take them."""
    halves = [stack for stack in (experts.up, experts.gate) if stack is not None]
    if isinstance(experts.up, torch.Tensor):
        return Tensors(torch.cat(halves, 1), None, experts.down, None)
    codes = torch.cat([half.codes for half in halves], 1)
    if experts.up.block_scales is None:
        return Tensors(codes, None, experts.down.codes, None)
    scales = torch.cat([half.block_scales for half in halves], 1)
    return Tensors(codes, scales, experts.down.codes, experts.down.block_scales)


def for_each_expert(function, stack, *arguments):
    return torch.stack([function(matrix, *arguments) for matrix in stack.view(torch.uint8)])


def swizzle(scales):
    return prepare._swizzle_cutile_fp4_scales(scales.view(torch.uint8), scale_block_size=16)


def swizzle_bf16(scales):
    """FlashInfer's Python swizzles bytes alone. Its C++ gives BF16 scales the same order, so each byte goes apart."""
    planes = scales.view(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([swizzle(plane.contiguous()) for plane in planes], -1).flatten(-2).view(torch.bfloat16)


def twos_complement(codes):
    """Return our INT4 codes as FlashInfer's helpers take them."""
    low, high = ((nibble.int() - 8) % 16 for nibble in (codes % 16, codes // 16))
    return (low + 16 * high).byte()


def shuffle(stack, interleave):
    if interleave:
        stack = for_each_expert(core.reorder_rows_for_gated_act_gemm, stack)
    return for_each_expert(flashinfer.shuffle_matrix_a, stack, 128)


def cutile_view(kernel, experts):
    w1, w1_scale, w2, w2_scale = up_then_gate(experts)
    activation = fused_moe.ActivationType.Swiglu if experts.activation.gated else fused_moe.ActivationType.Relu2
    options = {
        "num_local_experts": 2,
        "hidden_size": experts.hidden,
        "intermediate_size": experts.intermediate,
        "activation_type": activation,
    }
    if kernel.weights is None:
        return prepare.prepare_cutile_bf16_weights(w1, w2, **options)
    w1_global = experts.up.global_scale
    w2_global = experts.down.global_scale
    if kernel.weights == "fp8":
        return prepare.prepare_cutile_fp8_weights(w1, w1_global, w2, w2_global, block_scaled=False, **options)
    if kernel.weights == "mxfp8":
        return prepare.prepare_cutile_fp8_weights(w1, w1_scale, w2, w2_scale, block_scaled=True, **options)
    # It swizzles the scales unless the device is an SM89 or SM90 GPU.
    options["device"] = "cuda" if 90 in kernel.archs else "cpu"
    if kernel.weights == "nvfp4":
        return prepare.prepare_cutile_nvfp4_weights(w1, w1_scale, w1_global, w2, w2_scale, w2_global, **options)
    return prepare.prepare_cutile_mxfp4_weights(w1, w1_scale, w2, w2_scale, **options)


def needs_hopper(case):
    return case.kernel.id in ("C4", "C8", "U4", "U5")


def upstream_digest(case):
    return digest(tensor for tensor in upstream_tensors(case) if tensor is not None)


def upstream_tensors(case):
    experts = case.experts()
    canonical = up_then_gate(experts)
    if case.kernel.provider == "cutile":
        view = cutile_view(case.kernel, experts)
        if canonical.w1_scale is None:
            return Tensors(view["w1"], None, view["w2"], None)
        return Tensors(view["w1"], view["w1_scale"], view["w2"], view["w2_scale"])

    if case.kernel.id in ("T3", "T5", "T6"):
        padded = core.pad_trtllm_moe_weights(
            *canonical, case.hidden, case.intermediate, is_gated_act=case.gated, hidden_alignment=256
        )
        canonical = Tensors(
            padded.gemm1_weights, padded.gemm1_weights_scale, padded.gemm2_weights, padded.gemm2_weights_scale
        )
    w1, w1_scale = upstream_matrix(case.kernel.id, canonical.w1, canonical.w1_scale, interleave=case.gated)
    w2, w2_scale = upstream_matrix(case.kernel.id, canonical.w2, canonical.w2_scale, interleave=False)
    return Tensors(w1, w1_scale, w2, w2_scale)


def upstream_matrix(kernel_id, weight, scales, interleave):
    if kernel_id == "C4":
        weight = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(weight.cuda(), "fp4")
        scales = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(scales)
    elif kernel_id == "C8":
        weight = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(twos_complement(weight).cuda(), "int4")
        scales = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(scales, group_size=128)
    elif kernel_id == "T7":
        weight = shuffle(twos_complement(weight), interleave)
        scales = swizzle_bf16(shuffle(scales, interleave).view(torch.bfloat16))
    elif kernel_id == "T8":
        weight = shuffle(weight, interleave)
        scales = shuffle(scales, interleave)
    elif kernel_id in ("C5", "C6", "C7"):
        scales = swizzle(scales)
    elif kernel_id in ("T2-shuffled", "T2-blocked"):
        weight = for_each_expert(flashinfer.shuffle_matrix_a, weight, 64)
    elif kernel_id in ("T1", "T4"):
        weight = shuffle(weight, interleave)
    elif kernel_id in ("T3", "T5", "T6"):
        weight = shuffle(weight, interleave)
        scales = swizzle(shuffle(scales, interleave))
    if kernel_id in ("T1", "T2-blocked", "T7"):
        weight = for_each_expert(core.convert_to_block_layout, weight, 128)
    return weight, scales


if __name__ == "__main__":
    cases = [case for case in CASES if torch.cuda.is_available() or not needs_hopper(case)]
    print(json.dumps({case.key: upstream_digest(case) for case in cases}, indent=2))
