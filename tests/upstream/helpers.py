"""Each kernel's bytes from FlashInfer's own helpers. Run this module to print the known answers."""

import json

import flashinfer
import torch
from flashinfer import fused_moe
from flashinfer.fused_moe import core, prepare

from tests.support.experts import digest
from tests.support.layout_cases import CASES, experts_of


def up_then_gate(experts):
    """FC1's weights and scales, then FC2's, as FlashInfer's helpers take them."""

    def joined(part, *stacks):
        parts = [getattr(stack, part, stack if part == "codes" else None) for stack in stacks if stack is not None]
        return None if parts[0] is None else torch.cat(parts, 1)

    halves = [(experts.up, experts.gate), (experts.down,)]
    return [joined(part, *stacks) for stacks in halves for part in ("codes", "block_scales")]


def each_expert(function, stack, *arguments):
    return torch.stack([function(matrix, *arguments) for matrix in stack.view(torch.uint8)])


def swizzle(scales):
    return prepare._swizzle_cutile_fp4_scales(scales.view(torch.uint8), scale_block_size=16)


def shuffle(stack, interleave):
    stack = each_expert(core.reorder_rows_for_gated_act_gemm, stack) if interleave else stack
    return each_expert(flashinfer.shuffle_matrix_a, stack, 128)


def cutile(kernel, experts):
    w1, s1, w2, s2 = up_then_gate(experts)
    kind = fused_moe.ActivationType.Swiglu if experts.activation.gated else fused_moe.ActivationType.Relu2
    sizes = {"num_local_experts": 2, "hidden_size": experts.hidden, "intermediate_size": experts.intermediate}
    sizes["activation_type"] = kind
    if kernel.weights is None:
        return prepare.prepare_cutile_bf16_weights(w1, w2, **sizes)
    g1, g2 = experts.up.global_scale, experts.down.global_scale
    if kernel.weights == "fp8":
        return prepare.prepare_cutile_fp8_weights(w1, g1, w2, g2, block_scaled=False, **sizes)
    if kernel.weights == "mxfp8":
        return prepare.prepare_cutile_fp8_weights(w1, s1, w2, s2, block_scaled=True, **sizes)
    # It swizzles the scales unless the device is an SM89 or SM90 GPU.
    sizes["device"] = "cuda" if 90 in kernel.archs else "cpu"
    if kernel.weights == "nvfp4":
        return prepare.prepare_cutile_nvfp4_weights(w1, s1, g1, w2, s2, g2, **sizes)
    return prepare.prepare_cutile_mxfp4_weights(w1, s1, w2, s2, **sizes)


def needs_hopper(case):
    return CASES[case][0].id in ("C4", "U4", "U5")


def upstream_digest(case):
    (kernel, hidden, intermediate, gated), experts = CASES[case], experts_of(case)
    w1, s1, w2, s2 = up_then_gate(experts)
    if kernel.backend == "cutile":
        view = cutile(kernel, experts)
        w1, w2 = view["w1"], view["w2"]
        s1, s2 = (None, None) if s1 is None else (view["w1_scale"], view["w2_scale"])
    elif kernel.id == "C4":
        w1, w2 = (fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(each.cuda(), "fp4") for each in (w1, w2))
        s1, s2 = map(fused_moe.interleave_moe_scales_for_sm90_mixed_gemm, (s1, s2))
    elif kernel.id in ("C5", "C6", "C7"):
        s1, s2 = swizzle(s1), swizzle(s2)
    elif kernel.id in ("T2-shuffled", "T2-blocked"):
        w1, w2 = (each_expert(flashinfer.shuffle_matrix_a, each, 64) for each in (w1, w2))
    elif kernel.id in ("T1", "T4"):
        w1, w2 = shuffle(w1, gated), shuffle(w2, False)
    elif kernel.id in ("T3", "T5", "T6"):
        padded = core.pad_trtllm_moe_weights(
            w1, s1, w2, s2, hidden, intermediate, is_gated_act=gated, hidden_alignment=256
        )
        w1, s1 = shuffle(padded.gemm1_weights, gated), swizzle(shuffle(padded.gemm1_weights_scale, gated))
        w2, s2 = shuffle(padded.gemm2_weights, False), swizzle(shuffle(padded.gemm2_weights_scale, False))
    if kernel.id in ("T1", "T2-blocked"):
        w1, w2 = (each_expert(core.convert_to_block_layout, each, 128) for each in (w1, w2))
    return digest(part for part in (w1, s1, w2, s2) if part is not None)


if __name__ == "__main__":
    cases = [case for case in CASES if torch.cuda.is_available() or not needs_hopper(case)]
    print(json.dumps({case: upstream_digest(case) for case in cases}, indent=2))
