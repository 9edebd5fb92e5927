"""Loads one layer of a packed checkpoint, ready to run."""

from pathlib import Path

import torch

from moeconv.errors import MoeconvError, listing
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packed_model import open_packed
from moeconv.kernels.packing import MATRICES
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
    """One layer of a packed checkpoint, by number or by its experts' module.

    `input_scales`, of FC1's input and of FC2's, replace the checkpoint's.
    """
    packed, where = open_packed(open_checkpoint(locate(model, revision))), choose_device(device)
    modules = {each.index: mlp.module for each, mlp in reversed(packed.original.routed)}
    stored = packed.layers.get(modules.get(layer, "") if isinstance(layer, int) else layer)
    if stored is None:
        raise MoeconvError(f"{model} has no packed layer {layer!r}. Choose from: {listing(sorted(modules), 8)}.")
    files, count = packed.checkpoint.files, stored.spec.count
    files.fetch(sorted({packed.checkpoint.tensors[tensor.name].file for tensor in stored.tensors()}))
    tensors = stored.read(files.folder, range(count), where)
    for matrix, scale in zip(MATRICES, input_scales or (), strict=False):
        tensors[f"{matrix}_input_scale"] = torch.full((count,), scale, dtype=torch.float32, device=where)
    return PackedLayer(stored.kernel, stored.packing, tensors, packed.original.config.top_k)
