"""Builds a job's report: from the plan before the work, and from the measurements after it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from moeconv.conversion.planning.plan import Plan
from moeconv.engines.registry import serve_commands
from moeconv.models.model import Model
from moeconv.progress import Progress
from moeconv.report import Change, Check, LayerReport, Report, Source
from moeconv.storage.output import REPORT
from moeconv.verification.checks.kernel_check import KernelCheck
from moeconv.version import versions


def planned_report(plan: Plan, command: str, output: Path) -> Report:
    """Return the part of the report that the plan alone decides."""
    shards = [shard.name for shard in plan.shards.shards]
    return Report(
        command=command,
        source=_describe_source(plan.model),
        output=str(output),
        output_bytes=plan.shards.nbytes,
        format=plan.format,
        dialect=plan.dialect,
        changes=_total_changes(plan),
        versions=versions(),
        kv_cache=plan.kv_cache,
        kv_cache_scales=plan.kv_cache_scales,
        warnings=plan.warnings,
        serve=serve_commands(plan.serve_flags, str(output)),
        files=sorted({*shards, *plan.side_files, *plan.configs, plan.model.checkpoint.layout.index, REPORT}),
    )


def with_measurements(report: Report, layers: list[LayerReport], kernel_check: KernelCheck | None) -> Report:
    origins = dict.fromkeys(layer.input_scale_origin for layer in layers if layer.input_scale_origin)
    checks = [_weight_check(layers), *_kernel_checks(kernel_check)]
    return replace(report, layers=layers, checks=checks, input_scales=" and ".join(origins) or None)


def announce_warnings(report: Report, more: list[str], progress: Progress, shown: list[str]) -> Report:
    """Add `more` to the report's warnings, and show the user all of them that are not in `shown`."""
    warnings = list(dict.fromkeys([*report.warnings, *more]))
    for warning in warnings:
        if warning not in shown:
            progress.notice(warning)
    return replace(report, warnings=warnings)


def _describe_source(model: Model) -> Source:
    files = model.checkpoint.files
    return Source(
        model=files.label,
        revision=files.revision,
        family=model.family.name,
        formats=model.formats,
        dialect=model.quantization.dialect.name if model.quantization else None,
        bytes=model.checkpoint.nbytes,
        routing_bias_dtype=next((tensor.dtype for tensor in model.routing_biases), None),
    )


def _weight_check(layers: list[LayerReport]) -> Check:
    matrices = sum(len(layer.errors) * len(layer.expert_errors) for layer in layers)
    if not matrices:
        return Check("weights", ran=False, detail="this command rounds no weight to a new format")
    detail = f"all {matrices:,} quantized matrices decode to their source, within their rounding's bound"
    return Check("weights", ran=True, detail=detail)


def _kernel_checks(kernel_check: KernelCheck | None) -> list[Check]:
    outcomes = kernel_check.outcomes() if kernel_check else []
    if not outcomes:
        return [Check("kernel", ran=False, detail="this job has nothing for one to check")]
    return [Check("kernel", ran, detail) for ran, detail in outcomes]


def _total_changes(plan: Plan) -> list[Change]:
    """Add up the works' changes by kind of weights and format, with the largest total first."""
    alike: dict[tuple[str, str], list[Change]] = defaultdict(list)
    for work in plan.works:
        change = work.change()
        if change:
            alike[change.weights, change.format].append(change)
    totals = [
        replace(
            changes[0],
            matrices=sum(change.matrices for change in changes),
            bytes_before=sum(change.bytes_before for change in changes),
            bytes_after=sum(change.bytes_after for change in changes),
        )
        for changes in alike.values()
    ]
    return sorted(totals, key=lambda change: -change.bytes_before)
