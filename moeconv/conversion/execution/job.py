"""What every command that writes a checkpoint does once it has a plan, up to the point where a dry run ends."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from moeconv.conversion.execution.finished_output import finished_report
from moeconv.conversion.execution.identity import Identity
from moeconv.conversion.execution.output_checks import OutputChecks
from moeconv.conversion.execution.ranks import Ranks
from moeconv.conversion.execution.reporting import announce_warnings, planned_report
from moeconv.conversion.options import OutputOptions, PushOptions, Resources
from moeconv.conversion.planning.plan import Plan, with_side_files
from moeconv.models.budget import Budget
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.output import Output

if TYPE_CHECKING:
    from moeconv.conversion.calibration.samples import Calibration
    from moeconv.conversion.recipe import Recipe
    from moeconv.numerics.quantizer import Quantizer
    from moeconv.verification.checks.kernel_check import KernelCheck


@dataclass(frozen=True)
class Quantization:
    """How `quantize` rounds. The other commands round nothing, and have none."""

    recipe: Recipe
    quantizer: Quantizer
    rounding: str  # the name of the main format's rounding
    calibration: Calibration | None = None
    sensitivity: dict[str, float] | None = None  # by module, if --target-bits measured it


@dataclass(frozen=True)
class Job:
    """A plan, with all that is needed to carry it out."""

    plan: Plan
    command: str  # for the report
    folder: Path
    output: OutputOptions
    resources: Resources
    checks: OutputChecks
    progress: Progress
    kernel_check: KernelCheck | None = None
    quantization: Quantization | None = None
    push: PushOptions = field(default_factory=PushOptions)
    ranks: Ranks = field(default_factory=Ranks)

    def run(self) -> Report:
        """Refuse whatever the headers and the options show to be wrong, and then write the checkpoint."""
        job = replace(self, plan=with_side_files(self.plan, self.output.include))
        return job._run_with_side_files()

    def _run_with_side_files(self) -> Report:
        plan = self.plan
        output = Output(self.folder, plan.model.checkpoint.files, self.output.overwrite)
        identity = Identity.of(self)
        report = self._planned_report(identity)
        if not self.output.overwrite and not self.output.dry_run:
            stored = finished_report(output, plan, report, self.ranks, self.progress)
            if stored:
                return stored

        output.check()
        budget = Budget.of(plan.model, self.resources.device_type, self.resources.max_memory)
        report = self.checks.check_plan(plan, report)
        self.checks.check_source_shards(plan.model.checkpoint.shards)
        report = announce_warnings(report, self.checks.source_warnings, self.progress, shown=[])
        if self.kernel_check:
            for work in plan.works:
                for layer_kind in work.kernel_layers(plan.model):
                    self.kernel_check.prepare(layer_kind)
        if self.output.dry_run:
            return replace(report, free_bytes=output.free_bytes())

        from moeconv.conversion.execution.writer import CheckpointWriter  # it imports torch

        return CheckpointWriter(self, output, identity, budget).write(report)

    def _planned_report(self, identity: Identity) -> Report:
        report = replace(
            planned_report(self.plan, self.command, self.folder),
            dry_run=self.output.dry_run,
            device=self.resources.device_type,
            fingerprint=identity.fingerprint(self.plan.side_files),
        )
        if self.quantization is None:
            return report
        return replace(
            report,
            recipe=self.quantization.recipe.settings(),
            rounding=self.quantization.rounding,
            backend=self.quantization.quantizer.backend_name,
            sensitivity=self.quantization.sensitivity,
        )
