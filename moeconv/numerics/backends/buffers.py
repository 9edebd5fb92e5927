"""What the compiled back ends share: their inputs' strides and their outputs' shapes."""

import torch
from torch import Tensor

from moeconv.numerics.formats import Coding
from moeconv.numerics.tensor import CODE_DTYPES, SCALE_DTYPES


def dense_matrices(weights: Tensor) -> Tensor:
    """The stack with each matrix contiguous. The halves of a fused tensor already are, and are not copied."""
    return weights if weights[0].is_contiguous() else weights.contiguous()


def empty_outputs(weights: Tensor, coding: Coding) -> tuple[Tensor, Tensor | None]:
    codes = weights.new_empty(coding.codes_shape(weights.shape), dtype=CODE_DTYPES[coding.element_type])
    if coding.scale_type is None:
        return codes, None
    return codes, weights.new_empty(coding.scales_shape(weights.shape), dtype=SCALE_DTYPES[coding.scale_type])


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
