"""A kernel's layout as data, and the sizes to which it pads."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from moeconv.kernels.steps import INTERLEAVE, ROW_STEPS, Step


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    padded_hidden: int
    padded_intermediate: int
    output_rows: int  # of FC2


@dataclass(frozen=True)
class Layout:
    """Pad each half, put them together as FC1, then take the steps. FC2 is down."""

    first: Literal["up", "gate"] = "up"
    weights: tuple[Step, ...] = ()
    scales: tuple[Step, ...] = ()
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    ungated_multiple: int | None = None  # of the intermediate size, where it differs
    output_multiple: int | None = None  # of FC2's rows, where they are not the padded hidden size
    bias_dtype: torch.dtype = torch.bfloat16

    def sizes(self, hidden: int, intermediate: int, gated: bool) -> Sizes:
        multiple = self.intermediate_multiple if gated else self.ungated_multiple or self.intermediate_multiple
        padded_hidden = _round_up(hidden, self.hidden_multiple)
        output_rows = _round_up(hidden, self.output_multiple or self.hidden_multiple)
        return Sizes(hidden, intermediate, padded_hidden, _round_up(intermediate, multiple), output_rows)

    def steps(self, part: str, two_halves: bool) -> list[Step]:
        """`part` is weight, scale or bias. A bias follows its weight's row."""
        steps = {"weight": self.weights, "scale": self.scales}.get(part)
        steps = tuple(step for step in self.weights if step in ROW_STEPS) if steps is None else steps
        return [step for step in steps if two_halves or step is not INTERLEAVE]

    def describe(self, gated: bool = True) -> dict[str, Any]:
        steps = {part: [step.name for step in self.steps(part, gated)] for part in ("weight", "scale", "bias")}
        return {"first_half": self.first if gated else None, **steps}


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
