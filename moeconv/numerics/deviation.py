"""How far decoded matrices lie from their source."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.numerics.formats import Coding


def run_length(coding: Coding) -> int:
    """Errors are bounded run by run along a row, so that one bad block among millions shows."""
    height, width = coding.block or (0, 0)
    if height == 1 and width > 0:
        return width
    return 32


@dataclass(frozen=True)
class Deviation:
    """One figure per matrix."""

    squared_error: Tensor
    squared_source: Tensor
    excess: Tensor  # the most by which any run's squared error exceeds the format's bound
    amax: Tensor

    @classmethod
    def of_parts(cls, parts: Tensor) -> "Deviation":
        """From `[E, parts, 4]`, which holds the four figures for each part of each matrix."""
        sums, peaks = parts[..., :2].sum(1, dtype=torch.float64), parts[..., 2:].amax(1)
        return cls(*torch.cat([sums, peaks], 1).cpu().unbind(1))

    @property
    def relative_error(self) -> Tensor:
        return torch.where(self.squared_error == 0, 0.0, self.squared_error / self.squared_source).sqrt()
