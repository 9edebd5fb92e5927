"""Holds a checkpoint's tensors to its family's skeleton. Routed experts are checked when the model is read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

from moeconv.models.dialects.stored import KV_CACHE_SCALES, StoredWeight
from moeconv.models.families.config import config_levels
from moeconv.models.families.discovery import layer_pattern
from moeconv.models.families.structure import Layer
from moeconv.models.globs import matches
from moeconv.models.model import Model
from moeconv.models.skeleton.formulas import FormulaScope, Sizes, keys_in
from moeconv.models.skeleton.skeleton import (
    ANY_SHAPE,
    EXPERTS,
    HEAD,
    Skeleton,
    TensorGroup,
    outer_name,
    outline_modules,
)
from moeconv.storage.limits import MAX_LAYERS

Weights = dict[str, StoredWeight]  # by their names in the skeleton, if it has them

_ROUTED_EXPERT = re.compile(r"\.experts\.\d")
# Quantizers and older trainers add these, and the loaders pass over them.
_IGNORED_ENDINGS = (*KV_CACHE_SCALES, "_scale", "_zero_point", "_amax", "inv_freq", "cos_cached", "sin_cached")
_MOST_SUBSTITUTIONS = 256


@dataclass
class Differences:
    """Each dictionary goes from a tensor's full name to a sentence about it."""

    missing: dict[str, str] = field(default_factory=dict)
    misshapen: dict[str, str] = field(default_factory=dict)
    stray: dict[str, str] = field(default_factory=dict)  # the model has no place for these
    unchecked: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # tensors, by the reason
    checked: int = 0  # the tensors whose every dimension the config decides


def compare(model: Model, skeleton: Skeleton) -> Differences:
    return _Comparer(model, skeleton).run()


def language_layers(model: Model) -> list[Layer]:
    """Leaves out MTP layers, and those of a tower that the family's table does not know."""
    layers = [layer for layer in model.layers if not layer.is_mtp]
    prefixes = {layer.name.rpartition(".")[0] for layer in layers if layer.routed}
    indices = {layer.index for layer in layers if layer.name.rpartition(".")[0] in prefixes}
    return [layer for layer in layers if layer.name.rpartition(".")[0] in prefixes or layer.index not in indices]


def has_towers(model: Model) -> bool:
    config = model.checkpoint.config
    return len(config_levels(config)) > 1 or bool(config.get("vision_config"))


def is_outermost(model: Model) -> bool:
    """Whether the family is that of the whole model, and not only of a language model inside an unknown one."""
    model_types = model.config.model_types
    return not model_types or model_types[0].lower() in (model.family.name, *model.family.aliases)


class _Comparer:
    def __init__(self, model: Model, skeleton: Skeleton) -> None:
        self._model = model
        self._skeleton = skeleton
        self._settings = config_levels(model.checkpoint.config)[0]
        self._layers = language_layers(model)
        self._result = Differences()

    def run(self) -> Differences:
        if self._layers:
            outer, by_layer = self._sorted_weights()
            self._compare(self._skeleton.outer, outer, None)
            for layer in self._layers:
                self._compare(self._skeleton.layer, by_layer[layer.name], layer)
        return self._result

    def _sorted_weights(self) -> tuple[Weights, dict[str, Weights]]:
        family, spellings = self._model.family, self._skeleton.spellings
        stacks = {name for layer in self._layers for mlp in layer.mlps for name in mlp.stacked or ()}
        pattern = layer_pattern(family)
        mtp_layers = tuple(f"{layer.name}." for layer in self._model.layers if layer.is_mtp)
        outer: Weights = {}
        by_layer: dict[str, Weights] = {layer.name: {} for layer in self._layers}
        for name, weight in self._model.weights.items():
            if _ROUTED_EXPERT.search(name) or name.removesuffix("_bias") in stacks:
                continue
            match = pattern.match(name)
            if match and match[1] in by_layer:
                inner = name[match.end() :]
                by_layer[match[1]][spellings.get(inner, inner)] = weight
            elif family.is_in_mtp_module(name) or name.startswith(mtp_layers):
                self._result.unchecked["in an MTP layer"].append(name)
            elif match or family.is_in_tower(name):
                self._result.unchecked["in a tower"].append(name)
            else:
                inner = outer_name(name, family, self._layers[0].name)
                outer[spellings.get(inner, inner)] = weight
        return outer, by_layer

    def _compare(self, parts: tuple[TensorGroup, ...], weights: Weights, layer: Layer | None) -> None:
        names = {*weights, EXPERTS} if layer and layer.routed else set(weights)
        present = {part.name for part in parts if not names.isdisjoint(_marks(part))}
        scope = FormulaScope(self._settings, self._skeleton.keys, layer.index if layer else None, present)
        scope = self._with_newer_lists(scope)
        exempt = [glob for glob, condition in self._skeleton.exempt.items() if scope.holds(condition)]

        def is_judged(name: str) -> bool:
            only = self._skeleton.only
            return not matches(name, exempt) and (not only or matches(name, only))

        known = {name for part in parts for name in part.tensors}
        foreign = {name: weights[name] for name in weights if name not in known and not name.endswith(_IGNORED_ENDINGS)}
        for name, weight in foreign.items():
            if is_judged(name) and (layer or self._is_in_language_model(weight.name)):
                self._add_stray(weight, "The model has no such tensor.")
            else:
                self._result.unchecked["with no formula"].append(weight.name)
        foreign = {name: weight for name, weight in foreign.items() if not matches(name, exempt)}

        for part in parts:
            is_there = scope.holds(part.when) if part.when else None
            need = None if is_there is False else _need(part, is_there, scope)
            for name, formula in part.tensors.items():
                # Biases are rare in the samples, so their rules are the least sure. Their matrices' rules prevail.
                matrix = f"{name.removesuffix('.bias')}.weight"
                if name not in weights:
                    if matrix in known and matrix not in weights:
                        continue
                    if need and name not in names and is_judged(name) and not self._is_excused(name, foreign):
                        self._result.missing[self._full_name(name, layer)] = need
                elif not is_judged(name):
                    self._result.unchecked["with no formula"].append(weights[name].name)
                elif is_there is False:
                    self._add_stray(weights[name], f"The model has it only if {part.when}.")
                elif matrix in weights and weights[name].shape == weights[matrix].shape[:1]:
                    self._result.checked += 1
                else:
                    self._compare_shape(weights[name], formula, scope)

    def _with_newer_lists(self, scope: FormulaScope) -> FormulaScope:
        """Fills in this layer's entry of each list that the config gives in an older form."""
        for key, conditions in self._skeleton.older_forms.items():
            if scope.layer is not None and scope.layer < MAX_LAYERS and scope.setting(key) is None:
                entry = next((entry for entry, condition in conditions.items() if scope.holds(condition)), None)
                if entry:
                    scope = scope.with_settings({key: [entry] * (scope.layer + 1)})
        return scope

    def _is_in_language_model(self, name: str) -> bool:
        """Whether a tensor outside the layers can belong to no tower, and to no head for another task."""
        model = self._model
        if not is_outermost(model):
            return False
        if not has_towers(model) and "ForCausalLM" in str(model.checkpoint.config.get("architectures")):
            return True
        return self._parent != "" and name.startswith(self._parent)

    @property
    def _parent(self) -> str:
        return "".join(f"{part}." for part in self._layers[0].name.split(".")[:-2])

    def _add_stray(self, weight: StoredWeight, detail: str) -> None:
        # The loaders pass over a bias too many, since GPTQ tools add them.
        if self._skeleton.strays_stop and not weight.name.endswith(".bias"):
            self._result.stray[weight.name] = detail
        else:
            self._result.unchecked["that the skeleton does not expect"].append(weight.name)

    def _is_excused(self, name: str, foreign: Weights) -> bool:
        """Whether a tensor may be absent: a head that is tied, or a tensor that a release may hold by another name."""
        model, skeleton = self._model, self._skeleton
        if name.startswith(HEAD):
            ties_by_default = model.family.outline and model.family.outline.ties_head_by_default
            if model.config.get("tie_word_embeddings", ties_by_default):
                return True
        role = name.partition(".")[0]
        if modules := outline_modules(model.family).get(role):
            endings = tuple(f".{module.rpartition('.')[2]}.weight" for module in modules)
            return any(f".{weight.name}".endswith(endings) for weight in foreign.values())
        if skeleton.strays_stop or skeleton.only:
            return False
        modules_here = {other.partition(".")[0] for other in foreign if not other.endswith(".bias")}
        all_modules = {other.partition(".")[0] for part in (*skeleton.outer, *skeleton.layer) for other in part.tensors}
        return role in modules_here or not modules_here <= all_modules

    def _full_name(self, name: str, layer: Layer | None) -> str:
        family = self._model.family
        name = self._skeleton.released_as.get(name, name)
        if layer:
            return family.in_block(layer.name, "experts") if name == EXPERTS else f"{layer.name}.{name}"
        role, _, parameter = name.partition(".")
        if modules := outline_modules(family).get(role):
            return f"{modules[0].rpartition('.')[2]}.{parameter}"
        return self._parent + name

    def _compare_shape(self, weight: StoredWeight, formula: str, scope: FormulaScope) -> None:
        result = self._result
        expected = (None,) * len(weight.shape) if formula == ANY_SHAPE else scope.shape(formula)
        if _fits(weight.shape, expected):
            if None in expected:
                result.unchecked["whose shape the config does not decide"].append(weight.name)
            else:
                result.checked += 1
        elif any(_fits(weight.shape, other.shape(formula)) for other in self._substitutions(formula, scope)):
            result.unchecked["whose shape the config does not decide"].append(weight.name)
        else:
            sizes = ", ".join(" or ".join(map(str, sorted(sizes))) if sizes else "any" for sizes in expected)
            given = {key: scope.setting(key) for key in keys_in(formula)}
            reasons = ", ".join(f"{key} = {value}" for key, value in given.items() if type(value) is int)
            detail = f"It is {list(weight.shape)}, and the config calls for [{sizes}]"
            result.misshapen[weight.name] = f"{detail}: {reasons}." if reasons else f"{detail}."

    def _substitutions(self, formula: str, scope: FormulaScope) -> Iterator[FormulaScope]:
        """A release's own code may give some layers a narrower key than transformers reads, such as `swa_head_dim`."""
        if scope.layer is None:
            return
        narrower = {
            key: value for key, value in _sizes_in(self._settings, scope.layer) if key not in self._skeleton.keys_in_use
        }
        options = {}
        for key in keys_in(formula):
            words = set(key.split("_"))
            values = {value for other, value in narrower.items() if words <= set(re.split(r"[_.]", other))}
            if values:
                options[key] = [scope.setting(key), *values]
        if options:
            for values_by_key in islice(product(*options.values()), _MOST_SUBSTITUTIONS):
                changes = {key: value for key, value in zip(options, values_by_key, strict=True) if value is not None}
                yield scope.with_settings(changes)


def _marks(part: TensorGroup) -> list[str]:
    """The tensors that show a part to be there. A linear's bias does not, since a quantizer may have added it."""
    return [name for name in part.tensors if not name.endswith(".bias") or name.endswith("gate.bias")]


def _need(part: TensorGroup, is_there: bool | None, scope: FormulaScope) -> str | None:
    """Returns why a part must be there, or None if it need not."""
    if is_there:
        return "Every model of this family has it." if part.when == "True" else f"The config calls for it: {part.when}."
    if part.name in scope.tensors or (part.beside and scope.holds(part.beside)):
        return "The tensors beside it call for it."
    return None


def _fits(shape: tuple[int, ...], expected: tuple[Sizes, ...]) -> bool:
    """Releases differ in dimensions of 1, such as a convolution's, and the loaders allow for that."""
    if len(shape) != len(expected):
        if None in expected:
            return True
        shape = tuple(size for size in shape if size != 1)
        expected = tuple(sizes for sizes in expected if sizes != {1})
    if len(shape) != len(expected):
        return False
    return all(sizes is None or size in sizes for size, sizes in zip(shape, expected, strict=True))


def _sizes_in(settings: Mapping[str, Any], layer: int, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in settings.items():
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        if type(value) is int:
            yield prefix + key, value
        elif isinstance(value, dict) and not prefix and not key.startswith(("vision", "audio", "quantization")):
            yield from _sizes_in(value, layer, f"{key}.")
