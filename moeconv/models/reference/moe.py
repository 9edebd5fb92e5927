"""Computes experts in float32, in the most obvious way."""

from operator import itemgetter

import torch
from torch import Tensor

from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.activation import activate


def down_inputs(experts: ExpertWeights[Tensor], tokens: Tensor) -> Tensor:
    """Applies gate, up and the activation.

    `tokens` is `[experts, tokens, hidden]`, so each expert has its own. Returns `[experts, tokens, intermediate]`.
    """
    gate = None if experts.gate is None else _linear(tokens, experts.gate, experts.gate_bias)
    return activate(experts.activation, gate, _linear(tokens, experts.up, experts.up_bias))


def down_outputs(experts: ExpertWeights[Tensor], inputs: Tensor) -> Tensor:
    """Applies down to `[experts, tokens, intermediate]`, which gives `[experts, tokens, hidden]`."""
    return _linear(inputs, experts.down, experts.down_bias)


def expert_outputs(experts: ExpertWeights[Tensor], tokens: Tensor) -> Tensor:
    """Applies each expert to its own tokens. Both they and the result are `[experts, tokens, hidden]`."""
    return down_outputs(experts, down_inputs(experts, tokens))


def routed_output(
    experts: ExpertWeights[Tensor], tokens: Tensor, ids: Tensor, weights: Tensor, weighs_input: bool = False
) -> Tensor:
    """Sums, for each token, the weighted outputs of the experts that it is routed to.

    `tokens` and the result are `[tokens, hidden]`, and `ids` and `weights` are `[tokens, top_k]`. With `weighs_input`,
    as in Llama 4, the weight multiplies an expert's input instead of its output.
    """
    output = torch.zeros_like(tokens, dtype=torch.float32)
    for expert_id in ids.unique().tolist():
        expert = experts.map_tensors(itemgetter(slice(expert_id, expert_id + 1)))
        token_rows, slots = torch.where(ids == expert_id)
        inputs = tokens[token_rows]
        weight = weights[token_rows, slots, None].float()
        if weighs_input:
            contribution = expert_outputs(expert, (inputs * weight)[None])[0]
        else:
            contribution = expert_outputs(expert, inputs[None])[0] * weight
        output.index_add_(0, token_rows, contribution)
    return output


def _linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = tokens.float() @ weight.float().mT
    if bias is None:
        return product
    return product + bias.float()[:, None]
