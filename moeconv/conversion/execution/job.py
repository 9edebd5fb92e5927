"""What every job that writes a checkpoint does once it has a plan."""

import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from moeconv.conversion.calibration.calibrator import Calibration, Calibrator
from moeconv.conversion.execution.executor import Executor, create_shards
from moeconv.conversion.execution.identity import Identity
from moeconv.conversion.execution.outcome import Outcome
from moeconv.conversion.execution.ranks import Ranks
from moeconv.conversion.execution.reporting import finished_report, planned_report
from moeconv.conversion.execution.soundness import Soundness
from moeconv.conversion.execution.worker import Worker
from moeconv.conversion.execution.zeros import ZeroCheck
from moeconv.conversion.planning.plan import Plan, with_side_files
from moeconv.conversion.planning.work import ExpertsWork
from moeconv.errors import MoeconvError, listing
from moeconv.models.budget import Budget
from moeconv.numerics.quantizer import Quantizer
from moeconv.paths import typed_path
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checkpoint import CONFIG, INDEX
from moeconv.storage.checksums import file_checksums, matches_checksum
from moeconv.storage.files import Files
from moeconv.storage.journal import Entry, Journal, read_journals
from moeconv.storage.output import REPORT, Output, digest, json_bytes
from moeconv.storage.records import read_report
from moeconv.storage.tensors import CPU
from moeconv.verification.checks.kernel_check import KernelCheck
from moeconv.version import __version__

_FETCHED = "fetched shards"  # the journal's key
_NEGATABLE = ("power_of_two_scales",)  # for these options, False is not the default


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
    gate: KernelCheck | None = None
    calibration: Calibration | None = None
    keep_source: bool = True
    ranks: Ranks = field(default_factory=Ranks)
    include: str | Sequence[str] = ()
    engine: str | None = None  # the one that must serve the output, if the user named one
    moves_codes: bool = False  # no weights check sees them, so the output's values are verified
    restores: bool = False  # `unpack` gives back whatever was packed, and does not judge it
    before_writing: Callable[[], None] | None = None  # called once the output folder is known to be usable

    def run(self, dry_run: bool, **details: Any) -> Report:
        plan, model = with_side_files(self.plan, self.include), self.plan.model
        files = model.checkpoint.files
        output, identity = Output(self.output, files, self.overwrite), self._identity(details)
        report = replace(planned_report(plan, self.command, self.output), device=self.device.type, **details)
        report = replace(
            report, fingerprint=digest(identity.digests, plan.side_files, files.stamps.identity(plan.side_files))
        )
        if not self.overwrite and not dry_run and (earlier := self._done_already(output, report)):
            return earlier
        output.check()
        budget = Budget.of(model, self.device, self.max_memory)
        soundness, zeros = Soundness(plan, self.engine), ZeroCheck(model)
        if not self.restores:
            report = soundness.check_plan(report, with_table=dry_run)
            zeros.check(model.checkpoint.shards)
        report = self._warned(report, zeros.warnings, shown=[])
        for work in plan.works:
            if self.gate and isinstance(work, ExpertsWork) and work.needs_kernel:
                self.gate.prepare((work.target.format, model.activation, model.stored(work.source.spec).has_biases))
        if dry_run:
            return replace(report, dry_run=True, free_bytes=output.free_bytes(), compatibility=soundness.compatibility)

        worker = Worker(plan, output.stage, self.device, self.quantizer, self.gate, None if self.restores else zeros)
        if len(set(self.ranks.gather(report.fingerprint))) > 1:
            raise MoeconvError(
                "The ranks differ in their source, options or version of moeconv. Launch them all alike."
            )
        with ExitStack() as leading:
            if self.ranks.leads:
                leading.enter_context(output.claimed(plan.nbytes))
                output.check()
                output.open_stage(identity.changes_since, plan.nbytes)
                if self.before_writing:
                    self.before_writing()
                create_shards(worker)
            self.ranks.gather(None)
            filled = self._fill(worker, budget, identity.digests, report)
            late_warnings = [warning for warnings in self.ranks.gather(zeros.warnings) for warning in warnings]
            shown, report = report.warnings, filled.report
            if self.ranks.leads:
                if self.moves_codes:
                    report = soundness.check_every_value(report, output.stage, budget, self.progress)
                else:
                    report = soundness.check_measurements(report, output.stage, filled.outcomes)
                report = self._publish(plan, output, self._warned(report, late_warnings, shown), filled.documents)
                for name in filled.fetched:
                    files.drop(name)
        return self.ranks.gather(report)[0]

    def _warned(self, report: Report, more: list[str], shown: list[str]) -> Report:
        """Add these warnings to the report, and show all of its warnings that have not been shown."""
        warnings = list(dict.fromkeys([*report.warnings, *more]))
        for warning in warnings:
            if warning not in shown:
                self.progress.notice(warning)
        return replace(report, warnings=warnings)

    def _fill(self, worker: Worker, budget: Budget, identity: dict[str, str], report: Report) -> "_Filled":
        checkpoint, earlier = self.plan.model.checkpoint, read_journals(worker.stage)[1]
        fetched = {name for name in checkpoint.shards if name not in checkpoint.files.cached_before}
        fetched = (
            set()
            if self.keep_source
            else fetched | set(earlier[_FETCHED].result if _FETCHED in earlier else ()) & set(checkpoint.shards)
        )
        self.ranks.gather(None)  # all have read the journals before any writes to one
        with Journal(worker.stage, identity, self.ranks.rank) as journal:
            if fetched:
                journal.record(_FETCHED, Entry([], sorted(fetched)))
            calibrator = self.calibration and Calibrator(self.calibration, worker, journal, earlier, self.progress)
            try:
                layers, outcomes = Executor(worker, budget, self.ranks, journal, earlier, self.progress, fetched).fill(
                    calibrator.run() if calibrator else {}
                )
            except MoeconvError:
                # A source that was replaced fails in many ways, and the replacement is the one to name.
                checkpoint.files.stamps.require_unchanged(checkpoint.shards)
                raise
        report = finished_report(report, layers, self.gate)
        if calibrator:
            return _Filled(calibrator.amend(report), outcomes, calibrator.documents(), fetched)
        return _Filled(report, outcomes, {}, fetched)

    def _publish(self, plan: Plan, output: Output, report: Report, documents: dict[str, bytes]) -> Report:
        checkpoint = plan.model.checkpoint
        checkpoint.files.fetch(plan.side_files)
        for name in plan.side_files:
            (output.stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.files.folder / name, output.stage / name)
        checkpoint.files.stamps.require_unchanged([CONFIG, *checkpoint.shards, *plan.side_files])
        for name, data in (plan.configs | documents | {INDEX: json_bytes(plan.shards.index())}).items():
            if name != CONFIG:
                (output.stage / name).write_bytes(data)

        written = (part for entry in read_journals(output.stage)[1].values() for part in entry.written)
        checksums = file_checksums(output.stage, set(report.files) - {CONFIG, REPORT}, written)
        report = replace(report, checksums=checksums)
        (output.stage / REPORT).write_bytes(json_bytes(report.to_dict()))
        output.publish(plan.configs[CONFIG])
        return report

    def _identity(self, details: dict[str, Any]) -> Identity:
        plan, checkpoint = self.plan, self.plan.model.checkpoint
        recipe = details.get("recipe")
        if recipe and not plan.power_of_two:  # saying no and leaving it out give the same bytes here
            recipe = {key: value for key, value in recipe.items() if key != "power_of_two_scales"}
        digests = {
            "version": __version__,
            "source": digest(checkpoint.files.stamps.identity(checkpoint.shards), checkpoint.config),
            "recipe": digest(
                recipe,
                details.get("rounding"),
                plan.model.family.resume_key(),
                *plan.configs.values(),
                *(shard.header for shard in plan.shards.shards),
            ),
            "calibration": digest(self.calibration and self.calibration.identity()),
            "device or validation": digest(self.device.type, details.get("backend"), self.gate and self.gate.identity),
        }
        return Identity(checkpoint, digests)

    def _done_already(self, output: Output, planned: Report) -> Report | None:
        """So that the same command can be run again whenever it was interrupted, even just as it ended."""
        if output.finished_report().get("fingerprint") != planned.fingerprint:
            return None
        report = read_report(Files(self.output, str(self.output)))
        if report is None:
            return None
        if damaged := self.ranks.gather(self._damaged_files(report, planned) if self.ranks.leads else [])[0]:
            raise MoeconvError(
                f"{self.output} holds this conversion, but {listing(damaged)} has changed since it was written. "
                "Pass --overwrite to convert again, or choose another folder with -o."
            )
        if self.ranks.leads:
            with output.claimed(0):
                output.clear_stage()
            self.progress.notice(f"{self.output} holds this very conversion already. Pass --overwrite to do it again.")
        return report

    def _damaged_files(self, report: Report, planned: Report) -> list[str]:
        damaged = []
        if (self.output / CONFIG).read_bytes() != self.plan.configs[CONFIG]:
            damaged.append(CONFIG)
        # The card is the user's to edit.
        for name in sorted({*planned.files, *report.files} - {CONFIG, REPORT, "README.md"}):
            checksum = report.checksums.get(name)
            if checksum is None or not matches_checksum(self.output, name, checksum):
                damaged.append(name)
        return damaged


@dataclass(frozen=True)
class _Filled:
    report: Report
    outcomes: dict[str, list[Outcome]]  # by the module of an MLP or of a layer's experts
    documents: dict[str, bytes]  # by file name
    fetched: set[str]  # source shards to delete


def command_line(name: str, model: object, **options: Any) -> str:
    """The command that does what these arguments do."""
    words = ["moeconv", name, str(model)]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if value is True:
            words.append(f"--{flag}")
        elif value is False:
            if key in _NEGATABLE:
                words.append(f"--no-{flag}")
        elif isinstance(value, list | tuple):
            for item in value:
                words += [f"--{flag}", str(item)]
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)


def output_folder(output: str | Path | None, plan: Plan, suffix: str) -> Path:
    return typed_path(output) if output else Path(f"{plan.model.checkpoint.files.name}-{suffix}")
