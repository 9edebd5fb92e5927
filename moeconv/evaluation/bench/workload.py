"""The tokens on which a layer is timed, and what the float32 reference computes from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.kernels.layer import Batch
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.moe import down_inputs, down_outputs
from moeconv.models.reference.router import load_router, route
from moeconv.models.routing import Router, Routing
from moeconv.numerics.tensor import Matrices, dequantize


@dataclass(frozen=True)
class Workload:
    """Tokens for the largest of the token counts. The smaller counts take the first of them."""

    token_counts: list[int]
    inputs: Batch
    expected: Tensor  # float32 [T, H]
    hidden_amax: float  # the largest magnitude in down's input

    def batch(self, token_count: int) -> Batch:
        tokens, ids, weights = self.inputs
        return Batch(tokens[:token_count], ids[:token_count], weights[:token_count])


def make_workload(model: Model, layer: Layer, experts: ExpertWeights[Matrices], token_counts: list[int]) -> Workload:
    """Draw normal tokens, and pass them through the layer's own norm gain and router.

    Tokens of zeros would all go to the same experts, and so tune the wrong tile size.
    """
    inputs = _routed_tokens(model, layer, max(token_counts), experts.up.device)
    expected = torch.zeros_like(inputs.tokens, dtype=torch.float32)
    hidden_amax = 0.0
    for index in inputs.ids.unique().tolist():  # one at a time, since a whole layer in float32 may not fit
        rows, slots = torch.where(inputs.ids == index)
        expert = _dequantized_expert(experts, index)
        hidden = down_inputs(expert, inputs.tokens[rows][None])
        expected.index_add_(0, rows, down_outputs(expert, hidden)[0] * inputs.weights[rows, slots, None])
        hidden_amax = max(hidden_amax, float(hidden.abs().max()))
    return Workload(token_counts, inputs, expected, hidden_amax)


def _routed_tokens(model: Model, layer: Layer, token_count: int, device: torch.device) -> Batch:
    family = model.family
    routed = layer.mlps[0]
    into_latent = None
    if family.latent:  # the experts may work on a narrower width than the router
        into_latent = model.read(family.in_block(layer.name, f"{family.latent[0]}.weight"), device)
    hidden = routed.hidden if into_latent is None else into_latent.shape[1]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(token_count, hidden, generator=generator).to(device)

    gain = model.read(routed.norms[0], device) if routed.norms else None
    if gain is not None:
        if family.norm_gain == "one-plus-weight":
            gain = gain + 1
        tokens = tokens * gain[:hidden]  # of the first stream, if it holds several
    if family.routing.scores == "other":  # the tokens are then spread evenly
        weight = torch.randn(routed.count, hidden, generator=generator).to(device) / hidden**0.5
        router = Router(Routing(), weight, model.config.top_k, renormalize=True)
    else:
        router = load_router(model, layer, device)
    ids, weights = route(router, tokens)

    if into_latent is not None:
        tokens = tokens @ into_latent.T
    # Some kernels take their routing weights in BF16.
    return Batch(tokens.bfloat16(), ids.int(), weights.bfloat16().float())


def _dequantized_expert(experts: ExpertWeights[Matrices], index: int) -> ExpertWeights[Tensor]:
    return experts.map_tensors(lambda tensor: tensor[index, None]).map(dequantize)
