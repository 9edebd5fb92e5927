"""The `convert` and `dequantize` commands, which round nothing to a new format."""

from collections.abc import Sequence
from pathlib import Path

from moeconv import schema
from moeconv.conversion.command import command_line
from moeconv.conversion.execution.job import Job
from moeconv.conversion.execution.output_checks import EveryValueChecks, StandardChecks
from moeconv.conversion.options import OutputOptions, Resources, job_device
from moeconv.conversion.planning.conversion import plan_conversion, plan_dequantization
from moeconv.conversion.planning.kv_cache import with_kv_cache
from moeconv.conversion.recipe import KV_CACHES
from moeconv.engines.registry import SERVING_ENGINES, EngineName
from moeconv.errors import MoeconvError
from moeconv.models.dialects.registry import WRITTEN_DIALECTS, DialectName
from moeconv.models.model import open_model
from moeconv.numerics.devices import explained
from moeconv.progress import Progress
from moeconv.report import Report


@explained()
def convert(
    model: str | Path,
    output: str | Path | None = None,
    *,
    dialect: DialectName | None = None,
    engine: EngineName | None = None,
    kv_cache: str | None = None,
    revision: str | None = None,
    family: str | Path | None = None,
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Move a quantized checkpoint to another dialect, without changing any code.

    At least one of `dialect` and `engine` is needed. Every value of the output is checked before it is published.

    Args:
        model: A folder that holds a checkpoint, or the id of a model on the Hub.
        output: The folder to write. By default it is a new one here, named after the model.
        dialect: The tensor names and config to write.
        engine: The engine that must load the output. It decides the dialect if that is left open.
        kv_cache: "fp8" declares an FP8 KV cache, and "bf16" drops the source's. By default that one is carried over.
        revision: A branch, tag or commit of a model on the Hub.
        family: The path of a TOML file that describes a model family which moeconv does not know.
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
    if not (dialect or engine):
        raise MoeconvError(f"Say what to convert to, with --dialect ({', '.join(WRITTEN_DIALECTS)}) or --engine.")
    dialect_name = schema.choose(dialect, WRITTEN_DIALECTS, "The dialect") if dialect else None
    engine_name = schema.choose(engine, SERVING_ENGINES, "The engine") if engine else None
    cache_name = schema.choose(kv_cache, KV_CACHES, "The kv_cache") if kv_cache else None
    options = OutputOptions(
        folder=output, overwrite=overwrite, max_shard_size=max_shard_size, include=include, dry_run=dry_run
    )
    source = open_model(model, revision, family)
    plan = plan_conversion(source, dialect_name, engine_name, max_shard_size)
    plan = with_kv_cache(plan, cache_name, engine_name, max_shard_size)
    command = command_line(
        "convert",
        model,
        dialect=dialect_name,
        engine=engine_name,
        kv_cache=cache_name,
        revision=revision,
        family=family,
        **options.recorded_flags(),
    )
    job = Job(
        plan=plan,
        command=command,
        folder=options.folder_for(source, str(plan.dialect)),
        output=options,
        resources=Resources("cpu", max_memory),
        checks=EveryValueChecks(source, engine_name),
        progress=progress or Progress(),
    )
    return job.run()


@explained()
def dequantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Decode a quantized checkpoint to BF16, in its family's original layout.

    Args:
        model: A folder that holds a checkpoint, or the id of a model on the Hub.
        output: The folder to write. By default it is a new one here, named after the model.
        revision: A branch, tag or commit of a model on the Hub.
        family: The path of a TOML file that describes a model family which moeconv does not know.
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
    source = open_model(model, revision, family)
    plan = plan_dequantization(source, max_shard_size)
    command = command_line(
        "dequantize", model, revision=revision, family=family, device=device, **options.recorded_flags()
    )
    job = Job(
        plan=plan,
        command=command,
        folder=options.folder_for(source, plan.format),
        output=options,
        resources=Resources(job_device(device), max_memory),
        checks=StandardChecks(source),
        progress=progress or Progress(),
    )
    return job.run()
