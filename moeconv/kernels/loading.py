"""Loads one layer of a packed checkpoint, ready to run."""

from pathlib import Path

import torch

from moeconv.errors import MoeconvError, listing
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.layout import MATRICES
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.packed_model import PackedModel, open_packed
from moeconv.numerics.devices import choose_device, explained
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate


@explained()
def load_packed_layer(
    model: str | Path,
    layer: int | str,
    *,
    device: str | None = None,
    input_scales: tuple[float, float] | None = None,
    revision: str | None = None,
) -> PackedLayer:
    """Load one layer's routed experts from a packed checkpoint.

    Args:
        model: The packed checkpoint, as a folder or a Hub id.
        layer: The layer's number, or the name of its experts' module.
        device: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        input_scales: The scales of FC1's input and of FC2's. They replace the checkpoint's.
        revision: A branch, tag or commit of a Hub model.

    Returns:
        The layer. Call it with tokens and their routing, or pass its `arguments` to the kernel yourself.

    Raises:
        MoeconvError: The checkpoint is not packed, is damaged, or has no such layer.
    """
    packed = open_packed(open_checkpoint(locate(model, revision)))
    torch_device = choose_device(device)
    mlp = _find_layer(packed, layer, model)

    checkpoint = packed.checkpoint
    shards = {checkpoint.tensors[tensor.name].file for tensor in mlp.tensors()}
    checkpoint.files.fetch(sorted(shards))
    count = mlp.spec.count
    tensors = mlp.read(checkpoint.files.folder, range(count), torch_device)
    if input_scales is not None:
        for matrix, scale in zip(MATRICES, input_scales, strict=False):
            tensors[f"{matrix}_input_scale"] = torch.full((count,), scale, dtype=torch.float32, device=torch_device)
    return PackedLayer(mlp.kernel, mlp.packing, tensors, packed.original.config.top_k)


def _find_layer(packed: PackedModel, layer: int | str, model: str | Path) -> PackedMlp:
    modules: dict[int, str] = {}
    for routed_layer, mlp in packed.original.routed:
        modules.setdefault(routed_layer.index, mlp.module)  # an MTP layer may repeat an earlier layer's number
    module = modules.get(layer) if isinstance(layer, int) else layer
    if module is None or module not in packed.layers:
        raise MoeconvError(f"{model} has no packed layer {layer!r}. Choose from: {listing(sorted(modules), 8)}.")
    return packed.layers[module]
