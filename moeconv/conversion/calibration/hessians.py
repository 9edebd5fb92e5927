"""The Hessians of an expert's inputs, made safe against how few tokens each expert sees.

docs/accuracy.md gives the measurements behind these constants.
"""

import math

import torch
from torch import Tensor

POOLED_TOKENS = 512  # the whole layer's statistics count as this many of an expert's own tokens
# Damping is high because each expert sees few tokens.
_GATE_AND_UP_DAMPING = 0.3  # of the mean of the diagonal
_DOWN_DAMPING = 0.6  # of the median of the diagonal
_DOWN_SHRINKAGE = 0.3  # of each channel's own entry
_MOST_TIMES_TYPICAL = 16  # the weight of any one token; attention sinks are thousands of times larger
_GRAM_BANDS = 4


def token_importance(residual: Tensor) -> Tensor:
    """Weigh each token, `[tokens, 1]`. Later norms divide a token's error by the size of its hidden state."""
    size = residual.norm(dim=1, keepdim=True)
    typical = size.median().clamp(min=1e-20)
    return typical / size.clamp(min=typical / 2)


def capped(token_weights: Tensor, inputs: Tensor) -> Tensor:
    """Return the tokens' weights `[tokens, 1]`, lowered where one token would outweigh all the others."""
    if not len(inputs):
        return token_weights
    sizes = inputs.norm(dim=1, keepdim=True) * token_weights
    return token_weights * (_MOST_TIMES_TYPICAL * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1)


def gram(inputs: Tensor) -> Tensor:
    """Return `inputs.T @ inputs`. It is symmetric, so only the bands on and above the diagonal are multiplied out."""
    width = inputs.shape[1]
    band = math.ceil(width / _GRAM_BANDS)
    result = inputs.new_zeros(width, width)
    for start in range(0, width, band):
        result[start : start + band, start:] = inputs[:, start : start + band].T @ inputs[:, start:]
    return result.triu() + result.triu(1).T


def blend(own: Tensor, token_count: int, pooled: Tensor) -> Tensor:
    """Mix an expert's own Hessian with the layer's. The fewer tokens the expert saw, the more the layer's counts."""
    share = token_count / (token_count + POOLED_TOKENS)
    return share * _normalized(own) + (1 - share) * _normalized(pooled)


def damp_gate_and_up(hessian: Tensor) -> Tensor:
    """Damp a Hessian that `blend` returned."""
    return hessian + _GATE_AND_UP_DAMPING * torch.eye(len(hessian), device=hessian.device)


def down_ridge(hessian: Tensor) -> Tensor:
    """Return what to add to the diagonal. A few of down's channels can be huge, so the median sets the scale."""
    energy = hessian.diagonal()
    return _DOWN_SHRINKAGE * energy + _DOWN_DAMPING * energy.median() + 1e-6 * energy.mean() + 1e-20


def _normalized(hessian: Tensor) -> Tensor:
    return hessian / hessian.diagonal().mean().clamp(min=1e-30)
