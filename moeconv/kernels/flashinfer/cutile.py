"""FlashInfer's cuTile kernels, which all go through `MoELayer`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from moeconv.errors import install_hint
from moeconv.kernels.archs import SM12X
from moeconv.kernels.flashinfer.library import FlashInferCaller
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layout import Layout
from moeconv.kernels.steps import SWIZZLE, TRANSPOSE

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from moeconv.kernels.layer import Batch, PackedLayer

# The members of FlashInfer's `QuantFormat`.
_QUANT_FORMATS = {"bf16": "BF16", "fp8": "FP8PerTensor", "mxfp8": "MXFP8", "nvfp4": "NVFP4", "mxfp4": "MXFP4"}
# The keys under which an `MoEWeightPack` holds weights for cuTile.
_VIEW_KEYS = {
    "bf16": "cutile_bf16",
    "fp8": "cutile_fp8_per_tensor",
    "mxfp8": "cutile_mxfp8",
    "nvfp4": "cutile_nvfp4",
    "mxfp4": "cutile_mxfp4",
}
_MATRIX_NAMES = {"fc1": "w1", "fc2": "w2"}


class CutileCaller(FlashInferCaller):
    """A kernel's option `config` names the class in `flashinfer.fused_moe` that selects it."""

    provider = "cutile"

    def missing_tool(self, device: torch.device | str) -> str | None:
        import torch
        from flashinfer.cutile import is_cuda_tile_available

        with torch.cuda.device(device):
            if is_cuda_tile_available():
                return None
        return f"the cuTile compiler is absent: {install_hint('gpu')}"

    def first_call_warning(self, kernel: Kernel, arch: int | None) -> str | None:
        return "cuTile compiles for each new shape, which takes up to a minute. Later runs find it cached."

    def entry_points(self, layer: PackedLayer) -> list[str]:
        return ["MoELayer"]

    def arguments(self, layer: PackedLayer) -> dict[str, Any]:
        """Return what the call `MoELayer(config)(activation_pack, weight_pack)` needs besides the inputs."""
        from flashinfer import fused_moe

        kernel = layer.kernel
        weights = kernel.weights or "bf16"
        activation = layer.packing.activation
        activations = {
            "swiglu": fused_moe.SwiGLU(),
            "clamped-swiglu": fused_moe.SwiGLU(activation.alpha, activation.beta, activation.limit),
            "late-clamp-swiglu": fused_moe.SwiGLUStep(activation.limit),
            "situ": fused_moe.SiTU(activation.limit, activation.up_limit),
            "geglu": fused_moe.GeGLUTanh(),
            "relu2": fused_moe.ReLU2(),
        }
        kernel_config = getattr(fused_moe, kernel.options["config"])()
        config = fused_moe.MoEConfig(
            routing=fused_moe.RoutingConfig(num_experts=layer.count, top_k=layer.top_k),
            quant=fused_moe.QuantConfig(
                weight=fused_moe.QuantFormat[_QUANT_FORMATS[weights]],
                activation=fused_moe.QuantFormat[_QUANT_FORMATS[kernel.inputs]],
            ),
            experts=fused_moe.ExpertConfig(intermediate_size=layer.packing.sizes.padded_intermediate),
            activation=activations[activation.kind],
            backend=fused_moe.BackendOptions((kernel_config,)),
        )
        weight_pack = fused_moe.MoEWeightPack()
        weight_pack.prepare_for(_VIEW_KEYS[weights], weight_view(layer))
        return {"config": config, "weight_pack": weight_pack}

    def run(self, layer: PackedLayer, function: str, batch: Batch) -> Tensor:
        from flashinfer import fused_moe

        key = (layer.packing, layer.kernel, layer.count, layer.top_k)
        if key not in layer.runners:
            layer.runners[key] = fused_moe.MoELayer(layer.arguments["config"], batch.tokens.device)
        activation_pack = fused_moe.MoEActivationPack(batch.tokens, None, batch.ids, batch.weights)
        return layer.runners[key](activation_pack, layer.arguments["weight_pack"])


def weight_view(layer: PackedLayer) -> dict[str, Tensor]:
    """Return the layer's tensors under the names, dtypes and shapes that FlashInfer's `prepare_weights` gives."""
    import torch

    view = {}
    for matrix, name in _MATRIX_NAMES.items():
        weight = layer.tensors[f"{matrix}_weight"]
        block_scales = layer.tensors.get(f"{matrix}_scale")
        global_scale = layer.tensors.get(f"{matrix}_global_scale")
        view[name] = weight
        if block_scales is not None:
            if block_scales.dtype == torch.uint8:
                block_scales = block_scales.view(torch.float8_e8m0fnu)
            if layer.kernel.layout.scales == SWIZZLE:
                block_scales = block_scales.view(layer.count, block_scales.shape[1] // 128, -1, 32, 16)
            view[f"{name}_scale"] = block_scales
        elif global_scale is not None:
            view[f"{name}_scale"] = global_scale
        if weight.dtype == torch.uint8:  # every FP4 kernel takes a global scale, though MXFP4 has none
            view[f"{name}_global_scale"] = layer.per_expert(1) if global_scale is None else global_scale
    return view


_kernel = partial(Kernel, caller=CutileCaller())
_layout = partial(Layout, first="gate", hidden_multiple=32, intermediate_multiple=32)
_nvfp4_layout = partial(Layout, first="gate", hidden_multiple=64, intermediate_multiple=64)

KERNELS = (
    _kernel(
        id="U1",
        name="cutile-bf16",
        weights=None,
        inputs="bf16",
        archs=(89, 90, *SM12X),
        layout=_layout(weights=(TRANSPOSE,)),
        options={"config": "CuTileBf16Config"},
        tested_on="an H100",
    ),
    _kernel(
        id="U2",
        name="cutile-fp8-bf16",
        weights="fp8",
        inputs="bf16",
        archs=(89, 90, *SM12X),
        layout=_layout(),
        options={"config": "CuTileFp8PerTensorBf16Config"},
        tested_on="an H100",
    ),
    _kernel(
        id="U2-fp8",
        name="cutile-fp8",
        weights="fp8",
        inputs="fp8",
        archs=(90, *SM12X),
        layout=_layout(),
        options={"config": "CuTileFp8PerTensorConfig"},
        tested_on="an H100",
    ),
    _kernel(
        id="U3",
        name="cutile-mxfp8-bf16",
        weights="mxfp8",
        inputs="bf16",
        archs=(89, 90, *SM12X),
        layout=_layout(),
        options={"config": "CuTileMxfp8Bf16Config"},
        tested_on="an H100",
    ),
    _kernel(
        id="U4",
        name="cutile-nvfp4-bf16",
        weights="nvfp4",
        inputs="bf16",
        archs=(89, 90),
        layout=_nvfp4_layout(),
        options={"config": "CuTileNvfp4Bf16Config"},
        tested_on="an H100",
    ),
    _kernel(
        id="U4-sm120",
        name="cutile-nvfp4-bf16-sm120",
        weights="nvfp4",
        inputs="bf16",
        archs=SM12X,
        layout=_nvfp4_layout(scales=SWIZZLE),
        options={"config": "CuTileNvfp4Bf16Config"},
    ),
    _kernel(
        id="U5",
        name="cutile-mxfp4-bf16",
        weights="mxfp4",
        inputs="bf16",
        archs=(89, 90),
        layout=_layout(),
        options={"config": "CuTileMxfp4Bf16Config"},
        tested_on="an H100",
    ),
    _kernel(
        id="U5-sm120",
        name="cutile-mxfp4-bf16-sm120",
        weights="mxfp4",
        inputs="bf16",
        archs=SM12X,
        layout=_layout(scales=SWIZZLE),
        options={"config": "CuTileMxfp4Bf16Config"},
    ),
    _kernel(
        id="U6-mxfp8",
        name="cutile-mxfp8",
        weights="mxfp8",
        inputs="mxfp8",
        archs=SM12X,
        layout=_layout(),
        options={"config": "CuTileMxfp8Config"},
    ),
    _kernel(
        id="U6-nvfp4",
        name="cutile-nvfp4",
        weights="nvfp4",
        inputs="nvfp4",
        archs=SM12X,
        layout=_nvfp4_layout(scales=SWIZZLE),
        options={"config": "CuTileNvfp4Config"},
    ),
    _kernel(
        id="U6-mxfp4-mxfp8",
        name="cutile-mxfp4-mxfp8",
        weights="mxfp4",
        inputs="mxfp8",
        archs=SM12X,
        layout=_layout(scales=SWIZZLE),
        options={"config": "CuTileMxfp4Mxfp8Config"},
    ),
    _kernel(
        id="U6-mxfp4",
        name="cutile-mxfp4",
        weights="mxfp4",
        inputs="mxfp4",
        archs=SM12X,
        layout=_layout(scales=SWIZZLE),
        options={"config": "CuTileMxfp4Config"},
    ),
)
