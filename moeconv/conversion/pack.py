"""The `pack` and `unpack` commands, which put experts into a kernel's layout and take them out again."""

from collections.abc import Sequence
from pathlib import Path

from moeconv.conversion.command import command_line
from moeconv.conversion.execution.job import Job
from moeconv.conversion.execution.output_checks import OutputChecks, StandardChecks
from moeconv.conversion.options import KernelOptions, OutputOptions, Resources, Validation, job_device
from moeconv.conversion.planning.packing import plan_packing, plan_unpacking
from moeconv.kernels.packed_model import open_packed
from moeconv.models.model import open_model
from moeconv.numerics.devices import explained
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate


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
    validate: Validation = "auto",
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a checkpoint's routed experts in the layout of a fused kernel. No engine loads the result.

    Args:
        model: A folder that holds a checkpoint, or the id of a model on the Hub.
        output: The folder to write. By default it is a new one here, named after the model.
        kernel: The provider, name or id of a fused kernel, as `moeconv kernels` lists them.
        arch: The GPU architecture of that kernel, such as "sm90". The default is this machine's.
        revision: A branch, tag or commit of a model on the Hub.
        family: The path of a TOML file that describes a model family which moeconv does not know.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU, if there is one.
        validate: "kernel" refuses to go on without a fused kernel to check the experts, and "weights" runs none.
            "auto", the default, runs one if it can.
        include: Globs of more of the source's files to copy.
        max_shard_size: The largest size of a shard, in bytes or as text such as "200MB".
        max_memory: The memory to work within, in bytes or as text. The default is 1.5GB on a CPU and 8GB on a GPU.
        overwrite: Whether to replace moeconv's own earlier or unfinished output in the folder.
        dry_run: Whether to report what would be written, and write nothing.
        progress: Is told how far the work has come, and gets its notices.

    Returns:
        The report of what was done. Except in a dry run, the output holds it too, as `moeconv-report.json`.

    Raises:
        GateError: The kernel check failed, so nothing was published.
        MoeconvError: An option or the source is not valid, or the output folder cannot be used.
    """
    progress = progress or Progress()
    options = OutputOptions(
        folder=output, overwrite=overwrite, max_shard_size=max_shard_size, include=include, dry_run=dry_run
    )
    resources = Resources(job_device(device), max_memory)
    kernel_options = KernelOptions(validate=validate, kernel=kernel, arch=arch, packed=True)
    choice = kernel_options.choice(resources)
    source = open_model(model, revision, family)
    command = command_line(
        "pack",
        model,
        kernel=kernel,
        arch=f"sm{choice.arch}",
        revision=revision,
        family=family,
        device=device,
        validate=None if validate == "auto" else validate,
        **options.recorded_flags(),
    )
    job = Job(
        plan=plan_packing(source, choice, max_shard_size),
        command=command,
        folder=options.folder_for(source, f"{kernel}-sm{choice.arch}"),
        output=options,
        resources=resources,
        checks=StandardChecks(source),
        progress=progress,
        kernel_check=kernel_options.kernel_check(resources, progress),
    )
    return job.run()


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
    """Restore the tensors and the config from which a packed checkpoint was made.

    Args:
        model: A folder that holds a checkpoint, or the id of a model on the Hub.
        output: The folder to write. By default it is a new one here, named after the model.
        revision: A branch, tag or commit of a model on the Hub.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU, if there is one.
        include: Globs of more of the source's files to copy.
        max_shard_size: The largest size of a shard, in bytes or as text such as "200MB".
        max_memory: The memory to work within, in bytes or as text. The default is 1.5GB on a CPU and 8GB on a GPU.
        overwrite: Whether to replace moeconv's own earlier or unfinished output in the folder.
        dry_run: Whether to report what would be written, and write nothing.
        progress: Is told how far the work has come, and gets its notices.

    Returns:
        The report of what was done. Except in a dry run, the output holds it too, as `moeconv-report.json`.

    Raises:
        MoeconvError: An option or the source is not valid, or the output folder cannot be used.
    """
    options = OutputOptions(
        folder=output, overwrite=overwrite, max_shard_size=max_shard_size, include=include, dry_run=dry_run
    )
    plan = plan_unpacking(open_packed(open_checkpoint(locate(model, revision))), max_shard_size)
    job = Job(
        plan=plan,
        command=command_line("unpack", model, revision=revision, device=device, **options.recorded_flags()),
        folder=options.folder_for(plan.model, "unpacked"),
        output=options,
        resources=Resources(job_device(device), max_memory),
        checks=OutputChecks(),
        progress=progress or Progress(),
    )
    return job.run()
