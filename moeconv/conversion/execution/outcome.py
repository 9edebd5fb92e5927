"""What one step measured, and a layer's report from those of its steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moeconv.conversion.planning.work import ExpertsWork, LinearsWork
from moeconv.models.input_bounds import estimated_scale
from moeconv.numerics.deviation import Deviation
from moeconv.numerics.tensor import Matrices
from moeconv.report import LayerReport

ESTIMATED, MEASURED, INHERITED = "estimated", "measured", "from the source"


@dataclass(frozen=True)
class Outcome:
    """Plain values, since the journal stores it."""

    errors: dict[str, list[list[float]]] = field(
        default_factory=dict
    )  # by projection: each matrix's squared error and source
    kernel: str | None = None
    kernel_error: float | None = None
    input_amax: list[float] | None = None  # of FC1's input and of down's
    input_origin: str | None = None

    @classmethod
    def restored(cls, result: Any) -> "Outcome | None":
        return None if result is None else cls(**result)


def errors_of(
    deviations: Mapping[str, Deviation], sources: Mapping[str, Matrices], results: Mapping[str, Matrices]
) -> dict[str, list[list[float]]]:
    errors = {}
    for name, each in deviations.items():
        # Codes that were kept have no error, whatever a fused multiply-add makes of their scales.
        kept = getattr(sources[name], "codes", None) is getattr(results[name], "codes", False)
        pairs = zip((each.squared_error * (not kept)).tolist(), each.squared_source.tolist(), strict=True)
        errors[name] = [list(pair) for pair in pairs]
    return errors


def layer_report(work: ExpertsWork | LinearsWork, outcomes: list[Outcome]) -> LayerReport:
    if isinstance(work, ExpertsWork):
        module, source, fmt = work.source.spec.module, work.source.format, work.target.format
    else:
        module, source, fmt = work.sources[0].module, work.sources[0].format, work.targets[0].format
    errors = {name: [pair for each in outcomes for pair in each.errors[name]] for name in outcomes[0].errors}
    by_matrix = [[_relative([pair]) for pair in pairs] for pairs in errors.values()]
    lossless = not any(map(any, by_matrix))

    scales: list[float | None] = [None, None]
    origin = outcomes[0].input_origin
    if fmt and (amaxes := [each.input_amax for each in outcomes if each.input_amax]):
        peaks = map(max, zip(*amaxes, strict=True))
        scales = [
            peak / fmt.coding.largest if origin == INHERITED and peak > 0 else estimated_scale(peak, fmt)
            for peak in peaks
        ]
    return LayerReport(
        module,
        fmt.name if fmt else "bf16",
        fidelity="exact" if lossless else "rounded twice" if source else "rounded once",
        errors={name.removesuffix(".weight").rpartition(".")[2]: _relative(pairs) for name, pairs in errors.items()},
        expert_errors=[round(max(each), 6) for each in zip(*by_matrix, strict=True)],
        kernel_error=max((each.kernel_error for each in outcomes if each.kernel_error is not None), default=None),
        input_scale=scales[0],
        down_input_scale=scales[1],
        input_scale_origin=origin,
    )


def _relative(pairs: list[list[float]]) -> float:
    error, source = map(math.fsum, zip(*pairs, strict=True))
    return math.sqrt(error / source) if source else 0.0
