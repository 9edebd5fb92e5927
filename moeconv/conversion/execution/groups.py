"""The groups of experts that pass between the executor and calibration."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from moeconv.models.experts import ExpertWeights
from moeconv.models.rescaling import rescaled
from moeconv.numerics.tensor import Matrices, dequantize


@dataclass(frozen=True)
class SourceGroup:
    """Some of a layer's experts, as the source stores them."""

    expert_range: range
    weights: ExpertWeights[Matrices]
    rescaling_steps: Tensor | None = None  # [E, I]; see `moeconv.models.rescaling`

    def original(self) -> ExpertWeights[Tensor]:
        """Return the weights that the quantized ones stand for: in float32, and after the rescaling."""
        values = self.weights.map(lambda stack: dequantize(stack).float())
        if self.rescaling_steps is None:
            return values
        return rescaled(values, self.rescaling_steps)


@dataclass(frozen=True)
class FittedGroup:
    """Experts that calibration has quantized, and that have not been checked yet."""

    source: SourceGroup
    quantized: ExpertWeights[Matrices]

    def split(self, most_experts: int) -> Iterator["FittedGroup"]:
        """Yield views of this group that hold no more than so many experts."""
        for start in range(0, len(self.source.expert_range), most_experts):
            yield self._part(slice(start, start + most_experts))

    def _part(self, experts: slice) -> "FittedGroup":
        steps = self.source.rescaling_steps
        source = SourceGroup(
            expert_range=self.source.expert_range[experts],
            weights=self.source.weights.map_tensors(lambda tensor: tensor[experts]),
            rescaling_steps=None if steps is None else steps[experts],
        )
        return FittedGroup(source, self.quantized.map_tensors(lambda tensor: tensor[experts]))
