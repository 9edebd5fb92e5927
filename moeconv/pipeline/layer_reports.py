"""Puts the outcomes of a layer's groups together."""

import math

from moeconv.pipeline.input_scales import estimated_scale
from moeconv.pipeline.tasks import Outcome
from moeconv.plan.work import Experts, Linears
from moeconv.report import LayerReport


def layer_report(work: Experts | Linears, outcomes: list[Outcome]) -> LayerReport:
    if isinstance(work, Experts):
        module, source, fmt = work.source.mlps.module, work.source.format, work.target.format
    else:
        module, source, fmt = work.sources[0].module, work.sources[0].format, work.targets[0].format
    errors = {name: [pair for each in outcomes for pair in each.errors[name]] for name in outcomes[0].errors}
    by_matrix = [[_relative([pair]) for pair in pairs] for pairs in errors.values()]
    lossless = not any(map(any, by_matrix))

    scales: list[float | None] = [None, None]
    if isinstance(work, Experts) and fmt and (amaxes := [each.input_amax for each in outcomes if each.input_amax]):
        peaks = map(max, zip(*amaxes, strict=True))
        measured = work.source.has_input_scales
        scales = [peak / fmt.coding.largest if measured and peak > 0 else estimated_scale(peak, fmt) for peak in peaks]
    return LayerReport(
        module,
        fmt.name if fmt else "bf16",
        fidelity="exact" if lossless else "rounded twice" if source else "rounded once",
        errors={name.removesuffix(".weight").rpartition(".")[2]: _relative(pairs) for name, pairs in errors.items()},
        expert_errors=[round(max(each), 6) for each in zip(*by_matrix, strict=True)],
        kernel_error=max((each.kernel_error for each in outcomes if each.kernel_error is not None), default=None),
        input_scale=scales[0],
        down_input_scale=scales[1],
    )


def _relative(pairs: list[tuple[float, float]]) -> float:
    error, source = map(math.fsum, zip(*pairs, strict=True))
    return math.sqrt(error / source) if source else 0.0
