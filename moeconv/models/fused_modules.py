"""The groups of modules that an engine fuses, and that must therefore have one format."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from moeconv.models.families.family import Role
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.fusions import joined_linears
from moeconv.models.model import Model

# The key of a recipe that sets a group's format. That of the routed experts is `format`.
Group = Literal["format", "shared_experts", "dense", "attention"]
_GROUP_OF_ROLE: dict[Role, Group] = {"routed": "format", "shared": "shared_experts", "dense": "dense"}


@dataclass(frozen=True, eq=False)
class FusedModules:
    """A layer's routed experts, one MLP, or the attention linears that an engine fuses."""

    layer: Layer
    group: Group
    modules: tuple[str, ...]  # the names by which a config refers to them
    weights: list[str]
    spec: MlpSpec | None = None  # None for attention

    @property
    def is_routed(self) -> bool:
        return self.group == "format"


def list_fused_modules(model: Model) -> list[FusedModules]:
    partners = _partners(model)
    result = []
    for layer in model.layers:
        for mlp in layer.mlps:
            modules = (mlp.module,) if mlp.role == "routed" else tuple(map(mlp.first_module, mlp.projections))
            result.append(FusedModules(layer, _GROUP_OF_ROLE[mlp.role], modules, mlp.all_weights(), mlp))
        for linears in layer.attention:
            weights = list(dict.fromkeys([*linears, *partners.get(linears[0], ())]))
            modules = tuple(name.removesuffix(".weight") for name in weights)
            result.append(FusedModules(layer, "attention", modules, weights))
    return result


def _partners(model: Model) -> dict[str, list[str]]:
    """By the first weight of a joined matrix, all that any engine joins to it.

    Attention may be joined with gates that its family does not count as attention, and they must then follow its
    format. Where a quantized source has them apart already, they stay so.
    """
    partners: dict[str, list[str]] = defaultdict(list)
    for joined in joined_linears(model):
        if joined.are_alike:
            partners[joined.weights[0].name] += [weight.name for weight in joined.weights]
    return partners
