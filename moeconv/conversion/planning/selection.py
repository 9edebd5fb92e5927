"""Applies a recipe to a model: it gives a format, or none, to each group of modules that an engine fuses."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from moeconv.conversion.recipe import UNQUANTIZED, Recipe
from moeconv.errors import MoeconvError, listing
from moeconv.models.fused_modules import FusedModules, list_fused_modules
from moeconv.models.model import Model
from moeconv.numerics.formats import Format


@dataclass(eq=False)
class Assignment:
    fused: FusedModules
    format: Format | None = None  # None leaves the weights unquantized
    entry: str | None = None  # the recipe's entry that decided this, if one did


def assign_formats(model: Model, recipe: Recipe) -> list[Assignment]:
    """Raises `MoeconvError` for an override that matches nothing, or a recipe that leaves nothing to quantize."""
    assignments = [Assignment(fused) for fused in list_fused_modules(model)]
    main_layers = [layer.name for layer in model.layers if not layer.is_mtp]
    kept_by = dict.fromkeys(main_layers[: recipe.keep_first_layers], "keep_first_layers")
    kept_by |= dict.fromkeys(main_layers[::-1][: recipe.keep_last_layers], "keep_last_layers")

    def assign(assignment: Assignment, format_name: str, entry: str) -> None:
        assignment.format = recipe.format_named(format_name)
        assignment.entry = entry

    for assignment in assignments:
        layer, group = assignment.fused.layer.name, assignment.fused.group
        if layer in kept_by:
            assign(assignment, UNQUANTIZED, kept_by[layer])
        elif format_name := getattr(recipe, group):
            assign(assignment, format_name, group)

    for index, override in enumerate(recipe.overrides):
        entry = f"overrides[{index}]"
        where = f"{recipe.origin}: {entry}.pattern {override.pattern!r}"
        matched = [assignment for assignment in assignments if _matches(assignment.fused, override.pattern, where)]
        if not matched:
            raise MoeconvError(
                f"{where} matches no experts, attention or dense layer. Patterns are case-sensitive globs over "
                f"names such as {model.routed[0][1].module}; routers, embeddings and norms always stay as they are."
            )
        for assignment in matched:
            assign(assignment, override.format, entry)

    if not any(assignment.format for assignment in assignments):
        entries = dict.fromkeys(assignment.entry for assignment in assignments if assignment.fused.is_routed)
        raise MoeconvError(
            f"{recipe.origin}: {listing(entries)} leaves nothing of {len(main_layers)} layers to quantize. "
            "Keep fewer layers unquantized."
        )
    return assignments


def routed_formats(assignments: list[Assignment]) -> dict[str, Format | None]:
    """The format of each layer's routed experts, by the layer's name."""
    return {assignment.fused.layer.name: assignment.format for assignment in assignments if assignment.fused.is_routed}


def _matches(fused: FusedModules, pattern: str, where: str) -> bool:
    """A pattern matches a name or any parent of it. One that matches only some of the fused weights is an error."""

    def matches_name(name: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    if all(map(matches_name, fused.modules)):
        return True
    missed = [name for name in fused.weights if not matches_name(name)]
    if 0 < len(missed) < len(fused.weights):
        raise MoeconvError(
            f"{where} matches part of {listing(fused.modules)} but not {listing(missed)}. "
            "The engines fuse these, so they take one format: widen the pattern."
        )
    return not missed
