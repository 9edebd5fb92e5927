"""Calls the TRT-LLM-gen kernels. They need an SM10x GPU, on which these calls have not run."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.kernels.inputs import quantize_inputs
from moeconv.kernels.kernel import ACTIVATION_TYPES, Kernel
from moeconv.kernels.layer import PackedLayer

_RENORMALIZE = 1  # RoutingMethodType: the top k logits, then a softmax
_FP8_KINDS = {"fp8-block": 1, "mxfp8": 2}  # Fp8QuantizationType
_GEMMS = {"gemm1": "fc1", "gemm2": "fc2"}


def missing(device: torch.device) -> str | None:
    return None


def first_call(kernel: Kernel, arch: int) -> str | None:
    return (
        "On first use FlashInfer downloads the TRT-LLM-gen kernels and compiles their launcher, which takes minutes. "
        "`flashinfer download-kernels --mode minimal` fetches both."
    )


def entry_points(layer: PackedLayer) -> list[str]:
    stem = layer.kernel.options["function"]
    routed_lacks_biases = "fc1_bias" in layer.tensors and stem == "fp8_block_scale"
    return [f"trtllm_{stem}_routed_moe", f"trtllm_{stem}_moe"][routed_lacks_biases:]


def arguments(layer: PackedLayer) -> dict[str, Any]:
    options = dict(layer.kernel.options)
    particular = _PARTICULAR[options.pop("function")]
    return {
        **{f"{gemm}_weights": layer.tensors[f"{matrix}_weight"] for gemm, matrix in _GEMMS.items()},
        "num_experts": layer.count,
        "top_k": layer.top_k,
        "n_group": None,
        "topk_group": None,
        "intermediate_size": layer.packing.sizes.padded_intermediate,
        "local_expert_offset": 0,
        "local_num_experts": layer.count,
        "routed_scaling_factor": None,
        "routing_method_type": _RENORMALIZE,
        "activation_type": ACTIVATION_TYPES[layer.packing.activation.kind],
        **options,
        **particular(layer),
    }


def _clamp(layer: PackedLayer, unit: Tensor | float = 1.0) -> dict[str, Tensor | None]:
    activation = layer.packing.activation
    values = {
        "gemm1_alpha": layer.per_expert(activation.alpha),
        "gemm1_beta": layer.per_expert(activation.beta) / unit,
        "gemm1_clamp_limit": layer.per_expert(activation.limit) / unit,
    }
    return {name: value if activation.kind == "clamped-swiglu" else None for name, value in values.items()}


def _output_scalars(layer: PackedLayer) -> tuple[Tensor, Tensor, Tensor]:
    """For FC1's output, for the gate's, and for FC2's."""
    if not layer.kernel.static_inputs:
        return layer.per_expert(1), layer.per_expert(1), layer.per_expert(1)
    a1, s1, a2, s2 = layer.scalars()
    return (a1 * s1 if layer.packing.activation.gated else 1) / a2, a1 * s1, a2 * s2


def _per_tensor(layer: PackedLayer) -> dict[str, Any]:
    names = ("output1_scales_scalar", "output1_scales_gate_scalar", "output2_scales_scalar")
    return {**dict(zip(names, _output_scalars(layer), strict=True)), "use_routing_scales_on_input": False}


def _fp8_block(layer: PackedLayer) -> dict[str, Any]:
    result = {**_clamp(layer), **_valid_sizes(layer), "fp8_quantization_type": _FP8_KINDS[layer.kernel.inputs]}
    for gemm, matrix in _GEMMS.items():
        result[f"{gemm}_weights_scale"] = layer.tensors[f"{matrix}_scale"]
    if "fc1_bias" in layer.tensors:
        result["gemm1_bias"] = layer.tensors["fc1_bias"]
        result["gemm2_bias"] = _widened(layer.tensors["fc2_bias"], layer.packing.sizes.padded_hidden)
    return result


def _widened(bias: Tensor, padded_hidden: int) -> Tensor:
    """FC2's bias in the shape `[E, padded hidden]`, which the FP8 launcher insists on.

    The GEMM behind it still steps from one expert to the next by FC2's own rows, which may be fewer. So the padding
    goes after the last expert, and not after each.
    """
    count, rows = bias.shape
    if rows == padded_hidden:
        return bias
    return pad(bias.flatten(), (0, count * (padded_hidden - rows))).view(count, padded_hidden)


def _fp4_block(layer: PackedLayer) -> dict[str, Any]:
    """Biases and the clamp are in the accumulators' units, before the output scalars apply."""
    names = ("output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar")
    _, *units = scalars = _output_scalars(layer)
    result = {**dict(zip(names, scalars, strict=True)), **_clamp(layer, units[0]), **_valid_sizes(layer)}
    for (gemm, matrix), unit in zip(_GEMMS.items(), units, strict=True):
        bias = layer.tensors.get(f"{matrix}_bias")
        result[f"{gemm}_bias"] = None if bias is None else bias / unit[:, None]
        result[f"{gemm}_weights_scale"] = layer.tensors[f"{matrix}_scale"].view(torch.float8_e4m3fn)
    return result | {"nvfp4_4over6": None}


def _valid_sizes(layer: PackedLayer) -> dict[str, Any]:
    sizes = layer.packing.sizes
    if (sizes.hidden, sizes.intermediate) == (sizes.padded_hidden, sizes.padded_intermediate):
        return {}
    return {"valid_hidden_size": sizes.hidden, "valid_intermediate_size": sizes.intermediate}


_PARTICULAR = {
    "bf16": _clamp,
    "fp8_per_tensor_scale": _per_tensor,
    "fp8_block_scale": _fp8_block,
    "fp4_block_scale": _fp4_block,
}


def run(layer: PackedLayer, function: str, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from flashinfer import fused_moe

    kernel, given = layer.kernel, dict(layer.arguments)
    static_scale = layer.scalars()[0] if kernel.static_inputs else None
    given["hidden_states"], scales = quantize_inputs(kernel.inputs, tokens, static_scale)
    if scales is not None:
        scales = scales.T.contiguous() if scales.dtype == torch.float32 else scales
        given["hidden_states_scale"] = scales.view(given["gemm1_weights_scale"].dtype)
    routed = function.endswith("_routed_moe")
    if not routed or kernel.weights:
        given["routing_bias"] = None
    if routed:
        given["topk_ids"] = ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF
    else:  # logits from which the kernel derives this very routing, up to each token's total weight
        logits = weights.new_full((len(ids), layer.count), -1e4)
        given["routing_logits"] = logits.scatter(1, ids.long(), weights.log().clamp(min=-1e3))
    output = getattr(fused_moe, function)(**given)
    output = output if isinstance(output, Tensor) else output[0]
    return output if routed else (output * weights.sum(1, keepdim=True)).bfloat16()
