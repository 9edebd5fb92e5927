"""Experts in float32."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moeconv.models.experts import ExpertWeights


def hidden_states(experts: ExpertWeights[Tensor], tokens: Tensor) -> Tensor:
    """Down's input `[E, T, I]`, when expert e takes `tokens[e]`."""
    activation = experts.activation
    up = _linear(tokens, experts.up, experts.up_bias)
    if experts.gate is None:
        return up.relu().square()
    gate = _linear(tokens, experts.gate, experts.gate_bias)
    if activation.kind == "clamped-swiglu":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.beta)
    return (gelu(gate, approximate="tanh") if activation.kind == "geglu" else silu(gate)) * up


def expert_outputs(experts: ExpertWeights[Tensor], tokens: Tensor) -> Tensor:
    """`[E, T, H]`, when expert e takes `tokens[e]`."""
    return down_outputs(experts, hidden_states(experts, tokens))


def down_outputs(experts: ExpertWeights[Tensor], hidden: Tensor) -> Tensor:
    return _linear(hidden, experts.down, experts.down_bias)


def routed_output(
    experts: ExpertWeights[Tensor], tokens: Tensor, ids: Tensor, weights: Tensor, weighs_input: bool = False
) -> Tensor:
    """`[T, H]`: each token's sum over the experts `ids[t]`, weighted by `weights[t]`."""
    output = torch.zeros_like(tokens, dtype=torch.float32)
    for expert in ids.unique().tolist():
        token, slot = torch.where(ids == expert)
        one = experts.map_tensors(lambda tensor: tensor[expert, None])  # noqa: B023
        weight = weights[token, slot, None].float()
        if weighs_input:
            output.index_add_(0, token, expert_outputs(one, (tokens[token] * weight)[None])[0])
        else:
            output.index_add_(0, token, expert_outputs(one, tokens[token][None])[0] * weight)
    return output


def _linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = tokens.float() @ weight.float().mT
    return product if bias is None else product + bias.float()[:, None]
