"""Decides whether `quantize` keeps the source's other quantized weights. It does so where that costs no engine."""

from moeconv.conversion.planning.dialect_choice import DialectChoice, Scope, choose_dialect
from moeconv.conversion.planning.mixes import InPlace, mixed_choice, quantized_linears, serves_as_widely, ways_in_place
from moeconv.conversion.planning.selection import Assignment
from moeconv.conversion.recipe import Recipe
from moeconv.errors import MoeconvError
from moeconv.models.dialects.native import Native
from moeconv.models.dialects.registry import DIALECTS, WRITTEN_DIALECTS
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.model import Model


def open_linears(model: Model, assignments: list[Assignment]) -> list[StoredWeight]:
    """The quantized linears about which the recipe says nothing."""
    named = {name for assignment in assignments if assignment.entry for name in assignment.fused.weights}
    return [weight for weight in quantized_linears(model) if weight.name not in named]


def keep_in_place(
    model: Model, recipe: Recipe, assignments: list[Assignment], usual: DialectChoice | None
) -> InPlace | None:
    """How to change the routed experts alone, if that is all that the recipe asks for and it keeps more."""
    formats = {assignment.format for assignment in assignments if assignment.fused.is_routed}
    fmt = formats.pop()
    if model.quantization is None or formats or fmt is None or recipe.dialect not in (None, Native.name):
        return None
    for assignment in assignments:
        stored = {model.weights[name].format for name in assignment.fused.weights}
        if assignment.entry and not assignment.fused.is_routed and stored != {assignment.format}:
            return None
    if model.quantization.power_of_two and recipe.power_of_two_scales is False and fmt.coding.has_float_tiles:
        return None  # the config would promise what the new scales are not

    in_groups = {name for assignment in assignments for name in assignment.fused.weights}
    if all(_stays_anyway(weight, in_groups) and weight.format == fmt for weight in quantized_linears(model)):
        return None
    ways = ways_in_place(model, fmt)
    return next((way for way in ways if serves_as_widely(way.choice, usual, recipe.engine)), None)


def keep_in_a_mix(
    model: Model, recipe: Recipe, assignments: list[Assignment], usual: DialectChoice
) -> DialectChoice | None:
    """A dialect that declares the open linears' formats beside the recipe's. The usual one is tried first."""
    kept = open_linears(model, assignments)
    if not kept:
        return None
    scope = Scope(Scope.of(assignments).all_experts, linears=True)
    unasked = [name for name in WRITTEN_DIALECTS if not DIALECTS[name].only_on_request]
    for dialect in [recipe.dialect] if recipe.dialect else dict.fromkeys([usual.dialect, *unasked]):
        try:
            base = choose_dialect(list(usual.schemes), model.family, dialect, recipe.engine, scope)
        except MoeconvError:
            continue
        choice = mixed_choice(model, base, kept)
        if choice and serves_as_widely(choice, usual, recipe.engine):
            return choice
    return None


def _stays_anyway(weight: StoredWeight, in_groups: set[str]) -> bool:
    return weight.name in in_groups and weight.scheme is not None and not weight.scheme.read_only
