"""How far decoded matrices lie from their source."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.elements import Integer
from moeconv.numerics.formats import Coding

_DEFAULT_RUN_LENGTH = 32
# A BF16 scale may lie 2^-8 below amax / 7.5, which leaves the largest weight 5.5% more than half a step from its code.
SQUARED_STEP_SLACK = 1.06**2


def run_length(coding: Coding) -> int:
    """Return how many neighbouring weights of a row are judged together.

    Errors are bounded run by run, so that one bad block among millions shows. A run is a block where that is a
    stretch of one row.
    """
    if not coding.block:
        return _DEFAULT_RUN_LENGTH
    height, width = coding.block
    if height == 1 and width > 0:
        return width
    return _DEFAULT_RUN_LENGTH


def in_runs(values: Tensor, length: int) -> Tensor:
    """Return `[..., columns]` as `[..., runs, length]`, with zeros filling the last run."""
    missing = -values.shape[-1] % length
    if missing:
        values = pad(values, (0, missing))
    return values.unflatten(-1, (-1, length))


def half_step_share(coding: Coding) -> float | None:
    """Return half a step of absmax rounding as a share of a block's largest magnitude, or None if steps are uneven."""
    if not isinstance(coding.element, Integer):
        return None
    return 0.5 / coding.element.largest


def step_allowance(source: Tensor, coding: Coding) -> Tensor | None:
    """Return the most squared error that rounding to integers gives each run of `[..., rows, columns]`.

    A weight moves by at most half a step, and no further than to zero. A search only lowers a block's sum. The step
    comes from the source and not from the stored scale, so a scale that is too large does not excuse itself.
    Returns None for a coding that is not of integers.
    """
    share = half_step_share(coding)
    if share is None:
        return None
    length = run_length(coding)
    squares = in_runs(source.square(), length)
    height, width = coding.block_of(*source.shape[-2:])
    squared_peaks = squares.amax(-1, keepdim=True)
    if width > length:
        squared_peaks = squared_peaks.amax(-2, keepdim=True)
    if height > 1:
        squared_peaks = squared_peaks.amax(-3, keepdim=True)
    return squares.clamp_(max=squared_peaks * share**2).sum(-1) * SQUARED_STEP_SLACK


@dataclass(frozen=True)
class Deviation:
    """Each field is float64 `[E]` on the CPU, with one figure for each matrix."""

    squared_error: Tensor
    squared_source: Tensor
    excess: Tensor  # the most by which any run's squared error exceeds the format's bound, or its `step_allowance`
    amax: Tensor  # the source's largest magnitude

    @classmethod
    def of_parts(cls, parts: Tensor) -> Deviation:
        """Gather `[E, parts, 4]`, which holds the four figures, in the fields' order, for each part of each matrix."""
        sums = parts[..., :2].sum(1, dtype=torch.float64)
        maxima = parts[..., 2:].amax(1)
        squared_error, squared_source, excess, amax = torch.cat([sums, maxima], 1).cpu().unbind(1)
        return cls(squared_error, squared_source, excess, amax)

    @property
    def relative_error(self) -> Tensor:
        """The relative L2 error, which is 0 for an all-zero matrix that stayed so."""
        return torch.where(self.squared_error == 0, 0.0, self.squared_error / self.squared_source).sqrt()
