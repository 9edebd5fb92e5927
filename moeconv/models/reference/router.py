"""Reads one layer's router, and routes tokens with it in float32."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from moeconv.errors import MoeconvError
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.routing import Router
from moeconv.storage.tensors import CPU


def load_router(model: Model, layer: Layer, device: torch.device = CPU) -> Router:
    """Combines the family's routing rule with the layer's float32 weights and the config's numbers."""
    config, family = model.config, model.family
    rule = family.routing
    if rule.scores == "other":
        raise MoeconvError(f"moeconv does not compute the routing of {family.name}.")
    router = family.in_block(layer.name, family.router)

    renormalize = rule.renormalize == "always"
    if rule.renormalize == "config":
        renormalize = bool(config.get("norm_topk_prob"))
    groups = 1
    if rule.groups and config.get("topk_method") != "greedy":
        groups = config.count("n_group") or 1

    return Router(
        rule=rule,
        weight=model.require(f"{router}.weight", "The checkpoint was saved without its router.", device),
        top_k=config.top_k,
        bias=model.read(f"{router}.bias", device),
        choice_bias=model.read(family.in_block(layer.name, rule.choice_bias), device) if rule.choice_bias else None,
        renormalize=renormalize,
        groups=groups,
        kept_groups=config.count("topk_group") or 1,
        scale=config.number("routed_scaling_factor", 1.0) if rule.scaled else 1.0,
    )


def route(router: Router, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Chooses experts for `[tokens, hidden]`. Returns their ids and their weights, both `[tokens, top_k]`."""
    logits = linear(tokens.float(), router.weight, router.bias)
    scores = logits.softmax(-1) if router.rule.scores == "softmax" else logits.sigmoid()

    # The bias and the groups affect which experts are chosen, but not how they are weighted.
    choice_scores = scores
    if router.choice_bias is not None:
        choice_scores = scores + router.choice_bias
    if router.kept_groups < router.groups:
        choice_scores = _keep_best_groups(router, choice_scores)
    ids = choice_scores.topk(router.top_k).indices

    weights = scores.gather(-1, ids)
    if router.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights * router.scale


def _keep_best_groups(router: Router, scores: Tensor) -> Tensor:
    """Gives a score of minus infinity to every expert outside a token's best groups."""
    grouped = scores.unflatten(-1, (router.groups, -1))
    experts_that_count = 2 if router.rule.groups == "best-two" else 1
    group_scores = grouped.topk(experts_that_count).values.sum(-1)
    best_groups = group_scores.topk(router.kept_groups).indices
    dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best_groups, False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
