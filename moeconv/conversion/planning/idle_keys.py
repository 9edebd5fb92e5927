"""Finds the keys of a recipe that ask to quantize a group of which moeconv finds nothing in the model."""

import re

from moeconv.conversion.recipe import Recipe, presets
from moeconv.errors import MoeconvError
from moeconv.models.fused_modules import Group, list_fused_modules
from moeconv.models.model import Model

# How each group's matrices are named within a layer, in any family.
_LOOKS_LIKE: dict[Group, re.Pattern[str]] = {
    "shared_experts": re.compile(r"share"),
    "attention": re.compile(r"attn|attention"),
    "dense": re.compile(r"^(?!.*(share|expert|router|attn|attention)).*(mlp|ffn|feed_forward).*(proj|linear|\.w\d)"),
}


def check_idle_keys(model: Model, recipe: Recipe) -> list[str]:
    """Raises `MoeconvError` if the model has such a part, which would stay as it is.

    A model that lacks the part gives a warning, since one recipe may serve many models. Presets are made for that.
    """
    fused_modules = list_fused_modules(model)
    found = {fused.group for fused in fused_modules}
    known = {name for fused in fused_modules for name in fused.weights}
    warnings = []
    for group, pattern in _LOOKS_LIKE.items():
        format_name = getattr(recipe, group)
        if group in found or not format_name or recipe.format_named(format_name) is None:
            continue
        for name, name_in_layer in _other_matrices(model, known).items():
            if pattern.search(name_in_layer):
                raise MoeconvError(
                    f"{recipe.origin}: {group} can have no effect, because moeconv cannot quantize {name} in the "
                    f"family {model.family.name}. Leave it out."
                )
        if recipe.origin not in (preset.origin for preset in presets().values()):
            warnings.append(f"{recipe.origin}: {group} has no effect, because this model has no such part.")
    return warnings


def _other_matrices(model: Model, known: set[str]) -> dict[str, str]:
    """The layers' matrices that are in no group, each with its name within its layer."""
    others = [name for name, weight in model.weights.items() if len(weight.shape) > 1 and name not in known]
    prefixes = [f"{layer.name}." for layer in model.layers]
    return {name: name.removeprefix(prefix) for prefix in prefixes for name in others if name.startswith(prefix)}
