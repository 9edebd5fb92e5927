"""Finds the factors by channel that set a matrix apart from its source. All stacks are `[matrices, out, in]`."""

import torch
from torch import Tensor

# A share of 1 means that the factors are all there, and one of 0 that they are absent.
_SHARE_WITHIN = 0.3
_MOST_STANDARD_ERROR = 0.075


def row_factors(values: Tensor, source: Tensor) -> Tensor:
    """The positive multiple of each of the source's rows that is nearest, as `[matrices, out]`. It is 1 if none is."""
    factors = (values * source).sum(2) / source.square().sum(2)
    return torch.where(factors.isfinite() & (factors > 0), factors, 1.0)


def carries(values: Tensor, source: Tensor, factors: Tensor) -> Tensor:
    """For each matrix, whether it is the source times these factors, and too clearly so for rounding to explain it."""
    change = (source * (factors - 1)).flatten(1)
    difference = (values - source).flatten(1)
    size = change.square().sum(1)
    share = (difference * change).sum(1) / size
    # Rounding errors grow with the weights, so each counts with the change that lies beside it.
    standard_error = ((difference - change) * change).norm(dim=1) / size
    return ((share - 1).abs() < _SHARE_WITHIN) & (standard_error < _MOST_STANDARD_ERROR)
