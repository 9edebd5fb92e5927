"""Calls `cutlass_fused_moe`."""

from typing import Any

import torch
from torch import Tensor

from moeconv.kernels.inputs import quantize_inputs
from moeconv.kernels.kernel import ACTIVATION_TYPES, Kernel
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packing import MATRICES


def missing(device: torch.device) -> str | None:
    return None


def first_call(kernel: Kernel, arch: int) -> str | None:
    from flashinfer.jit import fused_moe as jit

    generate = getattr(jit, f"gen_cutlass_fused_moe_sm{arch}_module", None)
    if generate and ((module := generate()).is_aot or module.is_compiled):
        return None
    return (
        "FlashInfer compiles its CUTLASS kernels on first use, which can take an hour. "
        "`flashinfer download-kernels --mode minimal` fetches them ready-made; --validate weights goes without."
    )


def entry_points(layer: PackedLayer) -> list[str]:
    return ["cutlass_fused_moe"]


def arguments(layer: PackedLayer) -> dict[str, Any]:
    tensors, activation = layer.tensors, layer.packing.activation
    result = {
        "output_dtype": torch.bfloat16,
        "quant_scales": _quant_scales(layer),
        "activation_type": ACTIVATION_TYPES[activation.kind],
        **layer.kernel.options,
    }
    for matrix in MATRICES:
        weight = tensors[f"{matrix}_weight"]
        # The dtype selects the kernel: int64 means FP4 on Blackwell, and uint8 FP4 on Hopper.
        as_words = weight.dtype == torch.uint8 and layer.kernel.inputs != "bf16"
        result[f"{matrix}_expert_weights"] = weight.view(torch.int64) if as_words else weight
        result[f"{matrix}_expert_biases"] = tensors.get(f"{matrix}_bias")
    if activation.kind == "clamped-swiglu":
        result |= {f"swiglu_{name}": layer.per_expert(vars(activation)[name]) for name in ("alpha", "beta", "limit")}
    return result


def _quant_scales(layer: PackedLayer) -> list[Tensor] | None:
    stored = [layer.tensors.get(f"{matrix}_scale") for matrix in MATRICES]
    blocks = [each.view(torch.int32) if each.itemsize == 1 else each for each in stored if each is not None]
    if layer.kernel.static_inputs:
        a1, s1, a2, s2 = layer.scalars()
        return [1 / a1, blocks[0], a1 * s1, 1 / a2, blocks[1], a2 * s2] if blocks else [a1 * s1, 1 / a2, a2 * s2, a1]
    if layer.kernel.inputs == "mxfp8":
        return [blocks[0], layer.per_expert(1), blocks[1], layer.per_expert(1)]
    return blocks or None


def run(layer: PackedLayer, function: str, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from flashinfer import fused_moe

    output, kind = torch.empty_like(tokens), layer.kernel.inputs
    given = layer.arguments | {"activation_type": fused_moe.ActivationType(layer.arguments["activation_type"])}
    if kind == "fp8":
        tokens, _ = quantize_inputs(kind, tokens, layer.scalars()[0])
    elif kind == "mxfp8":
        tokens, scales = quantize_inputs(kind, tokens)
        given |= {"input_sf": scales, "swizzled_input_sf": False}
    elif kind == "nvfp4":
        given["nvfp4_4over6"] = None  # otherwise environment variables could change the rounding
    fused_moe.cutlass_fused_moe(tokens, ids, weights, output=output, **given)
    return output
