"""How far decoded matrices lie from their source."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.numerics.formats import Coding

_DEFAULT_RUN_LENGTH = 32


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


@dataclass(frozen=True)
class Deviation:
    """Each field is float64 `[E]` on the CPU, with one figure for each matrix."""

    squared_error: Tensor
    squared_source: Tensor
    excess: Tensor  # the most by which any run's squared error exceeds the format's bound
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
