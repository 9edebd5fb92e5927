"""A whole MoE block in float32: the router, the routed experts and the shared expert."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.moe import expert_outputs, routed_output
from moeconv.models.routing import Router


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


@dataclass(frozen=True)
class MoeBlock:
    """Maps `[tokens, hidden]`, as the layer's norm gives them, to the block's output of the same shape."""

    router: Router
    routed: ExpertWeights[Tensor]
    shared: ExpertWeights[Tensor] | None = None
    shared_gate: Tensor | None = None  # `[1, hidden]`: its sigmoid weights the shared expert's output.
    # Where the routed experts work on a narrower, latent width: the projections into it and out of it.
    latent: tuple[Tensor, ...] = ()

    def __call__(self, tokens: Tensor) -> Tensor:
        ids, weights = route(self.router, tokens)
        weighs_input = self.router.rule.weighs_input
        if self.latent:
            into_latent, out_of_latent = self.latent
            latent_output = routed_output(self.routed, linear(tokens, into_latent), ids, weights, weighs_input)
            output = linear(latent_output, out_of_latent)
        else:
            output = routed_output(self.routed, tokens, ids, weights, weighs_input)
        if self.shared is None:
            return output

        shared_output = expert_outputs(self.shared, tokens[None])[0]
        if self.shared_gate is not None:
            shared_output = linear(tokens, self.shared_gate).sigmoid() * shared_output
        return output + shared_output
