"""Calls the cuTile kernels, through `MoELayer`."""

from typing import Any

import torch
from torch import Tensor

from moeconv.errors import install_hint
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packing import MATRICES

# FlashInfer's `QuantFormat`, and the end of its key for the weights.
_NAMES = {"fp8": ("FP8PerTensor", "fp8_per_tensor")}


def missing(device: torch.device) -> str | None:
    from flashinfer.cutile import is_cuda_tile_available

    with torch.cuda.device(device):
        return None if is_cuda_tile_available() else f"the cuTile compiler is absent: {install_hint('gpu')}"


def first_call(kernel: Kernel, arch: int) -> str | None:
    return "cuTile compiles for each new shape, which takes up to a minute. Later runs find it cached."


def entry_points(layer: PackedLayer) -> list[str]:
    return ["MoELayer"]


def weight_view(layer: PackedLayer) -> tuple[str, dict[str, Tensor]]:
    """What FlashInfer's `prepare_weights` returns, and the key under which it belongs."""
    view, tensors = {}, layer.tensors
    for name, matrix in zip(("w1", "w2"), MATRICES, strict=True):
        view[name] = tensors[f"{matrix}_weight"]
        scales, outer = tensors.get(f"{matrix}_scale"), tensors.get(f"{matrix}_global_scale")
        if scales is not None:
            scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
            tiled = (layer.count, scales.shape[1] // 128, -1, 32, 16)
            view[f"{name}_scale"] = scales.view(tiled) if layer.kernel.layout.scales else scales
        elif outer is not None:
            view[f"{name}_scale"] = outer
        if view[name].dtype == torch.uint8:
            view[f"{name}_global_scale"] = layer.per_expert(1) if outer is None else outer
    return f"cutile_{_names(layer.kernel.weights)[1]}", view


def arguments(layer: PackedLayer) -> dict[str, Any]:
    """`MoELayer(config)(activation_pack, weight_pack)`."""
    from flashinfer import fused_moe as api

    kernel, activation = layer.kernel, layer.packing.activation
    activations = {
        "swiglu": api.SwiGLU(),
        "clamped-swiglu": api.SwiGLU(activation.alpha, activation.beta, activation.limit),
        "geglu": api.GeGLUTanh(),
        "relu2": api.ReLU2(),
    }
    weights, inputs = (api.QuantFormat[_names(name)[0]] for name in (kernel.weights, kernel.inputs))
    config = api.MoEConfig(
        routing=api.RoutingConfig(num_experts=layer.count, top_k=layer.top_k),
        quant=api.QuantConfig(weight=weights, activation=inputs),
        experts=api.ExpertConfig(intermediate_size=layer.packing.sizes.padded_intermediate),
        activation=activations[activation.kind],
        backend=api.BackendOptions((getattr(api, kernel.options["config"])(),)),
    )
    pack = api.MoEWeightPack()
    pack.prepare_for(*weight_view(layer))
    return {"config": config, "weight_pack": pack}


def run(layer: PackedLayer, function: str, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from flashinfer import fused_moe as api

    key = layer.packing, layer.kernel, layer.count, layer.top_k
    if key not in layer.runners:
        layer.runners[key] = api.MoELayer(layer.arguments["config"], tokens.device)
    return layer.runners[key](api.MoEActivationPack(tokens, None, ids, weights), layer.arguments["weight_pack"])


def _names(name: str | None) -> tuple[str, str]:
    name = name or "bf16"
    return _NAMES.get(name, (name.upper(), name))
