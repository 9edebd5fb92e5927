"""Packs a checkpoint for a kernel, restores it, and loads a packed layer."""

from collections.abc import Sequence
from pathlib import Path

import torch

from moeconv import schema
from moeconv.errors import MoeconvError, listing
from moeconv.gate.kernel_gate import VALIDATIONS, KernelGate
from moeconv.jobs.job import Job, command_line, explained, output_folder
from moeconv.kernels.choice import KernelChoice, arch_of
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.table import BACKENDS
from moeconv.layouts.packing import MATRICES
from moeconv.pipeline.quantizer import choose_device
from moeconv.plan.packing import plan_packing, plan_unpacking
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate
from moeconv.weights.model import open_model
from moeconv.weights.packed_model import open_packed


@explained()
def pack(
    model: str | Path,
    output: str | Path | None = None,
    *,
    kernel: str,
    arch: str | None = None,
    revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    validate: str = "auto",
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write the routed experts as a FlashInfer kernel takes them. No engine loads the result."""
    where, progress = choose_device(device), progress or Progress()
    choice = packing_choice(kernel, arch, where)
    gate = KernelGate(schema.choose(validate, VALIDATIONS, "The validation"), where, choice, progress)
    plan = plan_packing(open_model(model, revision, family), choice, max_shard_size)
    command = command_line(
        "pack",
        model,
        kernel=kernel,
        arch=f"sm{choice.arch}",
        revision=revision,
        family=family,
        device=device,
        validate=None if validate == "auto" else validate,
        include=include,
        max_shard_size=max_shard_size,
        output=output,
    )
    folder = output_folder(output, plan, f"{kernel}-sm{choice.arch}")
    return Job(plan, command, folder, overwrite, progress, where, max_memory, gate=gate, include=include).run(dry_run)


@explained()
def unpack(
    model: str | Path,
    output: str | Path | None = None,
    *,
    revision: str | None = None,
    device: str | None = None,
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Restore the tensors and config from which a packed checkpoint was made."""
    plan = plan_unpacking(open_packed(open_checkpoint(locate(model, revision))), max_shard_size)
    command = command_line(
        "unpack", model, revision=revision, device=device, include=include, max_shard_size=max_shard_size, output=output
    )
    folder = output_folder(output, plan, "unpacked")
    job = Job(
        plan,
        command,
        folder,
        overwrite,
        progress or Progress(),
        choose_device(device),
        max_memory,
        include=include,
        restores=True,
    )
    return job.run(dry_run)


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
    modules = {each.index: mlps.module for each, mlps in reversed(packed.original.routed)}
    stored = packed.layers.get(modules.get(layer, "") if isinstance(layer, int) else layer)
    if stored is None:
        raise MoeconvError(f"{model} has no packed layer {layer!r}. Choose from: {listing(sorted(modules), 8)}.")
    files, count = packed.checkpoint.files, stored.mlps.count
    files.fetch(sorted({packed.checkpoint.tensors[tensor.name].file for tensor in stored.tensors()}))
    tensors = stored.read(files.folder, range(count), where)
    for matrix, scale in zip(MATRICES, input_scales or (), strict=False):
        tensors[f"{matrix}_input_scale"] = torch.full((count,), scale, dtype=torch.float32, device=where)
    return PackedLayer(stored.kernel, stored.packing, tensors, packed.original.config.top_k)


def packing_choice(kernel: str | None, arch: str | None, device: torch.device) -> KernelChoice:
    """Packed bytes suit one kernel on one architecture, so neither may stay open."""
    choice = KernelChoice.parse(kernel, arch or arch_of(device))
    if choice.kernel is None:
        raise MoeconvError(f"Say which kernel to pack for, with --kernel: {', '.join(BACKENDS)}.")
    if choice.arch is None:
        raise MoeconvError("Say which GPUs to pack for, with --arch: sm90, sm100 or sm120.")
    return choice
