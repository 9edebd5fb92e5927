"""Builds a job's report: from the plan before the work, and from the measurements after it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, writes
from moeconv.engines.registry import serve_commands
from moeconv.models.model import Model
from moeconv.report import Change, Check, LayerReport, Report, Source
from moeconv.storage.checkpoint import INDEX
from moeconv.storage.output import REPORT
from moeconv.verification.checks.kernel_check import KernelCheck
from moeconv.version import versions

_KINDS = {"routed": "routed experts", "shared": "shared experts", "dense": "dense MLPs"}


def planned_report(plan: Plan, command: str, output: Path) -> Report:
    shards = [shard.name for shard in plan.shards.shards]
    return Report(
        command=command,
        source=source_of(plan.model),
        output=str(output),
        output_bytes=plan.shards.nbytes,
        format=plan.format,
        dialect=plan.dialect,
        changes=_changes(plan),
        versions=versions(),
        warnings=plan.warnings,
        serve=serve_commands(plan.serve_flags, str(output)),
        files=sorted({*shards, *plan.side_files, *plan.configs, INDEX, REPORT}),
    )


def source_of(model: Model) -> Source:
    files, dialect = model.checkpoint.files, model.quantization.dialect.name if model.quantization else None
    bias_dtype = next((tensor.dtype for tensor in model.routing_biases), None)
    return Source(
        files.label, files.revision, model.family.name, model.formats, dialect, model.checkpoint.nbytes, bias_dtype
    )


def finished_report(report: Report, layers: list[LayerReport], gate: KernelCheck | None) -> Report:
    origins = dict.fromkeys(layer.input_scale_origin for layer in layers if layer.input_scale_origin)
    return replace(report, layers=layers, checks=_checks(layers, gate), input_scales=" and ".join(origins) or None)


def _checks(layers: list[LayerReport], gate: KernelCheck | None) -> list[Check]:
    matrices = sum(len(layer.errors) * len(layer.expert_errors) for layer in layers)
    compared = f"all {matrices:,} quantized matrices decode to their source, within their rounding's bound"
    kernels = gate.outcomes() if gate else []
    return [
        Check("weights", bool(matrices), compared if matrices else "this command rounds no weight to a new format"),
        *(
            Check("kernel", ran, detail)
            for ran, detail in kernels or [(False, "this job has nothing for one to check")]
        ),
    ]


def _changes(plan: Plan) -> list[Change]:
    totals: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
    for work in plan.works:
        if isinstance(work, ExpertsWork):
            mlp = work.source.spec
            kind, fmt, matrices = _KINDS[mlp.role], work.target.format, mlp.count * len(mlp.projections)
        elif isinstance(work, LinearsWork):
            routed = ".experts." in work.sources[0].name
            kind, fmt, matrices = _KINDS["routed"] if routed else "linears", work.targets[0].format, len(work.targets)
        else:
            continue
        sizes = (sum(tensor.nbytes for tensor in tensors) for tensors in (work.reads(), writes(work)))
        key = kind, fmt.name if fmt else "bf16"
        totals[key] = [total + more for total, more in zip(totals[key], (matrices, *sizes), strict=True)]
    return sorted((Change(*key, *figures) for key, figures in totals.items()), key=lambda each: -each.bytes_before)
