"""How a layer chooses its experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Routing:
    """A family's rule for turning the router's logits into experts and their weights."""

    # "other" means that only the names are known. No conversion needs more, since the router is never changed.
    scores: Literal["softmax", "sigmoid", "other"] = "softmax"
    choice_bias: str | None = None  # a tensor that is added to the scores to choose experts, but not to weigh them
    groups: Literal["best", "best-two"] | None = None  # which of its experts' scores rank a group
    renormalize: Literal["config", "always", "never"] = "config"  # "config" follows `norm_topk_prob`
    scaled: bool = False  # whether the weights are multiplied by `routed_scaling_factor`
    weighs_input: bool = False  # whether the weights multiply an expert's input, instead of its output
    lookup: str | None = None  # a table of experts by token id, which some layers have instead of `choice_bias`


@dataclass(frozen=True)
class Router:
    """One layer's router: the family's rule, with the layer's tensors and the config's numbers."""

    rule: Routing
    weight: Tensor  # [experts, hidden]
    top_k: int
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    renormalize: bool = False
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
