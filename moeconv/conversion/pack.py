"""Packs a checkpoint for a kernel, restores it, and loads a packed layer."""

from collections.abc import Sequence
from pathlib import Path

from moeconv import schema
from moeconv.conversion.execution.job import Job, command_line, output_folder
from moeconv.conversion.planning.packing import plan_packing, plan_unpacking
from moeconv.kernels.choice import packing_choice
from moeconv.kernels.packed_model import open_packed
from moeconv.models.model import open_model
from moeconv.numerics.devices import choose_device, explained
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate
from moeconv.verification.checks.kernel_check import VALIDATIONS, KernelCheck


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
    gate = KernelCheck(schema.choose(validate, VALIDATIONS, "The validation"), where, choice, progress)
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
