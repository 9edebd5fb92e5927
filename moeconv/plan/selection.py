"""Applies a recipe to a model: the format, or none, of each unit that an engine quantizes as one."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from moeconv.errors import MoeconvError, listing
from moeconv.families.structure import Layer, Mlps
from moeconv.numerics.formats import Format
from moeconv.recipe import UNQUANTIZED, Recipe
from moeconv.weights.model import Model

_GROUPS = {"routed": "format", "shared": "shared_experts", "dense": "dense"}


@dataclass(eq=False)
class Unit:
    """A layer's routed experts, one MLP, or attention matrices that the engines fuse."""

    layer: Layer
    group: str  # the recipe's key for its kind
    modules: tuple[str, ...]  # what a config calls it
    weights: list[str]
    mlps: Mlps | None = None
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


def select(model: Model, recipe: Recipe) -> list[Unit]:
    units = list_units(model)
    main = [layer for layer in model.layers if not layer.draft]
    kept = {layer.name: "keep_first_layers" for layer in main[: recipe.keep_first_layers]}
    kept |= {layer.name: "keep_last_layers" for layer in main[::-1][: recipe.keep_last_layers]}

    def assign(unit: Unit, name: str, entry: str) -> None:
        unit.entry = entry
        unit.format = recipe.format_named(name)

    for unit in units:
        if unit.layer.name in kept:
            assign(unit, UNQUANTIZED, kept[unit.layer.name])
        elif (name := getattr(recipe, unit.group)) is not None:
            assign(unit, name, unit.group)
    for at, override in enumerate(recipe.overrides):
        entry = f"overrides[{at}]"
        where = f"{recipe.origin}: {entry}.pattern {override.pattern!r}"
        matched = [unit for unit in units if unit.matches(override.pattern, where)]
        if not matched:
            raise MoeconvError(
                f"{where} matches no experts, attention or dense layer. Patterns are case-sensitive globs over "
                f"names such as {model.routed[0][1].module}; routers, embeddings and norms always stay as they are."
            )
        for unit in matched:
            assign(unit, override.format, entry)
    if not any(unit.format for unit in units):
        entries = listing(dict.fromkeys(unit.entry for unit in units if unit.group == "format"))
        raise MoeconvError(f"{recipe.origin}: {entries} leaves nothing of {len(main)} layers to quantize. Keep less.")
    return units


def list_units(model: Model) -> list[Unit]:
    units = []
    for layer in model.layers:
        for mlps in layer.mlps:
            each = tuple(module for projection in mlps.projections for module in mlps.modules(projection, range(1)))
            modules = (mlps.module,) if mlps.role == "routed" else each
            units.append(Unit(layer, _GROUPS[mlps.role], modules, mlps.all_weights(), mlps))
        for weights in layer.attention:
            modules = tuple(name.removesuffix(".weight") for name in weights)
            units.append(Unit(layer, "attention", modules, list(weights)))
    return units
