"""Second moments of an expert's inputs, made safe against how few tokens each expert sees.

docs/accuracy.md gives the measurements behind these constants.
"""

import torch
from torch import Tensor

FIRST_DAMPING = 0.3  # of the mean diagonal
DOWN_DAMPING, DOWN_SHRINKAGE = 0.6, 0.3  # of the median diagonal; and of each channel's own entry
POOLED_TOKENS = 512  # the layer's statistics count as this many of an expert's own tokens
_MOST_TIMES_TYPICAL = 16  # the weight of any one token; attention sinks are thousands of times larger
_GRAM_BANDS = 4


def token_importance(residual: Tensor) -> Tensor:
    """A column. Later norms divide a token's error by the size of its stream."""
    size = residual.norm(dim=1, keepdim=True)
    typical = size.median().clamp(min=1e-20)
    return typical / size.clamp(min=typical / 2)


def capped(weights: Tensor, inputs: Tensor) -> Tensor:
    """The weights, lowered where one token would outweigh all the others."""
    if not len(inputs):
        return weights
    sizes = inputs.norm(dim=1, keepdim=True) * weights
    return weights * (_MOST_TIMES_TYPICAL * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1)


def gram(inputs: Tensor) -> Tensor:
    """Only the bands on and above the diagonal are multiplied out."""
    width = inputs.shape[1]
    result, band = inputs.new_zeros(width, width), -(-width // _GRAM_BANDS)
    for start in range(0, width, band):
        result[start : start + band, start:] = inputs[:, start : start + band].T @ inputs[:, start:]
    return result.triu() + result.triu(1).T


def blend(own: Tensor, tokens: int, pooled: Tensor) -> Tensor:
    """An expert with few tokens, or none, leans on the layer's."""
    share = tokens / (tokens + POOLED_TOKENS)
    return share * _unit(own) + (1 - share) * _unit(pooled)


def damp_first(hessians: Tensor) -> Tensor:
    return hessians + FIRST_DAMPING * torch.eye(len(hessians), device=hessians.device)


def down_ridge(hessians: Tensor) -> Tensor:
    """What to add to the diagonal. A few channels can be huge, so the mean is no yardstick here."""
    energy = hessians.diagonal()
    return DOWN_SHRINKAGE * energy + DOWN_DAMPING * energy.median() + 1e-6 * energy.mean() + 1e-20


def _unit(hessians: Tensor) -> Tensor:
    return hessians / hessians.diagonal().mean().clamp(min=1e-30)
