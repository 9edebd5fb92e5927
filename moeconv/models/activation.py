"""The function that an expert applies between its two matrix products."""

from dataclasses import dataclass
from typing import Literal

ActivationKind = Literal["swiglu", "clamped-swiglu", "geglu", "relu2"]


@dataclass(frozen=True)
class Activation:
    kind: ActivationKind = "swiglu"
    # Only for the clamped form: (up + beta) * gate * sigmoid(alpha * gate), both cut at the limit.
    alpha: float = 1.702
    beta: float = 1.0
    limit: float = 7.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"
