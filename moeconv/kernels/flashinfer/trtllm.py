"""FlashInfer's TRT-LLM-gen kernels. They need an SM10x GPU, on which these calls have not run."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconv.kernels.archs import SM10X
from moeconv.kernels.flashinfer.library import ACTIVATION_TYPES, FlashInferCaller
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layout import Layout
from moeconv.kernels.steps import BLOCK_MAJOR_K, INTERLEAVE, SHUFFLE_16, SHUFFLE_32, SWIZZLE, TWOS_COMPLEMENT

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from moeconv.kernels.layer import Batch, PackedLayer

# The values of FlashInfer's `RoutingMethodType`, `Fp8QuantizationType` and `WeightLayout`.
_RENORMALIZE = 1  # it takes the top k logits, and then their softmax
_FP8_QUANTIZATION_TYPES = {"fp8-block": 1, "mxfp8": 2}
_ROW_MAJOR = 0
_BLOCK_MAJOR = 2

_WITHOUT_ROUTING_BIAS = ("trtllm_bf16_routed_moe", "trtllm_mxint4_block_scale_routed_moe")


class TrtllmCaller(FlashInferCaller):
    """A kernel's option `function` is the stem of its entry points' names. Its other options are passed on."""

    provider = "trtllm"

    def first_call_warning(self, kernel: Kernel, arch: int | None) -> str | None:
        return (
            "On first use FlashInfer downloads the TRT-LLM-gen kernels and compiles their launcher, which takes "
            "minutes. `flashinfer download-kernels --mode minimal` fetches both."
        )

    def entry_points(self, layer: PackedLayer) -> list[str]:
        """The routed entry point takes each token's experts. The other takes logits, and routes for itself."""
        stem = layer.kernel.options["function"]
        routed_lacks_biases = stem == "fp8_block_scale" and "fc1_bias" in layer.tensors
        if routed_lacks_biases:
            return [f"trtllm_{stem}_moe"]
        return [f"trtllm_{stem}_routed_moe", f"trtllm_{stem}_moe"]

    def arguments(self, layer: PackedLayer) -> dict[str, Any]:
        options = dict(layer.kernel.options)
        stem = options.pop("function")
        arguments = {
            "gemm1_weights": layer.tensors["fc1_weight"],
            "gemm2_weights": layer.tensors["fc2_weight"],
            "num_experts": layer.count,
            "top_k": layer.top_k,
            "n_group": None,
            "topk_group": None,
            "intermediate_size": layer.packing.sizes.padded_intermediate,
            "local_expert_offset": 0,
            "local_num_experts": layer.count,
            "routed_scaling_factor": None,
            "routing_method_type": _RENORMALIZE,
            **options,
            **_ARGUMENTS_BY_STEM[stem](layer),
        }
        if stem != "mxint4_block_scale":  # it always computes SwiGLU, and has no such parameter
            arguments["activation_type"] = ACTIVATION_TYPES[layer.packing.activation.kind]
        return arguments

    def run(self, layer: PackedLayer, function: str, batch: Batch) -> Tensor:
        import torch
        from flashinfer import fused_moe

        arguments = layer.arguments | _input_arguments(layer, batch.tokens)
        routed = function.endswith("_routed_moe")
        if routed:
            arguments["topk_ids"] = _packed_routing(batch)
        else:
            arguments["routing_logits"] = _routing_logits(batch, layer.count)
        if function not in _WITHOUT_ROUTING_BIAS:
            arguments["routing_bias"] = None

        output = getattr(fused_moe, function)(**arguments)
        if not isinstance(output, torch.Tensor):
            output = output[0]
        if routed:
            return output
        # The kernel's softmax made each token's routing weights sum to 1.
        return (output * batch.weights.sum(1, keepdim=True)).bfloat16()


def _input_arguments(layer: PackedLayer, tokens: Tensor) -> dict[str, Tensor]:
    from moeconv.kernels.inputs import quantize_inputs

    static_scale = layer.scalars().fc1_input if layer.kernel.static_inputs else None
    codes, block_scales = quantize_inputs(layer.kernel.inputs, tokens, static_scale)
    if block_scales is None:
        return {"hidden_states": codes}
    if layer.kernel.inputs == "fp8-block":  # these go in as [blocks, T]
        block_scales = block_scales.T.contiguous()
    elif block_scales.itemsize == 1:  # these must be typed as the weights' scales are
        block_scales = block_scales.view(layer.arguments["gemm1_weights_scale"].dtype)
    return {"hidden_states": codes, "hidden_states_scale": block_scales}


def _packed_routing(batch: Batch) -> Tensor:
    """Return int32 `[T, k]`, with an expert's id in the high 16 bits and its BF16 routing weight in the low ones."""
    import torch

    weight_bits = batch.weights.bfloat16().view(torch.int16).int() & 0xFFFF
    return (batch.ids << 16) | weight_bits


def _routing_logits(batch: Batch, expert_count: int) -> Tensor:
    """Return logits `[T, E]` from which the kernel derives the batch's routing, up to each token's total weight."""
    logits = batch.weights.new_full((len(batch.ids), expert_count), -1e4)
    return logits.scatter(1, batch.ids.long(), batch.weights.log().clamp(min=-1e3))


class _OutputScales(NamedTuple):
    """What the kernel multiplies its accumulators with, as float32 `[E]`."""

    fc1: Tensor  # it also brings the activation's result into the units of FC2's input
    gate: Tensor
    fc2: Tensor


def _output_scales(layer: PackedLayer) -> _OutputScales:
    if not layer.kernel.static_inputs:
        return _OutputScales(fc1=layer.per_expert(1), gate=layer.per_expert(1), fc2=layer.per_expert(1))
    scales = layer.scalars()
    gate = scales.fc1_input * scales.fc1_weight
    # Without a gate, the kernel has applied the gate's scale to all of FC1's output before the activation.
    remaining = gate if layer.packing.activation.gated else 1
    return _OutputScales(fc1=remaining / scales.fc2_input, gate=gate, fc2=scales.fc2_input * scales.fc2_weight)


def _clamp_arguments(layer: PackedLayer, unit: Tensor | float = 1.0) -> dict[str, Any]:
    """`unit` is the real value of 1 in FC1's accumulator."""
    activation = layer.packing.activation
    if activation.kind != "clamped-swiglu":
        return {"gemm1_alpha": None, "gemm1_beta": None, "gemm1_clamp_limit": None}
    return {
        "gemm1_alpha": layer.per_expert(activation.alpha),
        "gemm1_beta": layer.per_expert(activation.beta) / unit,
        "gemm1_clamp_limit": layer.per_expert(activation.limit) / unit,
    }


def _unpadded_sizes(layer: PackedLayer) -> dict[str, int]:
    sizes = layer.packing.sizes
    if not sizes.is_padded:
        return {}
    return {"valid_hidden_size": sizes.hidden, "valid_intermediate_size": sizes.intermediate}


def _fp8_per_tensor_arguments(layer: PackedLayer) -> dict[str, Any]:
    scales = _output_scales(layer)
    return {
        "output1_scales_scalar": scales.fc1,
        "output1_scales_gate_scalar": scales.gate,
        "output2_scales_scalar": scales.fc2,
        "use_routing_scales_on_input": False,
    }


def _fp8_per_channel_arguments(layer: PackedLayer) -> dict[str, Any]:
    scales = _output_scales(layer)
    return {
        "gemm1_per_channel_weight_scale": layer.tensors["fc1_scale"][..., 0],
        "gemm2_per_channel_weight_scale": layer.tensors["fc2_scale"][..., 0],
        "output1_scale_scalar": scales.fc1,
        "output1_scale_gate_scalar": scales.gate,
        "output2_scale_scalar": scales.fc2,
        "use_routing_scales_on_input": False,
    }


def _fp8_block_arguments(layer: PackedLayer) -> dict[str, Any]:
    arguments = {
        **_clamp_arguments(layer),
        **_unpadded_sizes(layer),
        "fp8_quantization_type": _FP8_QUANTIZATION_TYPES[layer.kernel.inputs],
        "gemm1_weights_scale": layer.tensors["fc1_scale"],
        "gemm2_weights_scale": layer.tensors["fc2_scale"],
    }
    if "fc1_bias" in layer.tensors:
        arguments["gemm1_bias"] = layer.tensors["fc1_bias"]
        arguments["gemm2_bias"] = _widened(layer.tensors["fc2_bias"], layer.packing.sizes.padded_hidden)
    return arguments


def _widened(bias: Tensor, padded_hidden: int) -> Tensor:
    """Return FC2's bias in the shape `[E, padded hidden]`, which the FP8 launcher insists on.

    The GEMM behind it still steps from one expert to the next by FC2's own rows, which may be fewer. So the padding
    goes after the last expert, and not after each.
    """
    from torch.nn.functional import pad

    count, rows = bias.shape
    if rows == padded_hidden:
        return bias
    return pad(bias.flatten(), (0, count * (padded_hidden - rows))).view(count, padded_hidden)


def _fp4_block_arguments(layer: PackedLayer) -> dict[str, Any]:
    """The biases and the clamp are in the accumulators' units, since they apply before the output scales."""
    import torch

    scales = _output_scales(layer)
    arguments = {
        "output1_scale_scalar": scales.fc1,
        "output1_scale_gate_scalar": scales.gate,
        "output2_scale_scalar": scales.fc2,
        **_clamp_arguments(layer, unit=scales.gate),
        **_unpadded_sizes(layer),
        "gemm1_bias": None,
        "gemm2_bias": None,
        "gemm1_weights_scale": layer.tensors["fc1_scale"].view(torch.float8_e4m3fn),
        "gemm2_weights_scale": layer.tensors["fc2_scale"].view(torch.float8_e4m3fn),
        "nvfp4_4over6": None,  # otherwise environment variables could change the rounding
    }
    if "fc1_bias" in layer.tensors:
        arguments["gemm1_bias"] = layer.tensors["fc1_bias"] / scales.gate[:, None]
        arguments["gemm2_bias"] = layer.tensors["fc2_bias"] / scales.fc2[:, None]
    return arguments


def _int4_arguments(layer: PackedLayer) -> dict[str, Any]:
    return {
        **_clamp_arguments(layer),
        "gemm1_weights_scale": layer.tensors["fc1_scale"],
        "gemm2_weights_scale": layer.tensors["fc2_scale"],
    }


_ARGUMENTS_BY_STEM: dict[str, Callable[[PackedLayer], dict[str, Any]]] = {
    "bf16": _clamp_arguments,
    "fp8_per_tensor_scale": _fp8_per_tensor_arguments,
    "fp8_per_channel_scale": _fp8_per_channel_arguments,
    "fp8_block_scale": _fp8_block_arguments,
    "fp4_block_scale": _fp4_block_arguments,
    "mxint4_block_scale": _int4_arguments,
}

TRTLLM = TrtllmCaller()
_kernel = partial(
    Kernel, caller=TRTLLM, archs=SM10X, activations=("swiglu", "clamped-swiglu", "relu2"), experts_multiple=4
)
_fp8_block_kernel = partial(
    _kernel,
    weights="fp8-block",
    inputs="fp8-block",
    activations=("swiglu", "clamped-swiglu"),
    biases=True,
    own_tolerance=0.1,  # it rounds FC1's output to FP8, as well as the activation's
)
_layout = partial(Layout, hidden_multiple=128, intermediate_multiple=128, bias_dtype="F32")
_MICROSCALED_LAYOUT = _layout(
    weights=(INTERLEAVE, SHUFFLE_32),
    scales=(INTERLEAVE, SHUFFLE_32, *SWIZZLE),
    hidden_multiple=256,
    output_multiple=128,
)

KERNELS = (
    _kernel(
        id="T1",
        name="trtllm-bf16",
        weights=None,
        inputs="bf16",
        layout=_layout(weights=(INTERLEAVE, SHUFFLE_32, BLOCK_MAJOR_K), hidden_multiple=64),
        options={"function": "bf16", "use_shuffled_weight": True, "weight_layout": _BLOCK_MAJOR},
    ),
    _fp8_block_kernel(
        id="T2",
        name="trtllm-fp8-block",
        layout=_layout(),
        options={"function": "fp8_block_scale", "use_shuffled_weight": False, "weight_layout": _ROW_MAJOR},
    ),
    _fp8_block_kernel(
        id="T2-shuffled",
        name="trtllm-fp8-block-shuffled",
        layout=_layout(weights=(SHUFFLE_16,)),
        options={"function": "fp8_block_scale", "use_shuffled_weight": True, "weight_layout": _ROW_MAJOR},
    ),
    _fp8_block_kernel(
        id="T2-blocked",
        name="trtllm-fp8-block-blocked",
        layout=_layout(weights=(SHUFFLE_16, BLOCK_MAJOR_K)),
        options={"function": "fp8_block_scale", "use_shuffled_weight": True, "weight_layout": _BLOCK_MAJOR},
    ),
    _kernel(
        id="T3",
        name="trtllm-mxfp8",
        weights="mxfp8",
        inputs="mxfp8",
        biases=True,
        layout=_MICROSCALED_LAYOUT,
        options={"function": "fp8_block_scale", "use_shuffled_weight": True, "weight_layout": _ROW_MAJOR},
    ),
    _kernel(
        id="T4",
        name="trtllm-fp8",
        weights="fp8",
        inputs="fp8",
        static_inputs=True,
        activations=("swiglu", "relu2"),
        layout=_layout(weights=(INTERLEAVE, SHUFFLE_32)),
        options={"function": "fp8_per_tensor_scale"},
    ),
    _kernel(
        id="T5",
        name="trtllm-nvfp4",
        weights="nvfp4",
        inputs="nvfp4",
        static_inputs=True,
        biases=True,
        layout=_MICROSCALED_LAYOUT,
        options={"function": "fp4_block_scale"},
    ),
    _kernel(
        id="T6",
        name="trtllm-mxfp4-mxfp8",
        weights="mxfp4",
        inputs="mxfp8",
        biases=True,
        layout=_MICROSCALED_LAYOUT,
        options={"function": "fp4_block_scale"},
    ),
    _kernel(
        id="T7",
        name="trtllm-int4-bf16",
        weights="int4",
        inputs="bf16",
        activations=("swiglu", "clamped-swiglu"),
        layout=_layout(
            weights=(TWOS_COMPLEMENT, INTERLEAVE, SHUFFLE_32, BLOCK_MAJOR_K),
            scales=(INTERLEAVE, SHUFFLE_32, *SWIZZLE),
            hidden_multiple=256,
            intermediate_multiple=256,
        ),
        options={"function": "mxint4_block_scale"},
    ),
    _kernel(
        id="T8",
        name="trtllm-fp8-channel",
        weights="fp8-channel",
        inputs="fp8-token",
        activations=("swiglu", "relu2"),
        layout=_layout(weights=(INTERLEAVE, SHUFFLE_32), scales=(INTERLEAVE, SHUFFLE_32)),
        options={"function": "fp8_per_channel_scale"},
    ),
)
DENSE_KERNEL = Kernel(
    id="M2",
    name="trtllm-dense-mxfp8",
    caller=TRTLLM,
    weights="mxfp8",
    inputs="mxfp8",
    archs=SM10X,
    layout=Layout(weights=(SHUFFLE_32,), scales=(SHUFFLE_32, *SWIZZLE), hidden_multiple=32, intermediate_multiple=256),
    activations=(),
    options={"function": "mm_mxfp8"},
)
