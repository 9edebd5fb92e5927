"""A group of one layer's experts. Gate and up are fields; only a family and a layout know an order."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

from torch import Tensor

from moeconv.models.activation import Activation
from moeconv.numerics.tensor import Matrices, QuantizedTensor

M = TypeVar("M", bound=Matrices, covariant=True)
N = TypeVar("N", bound=Matrices)


@dataclass(frozen=True)
class ExpertWeights(Generic[M]):
    gate: M | None  # [E, I, H]
    up: M  # [E, I, H]
    down: M  # [E, H, I]
    activation: Activation = field(default_factory=Activation)
    gate_bias: Tensor | None = None  # [E, I]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None  # [E, H]
    input_scale: Tensor | None = None  # [E], of gate's and up's input
    down_input_scale: Tensor | None = None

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
    def projections(self) -> dict[str, M]:
        gate = {} if self.gate is None else {"gate": self.gate}
        return {**gate, "up": self.up, "down": self.down}

    def with_projections(self, projections: dict[str, N]) -> "ExpertWeights[N]":
        return cast("ExpertWeights[N]", replace(self, **projections))  # type: ignore[arg-type]

    def map(self, change: Callable[[M], N]) -> "ExpertWeights[N]":
        return self.with_projections({name: change(stack) for name, stack in self.projections.items()})

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "ExpertWeights[M]":
        """The same change to every tensor, such as a move to a device or a choice of experts."""
        changed: dict[str, Any] = {
            name: value.map(change) if isinstance(value, QuantizedTensor) else change(value)
            for name, value in vars(self).items()
            if isinstance(value, Matrices)
        }
        return replace(self, **changed)
