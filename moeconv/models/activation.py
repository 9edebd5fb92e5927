"""The function that an expert applies between its two matrix products."""

from dataclasses import dataclass
from typing import Literal

ActivationKind = Literal["swiglu", "clamped-swiglu", "geglu", "relu2"]


@dataclass(frozen=True)
class Activation:
    """The constants belong to the clamped form, which is `(up + beta) * gate * sigmoid(alpha * gate)`.

    There, gate is first cut off at `limit`, and up at `-limit` and `limit`.
    """

    kind: ActivationKind = "swiglu"
    alpha: float = 1.702
    beta: float = 1.0
    limit: float = 7.0

    @property
    def gated(self) -> bool:
        """Whether the expert has a gate projection beside up."""
        return self.kind != "relu2"
