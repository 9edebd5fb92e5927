"""Holds a job's output to what `verify` demands, so that no command writes a faulty checkpoint unannounced."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from moeconv.conversion.execution.outcome import INHERITED, Outcome
from moeconv.conversion.planning.plan import Plan
from moeconv.engines.registry import ENGINE_NAMES
from moeconv.errors import Malformed
from moeconv.kernels.choice import KernelChoice
from moeconv.models.budget import Budget
from moeconv.models.model import Model, read_model
from moeconv.progress import Progress
from moeconv.report import Report, Support
from moeconv.storage.checkpoint import CONFIG, Checkpoint
from moeconv.storage.files import Files, ReplacedFiles
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Finding, Findings
from moeconv.verification.checkpoint.headers import check_headers
from moeconv.verification.checkpoint.siblings import check_input_scales, check_sizes, discount_outliers
from moeconv.verification.checkpoint.structure import check_structure
from moeconv.verification.checkpoint.sweep import Sweep
from moeconv.verification.checks.kernel_check import KernelCheck

# The serve command carries the flag that avoids the first, and the report records the source's dtype for the second.
_SETTLED = ("shared-expert-fusion", "routing-bias-narrowed")
# Copying one file mends these afterwards, so they do not stop a conversion that may take hours.
_SIDE_FILE_FAULTS = ("processor-missing", "file-damaged")
# Rare weights look like this with no mistake behind it, and a faithful conversion of them is allowed.
_IMPLAUSIBLE = "weights-implausible"


class Soundness:
    """Judges the output's headers before the work, and its values before it is published."""

    def __init__(self, plan: Plan, engine: str | None) -> None:
        self._plan, self._engine = plan, engine
        self._findings = Findings()
        self._judges: list[str] = []
        self._output: Model | None = None
        self.compatibility: list[Support] = []

    def check_plan(self, report: Report, with_table: bool) -> Report:
        """Raises `Malformed` for a fault that the headers show. `with_table` also fills `compatibility`."""
        plan, source = self._plan, self._plan.model
        if plan.dialect == "packed":  # no engine loads it, so only the model's own tensors count
            check_structure(source, self._findings)
            return self._judged(report)
        files = ReplacedFiles(source.checkpoint.files, plan.configs)
        files.sizes = {name: files.sizes[name] for name in (*plan.side_files, *plan.configs)}
        planned = Checkpoint(files, json.loads(plan.configs[CONFIG]), [], plan.shards.tensors)
        self._output = read_model(planned, source.family)
        self._judges, compatibility = check_headers(self._output, self._findings, self._engine)
        self._findings.discard("routing-bias-narrowed")
        if with_table and plan.serve_flags:
            self.compatibility = compatibility.table(self._findings)
        return self._judged(report)

    def check_every_value(self, report: Report, stage: Path, budget: Budget, progress: Progress) -> Report:
        """For codes and scales that were moved, and so passed no other check."""
        no_kernel = KernelCheck("weights", CPU, KernelChoice(), Progress())
        Sweep(self._staged(stage), self._findings, CPU, no_kernel, budget).run(progress)
        return self._judged(report, tolerated=_SIDE_FILE_FAULTS)

    def check_measurements(self, report: Report, stage: Path, outcomes: dict[str, list[Outcome]]) -> Report:
        """For weights that passed the weights check, which measured their sizes. `outcomes` is by module."""
        if self._output is None:
            return report
        staged, sizes = self._staged(stage), {}
        for layer in staged.layers:
            for mlp in layer.mlps:
                groups = [outcome for outcome in outcomes.get(mlp.module, ()) if outcome.errors]
                if not groups:
                    continue
                by_projection = {}
                for projection in mlp.projections:
                    energies = [energy for group in groups for _, energy in group.errors[projection]]
                    mean_squares = torch.tensor(energies, dtype=torch.float64) / (mlp.hidden * mlp.intermediate)
                    by_projection[projection] = mean_squares.sqrt()
                sizes[mlp.module] = mlp, by_projection
                if groups[0].input_origin == INHERITED:
                    check_input_scales(staged, layer, mlp, self._findings)
        discount_outliers(sizes, staged)
        check_sizes(sizes, self._findings)
        return self._judged(report)

    def _staged(self, stage: Path) -> Model:
        assert self._output is not None
        return replace(self._output, checkpoint=replace(self._output.checkpoint, files=Files(stage, str(stage))))

    def _judged(self, report: Report, tolerated: tuple[str, ...] = (*_SIDE_FILE_FAULTS, _IMPLAUSIBLE)) -> Report:
        """The report with the faults that are tolerated, and without the engines that a fault would stop."""
        serve, warnings, faults = dict(report.serve), list(report.warnings), []
        for finding in self._findings.judged_by(self._judges):
            if finding.code in _SETTLED:
                continue
            if finding.severity == "fault" and finding.code not in tolerated:
                raise self._refusal(finding)
            if finding.severity == "fault":
                faults.append(f"{_describe(finding)} {finding.remedy}")
                if finding.code == _IMPLAUSIBLE:
                    serve = {}
            elif finding.code == "expert-zero":
                warnings.append(f"The source has dead experts, or holes from a download. {_describe(finding)}")
            else:
                for engine in [name for name in serve if finding.code in self._findings.stopping(name)]:
                    if engine in finding.engines:
                        del serve[engine]
                        warnings.append(f"{ENGINE_NAMES[engine]} cannot serve this output. {_describe(finding)}")
        return replace(report, serve=serve, warnings=warnings, faults=faults)

    def _refusal(self, finding: Finding) -> Malformed:
        source = self._plan.model.checkpoint.files.label
        return Malformed(
            finding.code,
            finding.tensors,
            f"Converting {source} would give a faulty checkpoint, so nothing was written. "
            f"{_describe(finding)} {finding.effect} {finding.remedy}",
        )


def _describe(finding: Finding) -> str:
    more = f" and {finding.count - 1:,} more" if finding.count > 1 else ""
    return f"{finding.code}: {finding.tensor}{more}. {finding.detail}"
