"""The weights of a group of one layer's experts.

Gate and up are separate fields here. Only a family and a kernel's layout know in which order they are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

from torch import Tensor

from moeconv.models.activation import Activation
from moeconv.numerics.tensor import Matrices, QuantizedTensor

Projection = TypeVar("Projection", bound=Matrices, covariant=True)
NewProjection = TypeVar("NewProjection", bound=Matrices)


@dataclass(frozen=True)
class ExpertWeights(Generic[Projection]):
    """The plain or quantized weights of E experts, with a hidden size H and an intermediate size I."""

    gate: Projection | None  # [E, I, H], or None if the activation is not gated
    up: Projection  # [E, I, H]
    down: Projection  # [E, H, I]
    activation: Activation = field(default_factory=Activation)
    gate_bias: Tensor | None = None  # [E, I]
    up_bias: Tensor | None = None  # [E, I]
    down_bias: Tensor | None = None  # [E, H]
    input_scale: Tensor | None = None  # [E], for the input of gate and up
    down_input_scale: Tensor | None = None  # [E]

    @property
    def count(self) -> int:
        return self.up.shape[0]

    @property
    def intermediate(self) -> int:
        return self.up.shape[1]

    @property
    def hidden(self) -> int:
        return self.up.shape[2]

    @property
    def projections(self) -> dict[str, Projection]:
        """The projections that are present, by name, in the order gate, up, down."""
        if self.gate is None:
            return {"up": self.up, "down": self.down}
        return {"gate": self.gate, "up": self.up, "down": self.down}

    def with_projections(self, projections: dict[str, NewProjection]) -> ExpertWeights[NewProjection]:
        """Return a copy in which these projections are replaced. Biases and input scales stay."""
        changes: dict[str, Any] = dict(projections)
        return cast("ExpertWeights[NewProjection]", replace(self, **changes))

    def map(self, change: Callable[[Projection], NewProjection]) -> ExpertWeights[NewProjection]:
        """Apply the same change to each projection, such as dequantizing it."""
        return self.with_projections({name: change(stack) for name, stack in self.projections.items()})

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> ExpertWeights[Projection]:
        """Apply the same change to every tensor, such as a move to a device or a choice of experts."""
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, QuantizedTensor):
                changes[name] = value.map(change)
            elif isinstance(value, Tensor):
                changes[name] = change(value)
        return replace(self, **changes)
