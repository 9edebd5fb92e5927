"""What one work item measured, and the report of a layer that is put together from those measurements."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconv.report import LayerReport

if TYPE_CHECKING:
    from moeconv.numerics.formats import Format

# Where an input scale came from, in the report's words.
ESTIMATED = "estimated"
MEASURED = "measured"
INHERITED = "from the source"


class SquaredNorms(NamedTuple):
    """The sums of squares of one matrix's rounding error and of its source."""

    error: float
    source: float


@dataclass(frozen=True)
class Outcome:
    """What the checks measured for some linears, or for one group of experts."""

    errors: dict[str, list[SquaredNorms]] = field(default_factory=dict)  # by projection, one for each matrix
    kernel: str | None = None  # the id of the kernel that checked the experts
    kernel_error: float | None = None
    input_amax: list[float] | None = None  # of gate's and up's input, and of down's
    input_origin: str | None = None

    def to_journal(self) -> dict[str, Any]:
        """Return the form that journals store. Its keys must stay, whatever the fields are called."""
        return {
            "errors": self.errors,
            "kernel": self.kernel,
            "kernel_error": self.kernel_error,
            "input_amax": self.input_amax,
            "input_origin": self.input_origin,
        }

    @classmethod
    def from_journal(cls, stored: dict[str, Any]) -> Outcome:
        return cls(
            errors={name: [SquaredNorms(*pair) for pair in pairs] for name, pairs in stored["errors"].items()},
            kernel=stored["kernel"],
            kernel_error=stored["kernel_error"],
            input_amax=stored["input_amax"],
            input_origin=stored["input_origin"],
        )


class GroupOutcome(NamedTuple):
    """An outcome, with the number of experts that it covers. That number is zero for linears."""

    expert_count: int
    outcome: Outcome


def layer_report(
    module: str, source_format: Format | None, target_format: Format | None, outcomes: list[Outcome]
) -> LayerReport:
    """Merge the outcomes of a module's work items, which must be in the order of its experts."""
    norms_by_projection = {
        name: [norms for outcome in outcomes for norms in outcome.errors[name]] for name in outcomes[0].errors
    }
    matrix_errors = [[_relative_error([norms]) for norms in stack] for stack in norms_by_projection.values()]
    if not any(error for stack in matrix_errors for error in stack):
        fidelity = "exact"
    elif source_format:
        fidelity = "rounded twice"
    else:
        fidelity = "rounded once"

    kernel_errors = [outcome.kernel_error for outcome in outcomes if outcome.kernel_error is not None]
    input_scale, down_input_scale = _input_scales(target_format, outcomes) or (None, None)
    return LayerReport(
        module=module,
        format=target_format.name if target_format else "bf16",
        fidelity=fidelity,
        errors={_projection_name(name): _relative_error(stack) for name, stack in norms_by_projection.items()},
        expert_errors=[round(max(errors), 6) for errors in zip(*matrix_errors, strict=True)],
        kernel_error=max(kernel_errors, default=None),
        input_scale=input_scale,
        down_input_scale=down_input_scale,
        input_scale_origin=outcomes[0].input_origin,
    )


def _input_scales(fmt: Format | None, outcomes: list[Outcome]) -> list[float]:
    """Return the scale of gate's and up's input and that of down's, or nothing if the layer stores none."""
    from moeconv.models.input_bounds import estimated_scale  # it imports torch, which planning must not

    group_maxima = [outcome.input_amax for outcome in outcomes if outcome.input_amax]
    if fmt is None:
        return []
    scales = []
    for maxima in zip(*group_maxima, strict=True):
        amax = max(maxima)
        if outcomes[0].input_origin == INHERITED and amax > 0:
            scales.append(amax / fmt.coding.largest)
        else:
            scales.append(estimated_scale(amax, fmt))
    return scales


def _projection_name(name: str) -> str:
    """A linear goes by its weight's full name, and is reported by its module's last part, such as `q_proj`."""
    return name.removesuffix(".weight").rpartition(".")[2]


def _relative_error(stack: list[SquaredNorms]) -> float:
    error = math.fsum(norms.error for norms in stack)
    source = math.fsum(norms.source for norms in stack)
    return math.sqrt(error / source) if source else 0.0
