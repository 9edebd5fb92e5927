"""What every job that writes a checkpoint does once it has a plan."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from moeconv.errors import MoeconvError
from moeconv.gate.kernel_gate import KernelGate
from moeconv.jobs.reporting import checks_of, planned_compatibility, planned_report
from moeconv.pipeline.quantizer import Quantizer
from moeconv.pipeline.run import run
from moeconv.pipeline.tasks import Tasks
from moeconv.plan.plan import Plan
from moeconv.plan.work import Experts
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checkpoint import INDEX
from moeconv.storage.output import REPORT, Output, json_bytes
from moeconv.storage.tensors import CPU

DEFAULT_SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class Job:
    plan: Plan
    command: str
    output: Path
    overwrite: bool
    progress: Progress
    device: torch.device = CPU
    quantizer: Quantizer | None = None
    gate: KernelGate | None = None

    def run(self, dry_run: bool, **details: Any) -> Report:
        plan, model = self.plan, self.plan.model
        output = Output(self.output, model.folder, self.overwrite)
        output.check()
        report = replace(planned_report(plan, self.command, self.output), device=self.device.type, **details)
        for warning in plan.warnings:
            self.progress.notice(warning)
        for work in plan.works:
            if self.gate and isinstance(work, Experts) and work.needs_kernel:
                self.gate.prepare((work.target.format, model.activation, model.stored(work.source.mlps).has_biases))
        if dry_run:
            return replace(
                report, dry_run=True, free_bytes=output.free_bytes(), compatibility=planned_compatibility(plan)
            )

        with output.staging(plan.nbytes) as stage:
            model.checkpoint.files.fetch([*plan.side_files, *model.checkpoint.shards])
            layers = run(Tasks(plan, stage, self.device, self.quantizer, self.gate), self.progress)
            report = replace(report, layers=layers, checks=checks_of(layers, self.gate))
            for name in plan.side_files:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(model.folder / name, stage / name)
            documents = {INDEX: json_bytes(plan.shards.index()), REPORT: json_bytes(report.to_dict()), **plan.configs}
            for name, data in documents.items():
                (stage / name).write_bytes(data)
        return report


def command_line(name: str, model: object, **options: Any) -> str:
    """The command that does what these arguments do."""
    words = ["moeconv", name, str(model)]
    for key, value in options.items():
        if value not in (None, False):
            words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def output_folder(output: str | Path | None, plan: Plan, suffix: str) -> Path:
    return Path(output).expanduser() if output else Path(f"{plan.model.checkpoint.files.name}-{suffix}")


@contextmanager
def explained() -> Iterator[None]:
    """Around a job: what the machine refuses becomes an error with a remedy."""
    try:
        yield
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        raise MoeconvError(
            f"{subject}{error.strerror or error}. Check the path, its permissions and the disk."
        ) from error
    except torch.OutOfMemoryError as error:
        raise MoeconvError("The GPU is out of memory. Free some, or pass --device cpu.") from error
