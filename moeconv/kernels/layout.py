"""A kernel's layout as data, and the sizes to which it pads."""

from dataclasses import dataclass
from typing import Any, Literal

from moeconv.kernels.steps import INTERLEAVE, ROW_STEPS, Step

# A kernel multiplies twice: with FC1, which holds gate and up, and with FC2, which is down.
Matrix = Literal["fc1", "fc2"]
MATRICES: tuple[Matrix, Matrix] = ("fc1", "fc2")
# The parts of a matrix that a layout rearranges. The weight holds the codes, and the scale the block scales.
ArrangedPart = Literal["weight", "scale", "bias"]
ARRANGED_PARTS: tuple[ArrangedPart, ...] = ("weight", "scale", "bias")


@dataclass(frozen=True)
class Sizes:
    """A layer's widths before and after padding. Packed configs store these fields by name."""

    hidden: int
    intermediate: int
    padded_hidden: int
    padded_intermediate: int
    output_rows: int  # of FC2

    @property
    def is_padded(self) -> bool:
        return self.padded_hidden != self.hidden or self.padded_intermediate != self.intermediate


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a kernel wants its weights. Packing pads each projection, joins gate and up, and then applies the steps."""

    first: Literal["up", "gate"] = "up"  # the first half of FC1
    weights: tuple[Step, ...] = ()
    scales: tuple[Step, ...] = ()
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    ungated_multiple: int | None = None  # of the intermediate size when there is no gate, if it differs
    output_multiple: int | None = None  # of FC2's rows, if they are not the padded hidden size
    bias_dtype: Literal["BF16", "F32"] = "BF16"

    def sizes(self, hidden: int, intermediate: int, gated: bool) -> Sizes:
        intermediate_multiple = self.intermediate_multiple
        if not gated and self.ungated_multiple is not None:
            intermediate_multiple = self.ungated_multiple
        return Sizes(
            hidden=hidden,
            intermediate=intermediate,
            padded_hidden=_round_up(hidden, self.hidden_multiple),
            padded_intermediate=_round_up(intermediate, intermediate_multiple),
            output_rows=_round_up(hidden, self.output_multiple or self.hidden_multiple),
        )

    def steps(self, part: ArrangedPart, two_halves: bool) -> list[Step]:
        """Return the steps for one part of a matrix. Only a matrix with two halves is interleaved."""
        if part == "weight":
            steps = list(self.weights)
        elif part == "scale":
            steps = list(self.scales)
        else:  # a bias moves with its row of the weight
            steps = [step for step in self.weights if step in ROW_STEPS]
        if two_halves:
            return steps
        return [step for step in steps if step is not INTERLEAVE]

    def describe(self, gated: bool = True) -> dict[str, Any]:
        """Name FC1's first half and each part's steps, as packed configs and `kernels --json` give them."""
        description: dict[str, Any] = {"first_half": self.first if gated else None}
        for part in ARRANGED_PARTS:
            description[part] = [step.name for step in self.steps(part, two_halves=gated)]
        return description


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
