"""Gives quantized matrices the names, shapes and dtypes that a checkpoint stores them under."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from moeconv.models.dialects.scheme import ORIGINAL_SHAPE
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.matrices import original_shapes, stored_part
from moeconv.numerics.tensor import Matrices, dequantize

NamedTensor = tuple[str, Tensor]


class CanonicalOutput:
    """Serves weights of one kind: a projection of every expert, one stacked tensor, or one linear."""

    def __init__(self, weights: list[StoredWeight]) -> None:
        self._weights = weights
        # An update has tens of thousands of tensors, and finding their names again would take longer than the GPU.
        self._names_by_part = {
            part: [weight.parts[part].name for weight in weights] for part in weights[0].parts if part != "input_scale"
        }

    def tensors(self, matrices: Matrices, first: int = 0, count: int = 1) -> Iterator[NamedTensor]:
        """Yield all parts but the input scales of `count` weights, from index `first` on. They are views."""
        for part, names in self._names_by_part.items():
            if part == ORIGINAL_SHAPE:
                tensors = original_shapes(self._weights[first], count, matrices.device).unbind()
            else:
                values = dequantize(matrices) if part == "values" else getattr(matrices, part)
                tensors = _split(self._weights[first], part, values, count)
            yield from zip(names[first : first + count], tensors, strict=True)

    def input_scales(self, scale: float, device: torch.device) -> Iterator[NamedTensor]:
        """Yield every weight's input scale, all with this value."""
        weights = self._weights
        # A stacked weight may have one for each expert, or one for all.
        scales_per_weight = math.prod(weights[0].parts["input_scale"].shape)
        values = torch.full((len(weights) * scales_per_weight,), scale, dtype=torch.float32, device=device)
        names = [weight.parts["input_scale"].name for weight in weights]
        return zip(names, _split(weights[0], "input_scale", values, len(weights)), strict=True)


def _split(weight: StoredWeight, part: str, values: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return `count` tensors, each stored as this part of `weight` is."""
    return stored_part(weight, part, values).reshape(count, *weight.parts[part].shape).unbind()
