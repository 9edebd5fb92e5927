"""Builds a job's report: from the plan before the work, and from the measurements after it."""

import platform
import shlex
from collections import defaultdict
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from moeconv.gate.kernel_gate import KernelGate
from moeconv.plan.plan import Plan
from moeconv.plan.work import Experts, Linears, writes
from moeconv.report import Change, Check, LayerReport, Report, Source
from moeconv.storage.checkpoint import INDEX
from moeconv.storage.output import REPORT
from moeconv.version import __version__
from moeconv.weights.model import Model

_PACKAGES = ("torch", "numba", "triton", "flashinfer-python", "nvidia-modelopt")
_SERVE = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server --model-path", "trtllm": "trtllm-serve"}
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
    files, dialect = model.checkpoint.files, model.declaration.dialect.name if model.declaration else None
    bias_dtype = next((tensor.dtype for tensor in model.routing_biases), None)
    return Source(
        files.label, files.revision, model.family.name, model.formats, dialect, model.checkpoint.nbytes, bias_dtype
    )


def serve_commands(flags: dict[str, list[str]], model: str) -> dict[str, str]:
    return {engine: f"{_SERVE[engine]} {shlex.join([model, *extra])}" for engine, extra in flags.items()}


def versions() -> dict[str, str]:
    found = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"moeconv": __version__, "python": platform.python_version(), **found}


def finished_report(report: Report, layers: list[LayerReport], gate: KernelGate | None) -> Report:
    origins = dict.fromkeys(layer.input_scale_origin for layer in layers if layer.input_scale_origin)
    return replace(report, layers=layers, checks=_checks(layers, gate), input_scales=" and ".join(origins) or None)


def _checks(layers: list[LayerReport], gate: KernelGate | None) -> list[Check]:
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
        if isinstance(work, Experts):
            mlps = work.source.mlps
            kind, fmt, matrices = _KINDS[mlps.role], work.target.format, mlps.count * len(mlps.projections)
        elif isinstance(work, Linears):
            routed = ".experts." in work.sources[0].name
            kind, fmt, matrices = _KINDS["routed"] if routed else "linears", work.targets[0].format, len(work.targets)
        else:
            continue
        sizes = (sum(tensor.nbytes for tensor in tensors) for tensors in (work.reads(), writes(work)))
        key = kind, fmt.name if fmt else "bf16"
        totals[key] = [total + more for total, more in zip(totals[key], (matrices, *sizes), strict=True)]
    return sorted((Change(*key, *figures) for key, figures in totals.items()), key=lambda each: -each.bytes_before)
