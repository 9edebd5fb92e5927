"""Prepares the inputs and outputs of compiled kernels, for the CPU and the Triton back ends."""

import torch
from torch import Tensor

from moeconv.numerics.formats import Coding


def contiguous_matrices(weights: Tensor) -> Tensor:
    """Return the stack with each matrix contiguous. The halves of a stacked gate and up are not copied."""
    return weights if weights[0].is_contiguous() else weights.contiguous()


def has_partial_runs(weights: Tensor, coding: Coding) -> bool:
    """Return whether blocks are stretches of a row, and the last one is cut short. No kernel takes those."""
    height, width = coding.block_of(*weights.shape[1:])
    return height == 1 and weights.shape[2] % width != 0


def empty_outputs(weights: Tensor, coding: Coding) -> tuple[Tensor, Tensor | None]:
    """Return room for the packed codes, and for the block scales if the coding has them."""
    codes = weights.new_empty(coding.codes_shape(weights.shape), dtype=coding.element.torch_dtype)
    if coding.scale is None:
        return codes, None
    return codes, weights.new_empty(coding.scales_shape(weights.shape), dtype=coding.scale.torch_dtype)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
