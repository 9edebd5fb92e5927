"""How a layer chooses its experts."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class Routing:
    """A family's rule."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: str | None = None  # added to the scores for choosing, not for weighing
    groups: Literal["best", "best-two"] | None = None  # what ranks a group of experts
    renormalize: Literal["config", "always", "never"] = "config"  # `norm_topk_prob`
    scaled: bool = False  # by `routed_scaling_factor`
    weighs_input: bool = False


@dataclass(frozen=True)
class Router:
    """One layer's rule, with its weights and the config's numbers."""

    rule: Routing
    weight: Tensor
    top_k: int
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    renormalize: bool = False
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
