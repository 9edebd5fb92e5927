"""The function that an expert applies between its two matrix products.

With gate's output g, up's output u and a limit L, the kinds are:

| Kind | Function |
|---|---|
| swiglu | silu(g) * u |
| geglu | gelu(g) * u, with the tanh form of GELU |
| relu2 | relu(u)², with no gate |
| late-clamp-swiglu | min(silu(g), L) * clamp(u, ±L) |
| clamped-swiglu | c * sigmoid(alpha * c) * (clamp(u, ±L) + beta), where c = min(g, L) |
| situ | L * tanh(g / L) * sigmoid(g) * U * tanh(u / U), where U is `up_limit`. Without one, u is left as it is. |

GPT-OSS's clamped SwiGLU has alpha 1.702 and beta 1. DeepSeek-V4's has 1 and 0, which is silu(min(g, L)) * clamp(u, ±L).
"""

import math
from dataclasses import dataclass
from typing import Literal

ActivationKind = Literal["swiglu", "clamped-swiglu", "geglu", "relu2", "late-clamp-swiglu", "situ"]
# The fields of `Activation` that each kind uses.
CONSTANTS: dict[ActivationKind, tuple[str, ...]] = {
    "swiglu": (),
    "geglu": (),
    "relu2": (),
    "late-clamp-swiglu": ("limit",),
    "clamped-swiglu": ("alpha", "beta", "limit"),
    "situ": ("limit", "up_limit"),
}
_SILU_DIP = 0.28  # silu never falls below minus this


@dataclass(frozen=True)
class Activation:
    kind: ActivationKind = "swiglu"
    alpha: float = 1.702
    beta: float = 1.0
    limit: float = 7.0
    up_limit: float | None = None

    @property
    def gated(self) -> bool:
        """Whether the expert has a gate projection beside up."""
        return self.kind != "relu2"

    @property
    def scales_with_up(self) -> bool:
        """Whether scaling up's output only scales the result, so that down can undo it."""
        if self.kind == "situ":
            return self.up_limit is None
        return "limit" not in CONSTANTS[self.kind]

    @property
    def is_below_product(self) -> bool:
        """Whether the function never exceeds |g * u|, or u² without a gate."""
        return self.kind != "clamped-swiglu" or self.beta == 0

    @property
    def largest_output(self) -> float:
        """The most that the function gives for any input. It is infinite for a function with no clamp."""
        if self.kind == "clamped-swiglu":
            return max(self.limit, _SILU_DIP / self.alpha) * (self.limit + self.beta)
        if self.kind == "late-clamp-swiglu":
            return max(self.limit, _SILU_DIP) * self.limit
        if self.kind == "situ" and self.up_limit is not None:
            return self.limit * self.up_limit
        return math.inf
