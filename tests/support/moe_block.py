"""A whole MoE block in float32: the router, the routed experts and the shared expert."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import linear

from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.moe import expert_outputs, routed_output
from moeconv.models.reference.router import load_router, route
from moeconv.models.routing import Router
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU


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


def load_block(model: Model, layer: Layer) -> MoeBlock:
    """Reads and decodes all of a layer's experts at once, on the CPU, so it suits only small models."""
    family = model.family
    experts_by_role = {}
    for mlp in layer.mlps:
        experts_by_role[mlp.role] = model.stored(mlp).load(model.folder, range(mlp.count), CPU).map(dequantize)

    # A family may have a latent width in only some of its models.
    latent = [model.read(family.in_block(layer.name, f"{name}.weight")) for name in family.latent]
    return MoeBlock(
        router=load_router(model, layer),
        routed=experts_by_role["routed"],
        shared=experts_by_role.get("shared"),
        shared_gate=model.read(family.in_block(layer.name, f"{family.shared_gate}.weight")),
        latent=tuple(weight for weight in latent if weight is not None),
    )
