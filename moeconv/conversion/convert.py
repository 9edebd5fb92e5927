"""The jobs that round nothing new."""

from collections.abc import Sequence
from pathlib import Path

from moeconv import schema
from moeconv.conversion.execution.job import Job, command_line, output_folder
from moeconv.conversion.planning.conversion import plan_conversion, plan_dequantization
from moeconv.errors import MoeconvError
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import ENGINES
from moeconv.models.model import open_model
from moeconv.numerics.devices import choose_device, explained
from moeconv.progress import Progress
from moeconv.report import Report


@explained()
def convert(
    model: str | Path,
    output: str | Path | None = None,
    *,
    dialect: str | None = None,
    engine: str | None = None,
    revision: str | None = None,
    family: str | Path | None = None,
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Move a quantized checkpoint to another dialect, without touching a code."""
    if not (dialect or engine):
        raise MoeconvError(f"Say what to convert to, with --dialect ({', '.join(DIALECTS)}) or --engine.")
    dialect = dialect and schema.choose(dialect, DIALECTS, "The dialect")
    engine = engine and schema.choose(engine, ENGINES, "The engine")
    plan = plan_conversion(open_model(model, revision, family), dialect, engine, max_shard_size)
    command = command_line(
        "convert",
        model,
        dialect=dialect,
        engine=engine,
        revision=revision,
        family=family,
        include=include,
        max_shard_size=max_shard_size,
        output=output,
    )
    folder = output_folder(output, plan, str(plan.dialect))
    job = Job(
        plan,
        command,
        folder,
        overwrite,
        progress or Progress(),
        max_memory=max_memory,
        include=include,
        engine=engine,
        moves_codes=True,
    )
    return job.run(dry_run)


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
    """Decode a quantized checkpoint to BF16, in its family's original layout."""
    plan = plan_dequantization(open_model(model, revision, family), max_shard_size)
    command = command_line(
        "dequantize",
        model,
        revision=revision,
        family=family,
        device=device,
        include=include,
        max_shard_size=max_shard_size,
        output=output,
    )
    folder = output_folder(output, plan, plan.format)
    job = Job(
        plan, command, folder, overwrite, progress or Progress(), choose_device(device), max_memory, include=include
    )
    return job.run(dry_run)
