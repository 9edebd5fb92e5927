"""Applies a recipe to a model: the format, or none, of each unit that an engine quantizes as one."""

from moeconv.conversion.recipe import UNQUANTIZED, Recipe
from moeconv.errors import MoeconvError, listing
from moeconv.models.fused_modules import FusedModules, list_fused_modules
from moeconv.models.model import Model


def select(model: Model, recipe: Recipe) -> list[FusedModules]:
    units = list_fused_modules(model)
    main = [layer for layer in model.layers if not layer.is_mtp]
    kept = {layer.name: "keep_first_layers" for layer in main[: recipe.keep_first_layers]}
    kept |= {layer.name: "keep_last_layers" for layer in main[::-1][: recipe.keep_last_layers]}

    def assign(unit: FusedModules, name: str, entry: str) -> None:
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
