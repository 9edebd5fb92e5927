"""A whole MoE block in float32: the router, the routed experts and the shared one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.moe import expert_outputs, routed_output
from moeconv.models.routing import Router


def route(router: Router, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both `[T, k]`."""
    logits = linear(tokens.float(), router.weight, router.bias)
    scores = logits.softmax(-1) if router.rule.scores == "softmax" else logits.sigmoid()
    choice = scores if router.choice_bias is None else scores + router.choice_bias
    if router.kept_groups < router.groups:
        grouped = choice.unflatten(-1, (router.groups, -1))
        merit = grouped.topk(2 if router.rule.groups == "best-two" else 1).values.sum(-1)
        dropped = torch.ones_like(merit, dtype=torch.bool).scatter(-1, merit.topk(router.kept_groups).indices, False)
        choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
    ids = choice.topk(router.top_k).indices
    weights = scores.gather(-1, ids)
    if router.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights * router.scale


@dataclass(frozen=True)
class MoeBlock:
    router: Router
    routed: ExpertWeights[Tensor]
    shared: ExpertWeights[Tensor] | None = None
    shared_gate: Tensor | None = None
    latent: tuple[Tensor, ...] = ()  # into the experts' width, and out of it

    def __call__(self, tokens: Tensor) -> Tensor:
        ids, weights = route(self.router, tokens)
        inner = linear(tokens, self.latent[0]) if self.latent else tokens
        output = routed_output(self.routed, inner, ids, weights, self.router.rule.weighs_input)
        if self.latent:
            output = linear(output, self.latent[1])
        if self.shared:
            share = 1.0 if self.shared_gate is None else linear(tokens, self.shared_gate).sigmoid()
            output = output + share * expert_outputs(self.shared, tokens[None])[0]
        return output
