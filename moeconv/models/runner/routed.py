"""What a layer asks of its routed experts."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from moeconv.models.families.structure import Layer, MlpSpec


@dataclass(frozen=True)
class Routed:
    """The input of one layer's routed experts, for all T tokens of a batch.

    Where the model does more with each expert's input or output than to weigh the output, every choice of an expert
    is a row of its own, with a routing weight of 1. A token's rows then follow each other.
    """

    layer: Layer
    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, k]: the experts that each token is routed to
    # [T, k]: the routing weights. A weight of 0 means no expert: the router chose to skip them, whatever the id says.
    weights: Tensor
    residual: Tensor  # [T, any width]: the hidden states as they entered the norm before the experts

    @property
    def spec(self) -> MlpSpec:
        """The layer's routed experts."""
        if self.layer.routed is None:
            raise ValueError(f"{self.layer.name} has no routed experts.")
        return self.layer.routed

    @property
    def chosen(self) -> Tensor:
        """`ids`, with -1 where the router chose no expert."""
        return self.ids.where(self.weights != 0, -1)

    def part(self, rows: slice) -> "Routed":
        """Return the input for some of the tokens."""
        return Routed(self.layer, self.tokens[rows], self.ids[rows], self.weights[rows], self.residual[rows])


# Returns the sum of each token's experts under their routing weights, `[T, H]`.
ExpertsFunction = Callable[[Routed], Tensor]
