"""The groups of modules that an engine fuses, and that therefore take one format."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from moeconv.errors import MoeconvError, listing
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.numerics.formats import Format

_GROUPS = {"routed": "format", "shared": "shared_experts", "dense": "dense"}


@dataclass(eq=False)
class FusedModules:
    """A layer's routed experts, one MLP, or attention matrices that the engines fuse."""

    layer: Layer
    group: str  # the recipe's key for its kind
    modules: tuple[str, ...]  # what a config calls it
    weights: list[str]
    spec: MlpSpec | None = None
    format: Format | None = None
    entry: str | None = None  # the recipe's entry that decided, if one did

    def matches(self, pattern: str, where: str) -> bool:
        def hit(name: str) -> bool:
            return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

        if all(map(hit, self.modules)):
            return True
        hits = {name: hit(name) for name in self.weights}
        if any(hits.values()) and not all(hits.values()):
            missed = listing(name for name, found in hits.items() if not found)
            raise MoeconvError(
                f"{where} matches part of {listing(self.modules)} but not {missed}. "
                "The engines fuse these, so they take one format: widen the pattern."
            )
        return any(hits.values())


def list_fused_modules(model: Model) -> list[FusedModules]:
    units = []
    for layer in model.layers:
        for mlp in layer.mlps:
            each = tuple(module for projection in mlp.projections for module in mlp.modules(projection, range(1)))
            modules = (mlp.module,) if mlp.role == "routed" else each
            units.append(FusedModules(layer, _GROUPS[mlp.role], modules, mlp.all_weights(), mlp))
        for weights in layer.attention:
            modules = tuple(name.removesuffix(".weight") for name in weights)
            units.append(FusedModules(layer, "attention", modules, list(weights)))
    return units
