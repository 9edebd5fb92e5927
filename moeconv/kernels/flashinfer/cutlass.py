"""FlashInfer's CUTLASS kernels, which all go through `cutlass_fused_moe`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from moeconv.kernels.archs import ARCHS, BLACKWELL, SM10X
from moeconv.kernels.flashinfer.library import ACTIVATION_TYPES, FlashInferCaller
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layout import MATRICES, Layout
from moeconv.kernels.steps import FOLD_INT4_SM90, FOLD_SM90, GATHER_INT4_SM90, MIX_SM90, SWIZZLE, TWOS_COMPLEMENT

if TYPE_CHECKING:
    from torch import Tensor

    from moeconv.kernels.layer import Batch, PackedLayer

# For each kind of activation, the arguments that take its constants.
_ACTIVATION_ARGUMENTS = {
    "clamped-swiglu": {"swiglu_alpha": "alpha", "swiglu_beta": "beta", "swiglu_limit": "limit"},
    "late-clamp-swiglu": {"swiglu_limit": "limit"},
    "situ": {"situ_beta": "limit", "situ_linear_beta": "up_limit"},
}


class CutlassCaller(FlashInferCaller):
    """A kernel's `options` are further keyword arguments of the call."""

    provider = "cutlass"

    def first_call_warning(self, kernel: Kernel, arch: int | None) -> str | None:
        from flashinfer.jit import fused_moe as jit

        describe_module = getattr(jit, f"gen_cutlass_fused_moe_sm{arch}_module", None)
        if describe_module is not None:
            module = describe_module()
            if module.is_aot or module.is_compiled:
                return None
        return (
            "FlashInfer compiles its CUTLASS kernels on first use, which can take an hour. "
            "`flashinfer download-kernels --mode minimal` fetches them ready-made; --validate weights goes without."
        )

    def entry_points(self, layer: PackedLayer) -> list[str]:
        return ["cutlass_fused_moe"]

    def arguments(self, layer: PackedLayer) -> dict[str, Any]:
        import torch

        activation = layer.packing.activation
        arguments = {
            "output_dtype": torch.bfloat16,
            "quant_scales": _int4_quant_scales(layer) if _takes_int4(layer) else _quant_scales(layer),
            "activation_type": ACTIVATION_TYPES[activation.kind],
            **layer.kernel.options,
        }
        for matrix in MATRICES:
            weight = layer.tensors[f"{matrix}_weight"]
            # The dtype selects the kernel: int64 means FP4 on Blackwell, and uint8 means FP4 or INT4 on Hopper.
            if weight.dtype == torch.uint8 and not layer.kernel.options.get("use_w4_group_scaling"):
                weight = weight.view(torch.int64)
            arguments[f"{matrix}_expert_weights"] = weight
            arguments[f"{matrix}_expert_biases"] = layer.tensors.get(f"{matrix}_bias")
        for argument, constant in _ACTIVATION_ARGUMENTS.get(activation.kind, {}).items():
            arguments[argument] = layer.per_expert(getattr(activation, constant))
        return arguments

    def run(self, layer: PackedLayer, function: str, batch: Batch) -> Tensor:
        import torch
        from flashinfer import fused_moe

        from moeconv.kernels.inputs import quantize_inputs

        arguments = dict(layer.arguments)
        arguments["activation_type"] = fused_moe.ActivationType(arguments["activation_type"])
        # The kernels for FP8 blocks, INT4 and NVFP4 quantize their inputs themselves.
        tokens = batch.tokens
        if layer.kernel.inputs == "fp8" and not _takes_int4(layer):
            tokens, _ = quantize_inputs("fp8", tokens, layer.scalars().fc1_input)
        elif layer.kernel.inputs == "mxfp8":
            tokens, block_scales = quantize_inputs("mxfp8", tokens)
            arguments["input_sf"] = block_scales
            arguments["swizzled_input_sf"] = False
        elif layer.kernel.inputs == "nvfp4":
            arguments["nvfp4_4over6"] = None  # otherwise environment variables could change the rounding
        output = torch.empty_like(batch.tokens)
        fused_moe.cutlass_fused_moe(tokens, batch.ids, batch.weights, output=output, **arguments)
        return output


def _takes_int4(layer: PackedLayer) -> bool:
    return bool(layer.kernel.options.get("use_packed_weights"))


def _int4_quant_scales(layer: PackedLayer) -> list[Tensor]:
    """Return `quant_scales` for INT4: pairs of group scales, input factors, zero points and output factors.

    The kernel multiplies each GEMM's input with a BF16 factor for each column, which all experts share, and rounds the
    product to FP8. The output factor must undo that factor as it is after rounding to BF16.
    """
    sizes = layer.packing.sizes
    fc1_factor, fc2_factor = ((1 / layer.tensors[f"{matrix}_input_scale"].max()).bfloat16() for matrix in MATRICES)
    no_zero_points = fc1_factor.new_empty(0)
    return [
        *_block_scales(layer),
        fc1_factor.repeat(sizes.padded_hidden),
        fc2_factor.repeat(sizes.padded_intermediate),
        no_zero_points,
        no_zero_points,
        layer.per_expert(1) / fc1_factor.float(),
        layer.per_expert(1) / fc2_factor.float(),
    ]


def _quant_scales(layer: PackedLayer) -> list[Tensor] | None:
    """Return the argument `quant_scales`, whose length and order differ from kernel to kernel."""
    block_scales = _block_scales(layer)
    if layer.kernel.static_inputs:
        scales = layer.scalars()
        fc1_output = scales.fc1_input * scales.fc1_weight
        fc2_output = scales.fc2_input * scales.fc2_weight
        if not block_scales:
            return [fc1_output, 1 / scales.fc2_input, fc2_output, scales.fc1_input]
        fc1_blocks, fc2_blocks = block_scales
        return [1 / scales.fc1_input, fc1_blocks, fc1_output, 1 / scales.fc2_input, fc2_blocks, fc2_output]
    if layer.kernel.inputs == "mxfp8":
        fc1_blocks, fc2_blocks = block_scales
        return [fc1_blocks, layer.per_expert(1), fc2_blocks, layer.per_expert(1)]
    return block_scales or None


def _block_scales(layer: PackedLayer) -> list[Tensor]:
    """Return FC1's block scales and FC2's, if there are any. The kernel takes one-byte scales four to an int32."""
    import torch

    if "fc1_scale" not in layer.tensors:
        return []
    stored = [layer.tensors[f"{matrix}_scale"] for matrix in MATRICES]
    if stored[0].itemsize == 1:
        return [scales.view(torch.int32) for scales in stored]
    return stored


CUTLASS = CutlassCaller()
_kernel = partial(Kernel, caller=CUTLASS, biases=True)

BF16_AND_FP8_KERNELS = (
    _kernel(
        id="C1",
        name="cutlass-bf16",
        weights=None,
        inputs="bf16",
        archs=ARCHS,
        layout=Layout(hidden_multiple=8, intermediate_multiple=8),
        tested_on="an H100",
    ),
    _kernel(
        id="C2",
        name="cutlass-fp8",
        weights="fp8",
        inputs="fp8",
        static_inputs=True,
        archs=ARCHS,
        layout=Layout(hidden_multiple=16, intermediate_multiple=16),
        tested_on="an H100",
    ),
    _kernel(
        id="C3",
        name="cutlass-fp8-block",
        weights="fp8-block",
        inputs="fp8-block",
        archs=(90,),
        layout=Layout(hidden_multiple=128, intermediate_multiple=128),
        options={"use_deepseek_fp8_block_scale": True},
        tested_on="an H100",
    ),
)
HOPPER_4_BIT_KERNELS = (
    _kernel(
        id="C4",
        name="cutlass-mxfp4-bf16",
        weights="mxfp4",
        inputs="bf16",
        archs=(90,),
        layout=Layout(weights=MIX_SM90, scales=(FOLD_SM90,), hidden_multiple=128, intermediate_multiple=128),
        options={"use_w4_group_scaling": True},
        tested_on="an H100",
    ),
    _kernel(
        id="C8",
        name="cutlass-int4-fp8",
        weights="int4a8",
        inputs="fp8",
        static_inputs=True,
        shares_fc2_scale=True,
        archs=(90,),
        layout=Layout(
            weights=(TWOS_COMPLEMENT, GATHER_INT4_SM90),
            scales=(FOLD_INT4_SM90,),
            hidden_multiple=128,
            intermediate_multiple=128,
        ),
        options={"use_w4_group_scaling": True, "use_packed_weights": True},
        tested_on="an H200",
    ),
)
BLACKWELL_KERNELS = (
    _kernel(
        id="C5",
        name="cutlass-nvfp4",
        weights="nvfp4",
        inputs="nvfp4",
        static_inputs=True,
        archs=BLACKWELL,
        layout=Layout(scales=SWIZZLE, hidden_multiple=64, intermediate_multiple=32, ungated_multiple=128),
    ),
    _kernel(
        id="C6",
        name="cutlass-mxfp4-mxfp8",
        weights="mxfp4",
        inputs="mxfp8",
        archs=BLACKWELL,
        layout=Layout(scales=SWIZZLE, hidden_multiple=128, intermediate_multiple=128),
        options={"use_mxfp8_act_scaling": True},
    ),
    _kernel(
        id="C7",
        name="cutlass-mxfp8",
        weights="mxfp8",
        inputs="mxfp8",
        archs=SM10X,
        layout=Layout(scales=SWIZZLE, hidden_multiple=128, intermediate_multiple=128),
        options={"use_mxfp8_act_scaling": True},
    ),
)
DENSE_KERNEL = Kernel(
    id="M1",
    name="cutlass-dense-mxfp8",
    caller=CUTLASS,
    weights="mxfp8",
    inputs="mxfp8",
    archs=BLACKWELL,
    layout=Layout(scales=SWIZZLE, hidden_multiple=32, intermediate_multiple=32),
    activations=(),
    options={"function": "mm_mxfp8"},
)
