"""What every job that writes a checkpoint does once it has a plan."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from moeconv.calibration.calibrator import Calibration, Calibrator
from moeconv.errors import MoeconvError
from moeconv.gate.kernel_gate import KernelGate
from moeconv.jobs.reporting import finished_report, planned_compatibility, planned_report
from moeconv.pipeline.budget import Budget
from moeconv.pipeline.quantizer import Quantizer
from moeconv.pipeline.run import Run, create_shards
from moeconv.pipeline.tasks import Tasks
from moeconv.pipeline.team import Team
from moeconv.plan.plan import Plan
from moeconv.plan.work import Experts
from moeconv.progress import Progress
from moeconv.publishing.records import read_report
from moeconv.report import Report
from moeconv.storage.checkpoint import CONFIG, INDEX
from moeconv.storage.files import Files
from moeconv.storage.journal import Entry, Journal, read_journals
from moeconv.storage.output import REPORT, Output, digest, json_bytes
from moeconv.storage.tensors import CPU
from moeconv.version import __version__

_FETCHED = "fetched shards"  # the journal's key


@dataclass(frozen=True)
class Job:
    plan: Plan
    command: str
    output: Path
    overwrite: bool
    progress: Progress
    device: torch.device = CPU
    max_memory: int | str | None = None
    quantizer: Quantizer | None = None
    gate: KernelGate | None = None
    calibration: Calibration | None = None
    keep_source: bool = True
    team: Team = field(default_factory=Team)

    def run(self, dry_run: bool, **details: Any) -> Report:
        plan, model = self.plan, self.plan.model
        output, identity = Output(self.output, model.folder, self.overwrite), self._identity(details)
        report = replace(planned_report(plan, self.command, self.output), device=self.device.type, **details)
        report = replace(report, fingerprint=digest(identity))
        if not self.overwrite and not dry_run and (earlier := self._done_already(output, report)):
            return earlier
        output.check()
        budget = Budget.of(model, self.device, self.max_memory)
        for warning in plan.warnings:
            self.progress.notice(warning)
        for work in plan.works:
            if self.gate and isinstance(work, Experts) and work.needs_kernel:
                self.gate.prepare((work.target.format, model.activation, model.stored(work.source.mlps).has_biases))
        if dry_run:
            return replace(
                report, dry_run=True, free_bytes=output.free_bytes(), compatibility=planned_compatibility(plan)
            )

        tasks = Tasks(plan, output.stage, self.device, self.quantizer, self.gate)
        if len(set(self.team.gather(report.fingerprint))) > 1:
            raise MoeconvError(
                "The ranks differ in their source, options or version of moeconv. Launch them all alike."
            )
        with ExitStack() as leading:
            if self.team.leads:
                leading.enter_context(output.claimed(plan.nbytes))
                output.check()
                output.open_stage(identity, plan.nbytes)
                create_shards(tasks)
            self.team.gather(None)
            report, documents, fetched = self._fill(tasks, budget, identity, report)
            self.team.gather(None)
            if self.team.leads:
                self._publish(
                    output, {**documents, INDEX: json_bytes(plan.shards.index()), REPORT: json_bytes(report.to_dict())}
                )
                for name in fetched:
                    model.checkpoint.files.drop(name)
        self.team.gather(None)
        return report

    def _fill(
        self, tasks: Tasks, budget: Budget, identity: dict[str, str], report: Report
    ) -> tuple[Report, dict[str, bytes], set[str]]:
        checkpoint, earlier = self.plan.model.checkpoint, read_journals(tasks.stage)[1]
        fetched = {name for name in checkpoint.shards if name not in checkpoint.files.cached_before}
        fetched = (
            set()
            if self.keep_source
            else fetched | set(earlier[_FETCHED].result if _FETCHED in earlier else ()) & set(checkpoint.shards)
        )
        self.team.gather(None)  # all have read the journals before any writes to one
        with Journal(tasks.stage, identity, self.team.rank) as journal:
            if fetched:
                journal.record(_FETCHED, Entry([], sorted(fetched)))
            calibrator = self.calibration and Calibrator(self.calibration, tasks, journal, earlier, self.progress)
            layers = Run(tasks, budget, self.team, journal, earlier, self.progress, fetched).fill(
                calibrator.run() if calibrator else {}
            )
        report = finished_report(report, layers, self.gate)
        return calibrator.amend(report) if calibrator else report, calibrator.documents() if calibrator else {}, fetched

    def _publish(self, output: Output, documents: dict[str, bytes]) -> None:
        model = self.plan.model
        model.checkpoint.files.fetch(self.plan.side_files)
        for name in self.plan.side_files:
            (output.stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.folder / name, output.stage / name)
        for name, data in (self.plan.configs | documents).items():
            if name != CONFIG:
                (output.stage / name).write_bytes(data)
        output.publish(self.plan.configs[CONFIG])

    def _identity(self, details: dict[str, Any]) -> dict[str, str]:
        """All that decides the bytes and the checks, under the names by which a change is reported."""
        files, plan = self.plan.model.checkpoint.files, self.plan
        stamps = files.revision or [
            (name, size, files.modified(name))
            for name, size in files.sizes.items()
            if name in (*plan.model.checkpoint.shards, *plan.side_files)
        ]
        return {
            "version": __version__,
            "source": digest(stamps, plan.model.checkpoint.config),
            "recipe": digest(
                details.get("recipe"),
                details.get("rounding"),
                plan.model.family,
                *plan.configs.values(),
                *(shard.header for shard in plan.shards.shards),
            ),
            "calibration": digest(self.calibration and self.calibration.identity()),
            "device or validation": digest(self.device.type, details.get("backend"), self.gate and self.gate.identity),
        }

    def _done_already(self, output: Output, planned: Report) -> Report | None:
        """So that the same command can be run again whenever it was interrupted, even just as it ended."""
        if output.finished_report().get("fingerprint") != planned.fingerprint:
            return None
        files = Files(self.output, str(self.output))
        report = read_report(files)
        sizes = {shard.name: shard.nbytes for shard in self.plan.shards.shards}
        if report is None or not (sizes.items() <= files.sizes.items() and files.sizes.keys() >= set(report.files)):
            return None
        if self.team.leads:
            with output.claimed(0):
                output.clear_stage()
            self.progress.notice(f"{self.output} holds this very conversion already. Pass --overwrite to do it again.")
        return report


def command_line(name: str, model: object, **options: Any) -> str:
    """The command that does what these arguments do."""
    words = ["moeconv", name, str(model)]
    for key, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False:
                words += [f"--{key.replace('_', '-')}", *([] if each is True else [str(each)])]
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
        raise MoeconvError("The GPU is out of memory. Free some, lower --max-memory, or pass --device cpu.") from error
