"""Holds a job's output to what `verify` demands, so that no command writes a faulty checkpoint unannounced.

The checks of headers run in a dry run too, so whatever needs torch is imported by the methods that read values.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from moeconv.conversion.execution.zeros import ZeroCheck
from moeconv.conversion.outcome import INHERITED, Outcome
from moeconv.conversion.planning.plan import Plan
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.errors import Malformed
from moeconv.kernels.choice import KernelChoice
from moeconv.models.budget import Budget
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model, read_model
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checkpoint import Checkpoint
from moeconv.storage.files import Files, ReplacedFiles
from moeconv.verification.checkpoint.findings import Finding, Findings
from moeconv.verification.checkpoint.headers import check_headers
from moeconv.verification.checkpoint.side_files import check_side_files
from moeconv.verification.checkpoint.structure import check_structure
from moeconv.verification.checks.kernel_check import KernelCheck

if TYPE_CHECKING:
    from torch import Tensor

    from moeconv.numerics.tensor import Matrices
    from moeconv.verification.checks.weights import Describe

# The serve command carries the flag that avoids the first, and the report records the source's dtype for the second.
_SETTLED = ("shared-expert-fusion", "wrong-without-flags", "routing-bias-narrowed")
# Copying one file mends these afterwards, so they do not stop a conversion that may take hours.
_SIDE_FILE_FAULTS = ("processor-missing", "file-damaged", "tokenizer-truncates", "tokens-beyond-embeddings")
# Rare weights look like this with no mistake behind it, and a faithful conversion of them is allowed.
_IMPLAUSIBLE = "weights-implausible"


@dataclass(frozen=True)
class StagedOutput:
    """An output whose weights are all written, and that has not been published."""

    folder: Path
    outcomes: dict[str, list[Outcome]]  # by module
    budget: Budget
    progress: Progress


class OutputChecks:
    """The points at which a job checks its source and its output.

    This class checks nothing, which suits `unpack`: that gives back whatever was packed, and does not judge it.
    """

    @property
    def source_warnings(self) -> list[str]:
        return []

    def check_plan(self, plan: Plan, report: Report) -> Report:
        """Check the output's headers before any work, and return the report with what that found."""
        return report

    def check_source_shards(self, shards: Iterable[str]) -> None:
        """Check those of the source's shards that are on the disk and have not been checked yet."""

    def require_decodable(self, stacks: Mapping[str, Matrices], describe: Describe) -> None:
        """Check a quantized source's codes and scales. Decoding would hide their faults from every later check."""

    def check_values(self, report: Report, staged: StagedOutput) -> Report:
        """Check the output's values before it is published, and return the report with what that found."""
        return report


class StandardChecks(OutputChecks):
    """For jobs that quantize, decode or pack. It reads few values, and uses what the weight check has measured.

    `engine` is the one that must serve the output, if the user named one.
    """

    def __init__(self, source: Model, engine: str | None = None) -> None:
        self._source = source
        self._engine = engine
        self._zeros = ZeroCheck(source)
        self._findings = Findings()
        self._target_engines: list[str] = []
        self._planned_model: Model | None = None  # a packed output is no model

    @property
    def source_warnings(self) -> list[str]:
        return self._zeros.warnings

    def check_plan(self, plan: Plan, report: Report) -> Report:
        if plan.dialect == "packed":  # no engine loads it, so only the model's own tensors count
            check_structure(self._source, self._findings)
            check_side_files(self._source, self._findings)
            return self._apply_findings(report)
        self._planned_model = _planned_model(plan)
        engine = self._engine
        if engine is None and plan.serve_flags and plan.serve_flags.keys().isdisjoint(DEFAULT_TARGETS):
            engine = next(iter(plan.serve_flags))  # The plan's warnings say that the usual engines do not load it.
        self._target_engines, compatibility = check_headers(self._planned_model, self._findings, engine)
        self._findings.discard("routing-bias-narrowed")
        if report.dry_run and plan.serve_flags:
            report = replace(report, compatibility=compatibility.table(self._findings))
        return self._apply_findings(report)

    def check_source_shards(self, shards: Iterable[str]) -> None:
        self._zeros.check(shards)

    def require_decodable(self, stacks: Mapping[str, Matrices], describe: Describe) -> None:
        from moeconv.numerics.tensor import QuantizedTensor
        from moeconv.verification.checkpoint.values import NamedMatrices, check_values

        findings = Findings()
        for key, stack in stacks.items():
            if isinstance(stack, QuantizedTensor):
                names = [describe(key, index) for index in range(stack.shape[0])]
                check_values(NamedMatrices(stack, names), False, findings)
        for finding in findings.judged_by([]):
            if finding.severity == "fault":
                raise Malformed(
                    finding.code,
                    finding.tensors,
                    f"{finding.tensor} would decode to wrong values ({finding.code}). "
                    f"{finding.detail} {finding.remedy}",
                )

    def check_values(self, report: Report, staged: StagedOutput) -> Report:
        from moeconv.verification.checkpoint.input_scales import (
            check_down_input_scales,
            check_input_scales,
            check_linear_input_scales,
        )
        from moeconv.verification.checkpoint.joined_scales import check_joined_scales
        from moeconv.verification.checkpoint.kv_scales import check_kv_scales
        from moeconv.verification.checkpoint.siblings import MlpSizes, check_expert_sizes

        model = self._model_in(staged.folder)
        if model is None:
            return report
        sizes = []
        for layer in model.layers:
            for mlp in layer.mlps:
                outcomes = [outcome for outcome in staged.outcomes.get(mlp.module, ()) if outcome.errors]
                if not outcomes:
                    continue
                sizes.append(MlpSizes(mlp, _root_mean_squares(mlp, outcomes)))
                if outcomes[0].input_origin == INHERITED:
                    check_input_scales(model, layer, mlp, self._findings)
                    check_down_input_scales(model, layer, sizes[-1], self._findings)
        check_expert_sizes(sizes, model, self._findings)
        # Linears may have kept the source's scales. These checks read only scalars.
        check_linear_input_scales(model, self._findings)
        check_joined_scales(model, self._findings)
        check_kv_scales(model, self._findings)
        return self._apply_findings(report)

    def _model_in(self, folder: Path) -> Model | None:
        model = self._planned_model
        if model is None:
            return None
        return replace(model, checkpoint=replace(model.checkpoint, files=Files(folder, str(folder))))

    def _apply_findings(
        self, report: Report, tolerated: tuple[str, ...] = (*_SIDE_FILE_FAULTS, _IMPLAUSIBLE)
    ) -> Report:
        """Raise `Malformed` for a fault that is not tolerated.

        Otherwise return the report with the tolerated faults, and without the engines that a finding would stop.
        """
        serve = dict(report.serve)
        warnings = list(report.warnings)
        faults = []
        for finding in self._findings.judged_by(self._target_engines):
            if finding.code in _SETTLED:
                continue
            if finding.severity == "fault":
                if finding.code not in tolerated and not _is_stray_for_some(finding):
                    raise self._refusal(finding)
                faults.append(f"{_describe(finding)} {finding.effect} {finding.remedy}")
                if finding.code == _IMPLAUSIBLE:
                    serve = {}
            elif finding.code == "expert-zero":
                warnings.append(f"The source has dead experts, or holes from a download. {_describe(finding)}")
            else:
                for engine in list(serve):
                    if engine in finding.engines and finding.code in self._findings.stopping(engine):
                        del serve[engine]
                        warnings.append(f"{ENGINES[engine].title} cannot serve this output. {_describe(finding)}")
        return replace(report, serve=serve, warnings=warnings, faults=faults)

    def _refusal(self, finding: Finding) -> Malformed:
        source = self._source.checkpoint.files.label
        return Malformed(
            finding.code,
            finding.tensors,
            f"Converting {source} would give a faulty checkpoint, so nothing was written. "
            f"{_describe(finding)} {finding.effect} {finding.remedy}",
        )


class EveryValueChecks(StandardChecks):
    """For `convert`. No weight check sees the codes and scales that it moves, so all of them are read back."""

    def check_values(self, report: Report, staged: StagedOutput) -> Report:
        from moeconv.storage.tensors import CPU
        from moeconv.verification.checkpoint.sweep import Sweep

        model = self._model_in(staged.folder)
        if model is None:
            return report
        no_kernel = KernelCheck("weights", CPU, KernelChoice(), Progress())
        Sweep(model, self._findings, CPU, no_kernel, staged.budget).run(staged.progress)
        # `ZeroCheck` has refused every dead tensor but an output projection that is switched off.
        return self._apply_findings(report, tolerated=(*_SIDE_FILE_FAULTS, "tensor-dead"))


def _is_stray_for_some(finding: Finding) -> bool:
    """Whether it is an extra tensor, such as a value head, that stops one usual engine and that another passes over."""
    return finding.code == "tensor-unexpected" and not set(DEFAULT_TARGETS) <= set(finding.engines)


def _planned_model(plan: Plan) -> Model:
    """Read the output as a model, from the configs and headers that the plan holds."""
    files = ReplacedFiles(plan.model.checkpoint.files, plan.configs)
    files.sizes = {name: files.sizes[name] for name in (*plan.side_files, *plan.configs)}
    layout = plan.model.checkpoint.layout
    checkpoint = Checkpoint(files, json.loads(plan.configs[layout.config]), [], plan.shards.tensors, layout=layout)
    return read_model(checkpoint, plan.model.family)


def _root_mean_squares(mlp: MlpSpec, outcomes: list[Outcome]) -> dict[str, Tensor]:
    """Return, by projection, the root mean square of each expert's source weights."""
    import torch

    by_projection = {}
    for projection in mlp.projections:
        sums = [norms.source for outcome in outcomes for norms in outcome.errors[projection]]
        by_projection[projection] = (torch.tensor(sums, dtype=torch.float64) / (mlp.hidden * mlp.intermediate)).sqrt()
    return by_projection


def _describe(finding: Finding) -> str:
    more = f" and {finding.count - 1:,} more" if finding.count > 1 else ""
    return f"{finding.code}: {finding.tensor}{more}. {finding.detail}"
