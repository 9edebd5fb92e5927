"""Takes a job from an empty staging folder to a published checkpoint, together with the other ranks."""

from __future__ import annotations

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from moeconv.conversion.execution.executor import Executor, Results
from moeconv.conversion.execution.identity import Identity
from moeconv.conversion.execution.output_checks import StagedOutput
from moeconv.conversion.execution.reporting import announce_warnings, with_measurements
from moeconv.conversion.execution.worker import Worker
from moeconv.errors import MoeconvError
from moeconv.models.budget import Budget
from moeconv.report import Coverage, Report
from moeconv.storage.checksums import file_checksums
from moeconv.storage.journal import Entry, Journal, read_journals
from moeconv.storage.output import REPORT, Output, json_bytes

if TYPE_CHECKING:
    from moeconv.conversion.execution.job import Job

_FETCHED_SHARDS_KEY = "fetched shards"  # in the journal


@dataclass(frozen=True)
class FilledShards:
    """What is known once all weights are written."""

    results: Results
    coverage: Coverage | None = None  # of the calibration
    documents: dict[str, bytes] = field(default_factory=dict)  # the files that calibration adds, by name


@dataclass(frozen=True)
class CheckpointWriter:
    job: Job
    output: Output
    identity: Identity
    budget: Budget

    def write(self, planned: Report) -> Report:
        """Write the checkpoint, and return its finished report on every rank."""
        job = self.job
        ranks = job.ranks
        if len(set(ranks.gather(planned.fingerprint))) > 1:
            raise MoeconvError(
                "The ranks differ in their source, options or version of moeconv. Launch them all alike."
            )
        report = planned
        with ExitStack() as claim:
            if ranks.is_leader:
                claim.enter_context(self.output.claimed(job.plan.nbytes))
                self._prepare_staging_folder()
            ranks.wait_for_all()
            earlier = read_journals(self.output.staging)[1]
            ranks.wait_for_all()  # all must have read the journals before any writes to one

            droppable = self._droppable_shards(earlier)
            filled = self._fill_shards(earlier, droppable)
            source_warnings = [text for warnings in ranks.gather(job.checks.source_warnings) for text in warnings]
            if ranks.is_leader:
                report = self._publish(self._final_report(planned, filled, source_warnings), filled)
                for name in droppable:
                    job.plan.model.checkpoint.files.drop(name)
        return ranks.from_leader(report)

    def _prepare_staging_folder(self) -> None:
        self.output.check()  # again, now that no other run can change the folder
        self.output.open_staging(self.identity.changes_since, self.job.plan.nbytes)
        self.job.push.create_repository()
        for shard in self.job.plan.shards.shards:
            path = self.output.staging / shard.name
            path.touch()
            with path.open("r+b") as file:
                file.write(shard.header)
                file.truncate(shard.nbytes)

    def _droppable_shards(self, earlier: dict[str, Entry]) -> set[str]:
        """With --no-keep-source, return the shards that this run fetches, and those that an interrupted one did."""
        if self.job.resources.keep_source:
            return set()
        checkpoint = self.job.plan.model.checkpoint
        fetched_earlier = earlier[_FETCHED_SHARDS_KEY].result if _FETCHED_SHARDS_KEY in earlier else []
        cached = checkpoint.files.cached_before
        return {name for name in checkpoint.shards if name not in cached or name in fetched_earlier}

    def _fill_shards(self, earlier: dict[str, Entry], droppable: set[str]) -> FilledShards:
        job = self.job
        worker = Worker(
            plan=job.plan,
            staging_folder=self.output.staging,
            device=torch.device(job.resources.device),
            checks=job.checks,
            quantizer=job.quantization.quantizer if job.quantization else None,
            kernel_check=job.kernel_check,
        )
        with Journal(self.output.staging, self.identity.digests, job.ranks.rank) as journal:
            if droppable:
                journal.record(_FETCHED_SHARDS_KEY, Entry([], sorted(droppable)))
            executor = Executor(
                worker=worker,
                budget=self.budget,
                ranks=job.ranks,
                journal=journal,
                earlier=earlier,
                progress=job.progress,
                droppable=droppable,
            )
            try:
                return self._execute(executor)
            except MoeconvError:
                # A source that was replaced fails in many ways, and the replacement is the cause to name.
                checkpoint = job.plan.model.checkpoint
                checkpoint.files.stamps.require_unchanged(checkpoint.shards)
                raise

    def _execute(self, executor: Executor) -> FilledShards:
        quantization = self.job.quantization
        if quantization is None or quantization.calibration is None:
            return FilledShards(executor.run())
        from moeconv.conversion.calibration.calibrator import Calibrator  # few jobs need the model runner

        calibrator = Calibrator(quantization.calibration, executor)
        results = calibrator.run()
        return FilledShards(results, calibrator.coverage(), calibrator.documents())

    def _final_report(self, planned: Report, filled: FilledShards, source_warnings: list[str]) -> Report:
        job = self.job
        report = with_measurements(planned, filled.results.layers, job.kernel_check)
        report = replace(report, calibration=filled.coverage, files=sorted({*report.files, *filled.documents}))
        staged = StagedOutput(self.output.staging, filled.results.outcomes, self.budget, job.progress)
        report = job.checks.check_values(report, staged)
        return announce_warnings(report, source_warnings, job.progress, shown=planned.warnings)

    def _publish(self, report: Report, filled: FilledShards) -> Report:
        plan = self.job.plan
        checkpoint = plan.model.checkpoint
        layout = checkpoint.layout
        staging_folder = self.output.staging
        checkpoint.files.fetch(plan.side_files)
        for name in plan.side_files:
            (staging_folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.files.folder / name, staging_folder / name)
        checkpoint.files.stamps.require_unchanged([layout.config, *checkpoint.shards, *plan.side_files])

        documents = plan.configs | filled.documents | {layout.index: json_bytes(plan.shards.index())}
        config = documents.pop(layout.config)  # it appears last, because it makes a folder look finished
        for name, data in documents.items():
            (staging_folder / name).write_bytes(data)
        checksums = file_checksums(staging_folder, set(report.files) - {layout.config, REPORT}, filled.results.written)
        report = replace(report, checksums=checksums)
        (staging_folder / REPORT).write_bytes(json_bytes(report.to_dict()))
        self.output.publish(config, layout)
        return report
