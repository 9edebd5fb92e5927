"""Finds which config key sets what, by changing a key and building the model again."""

import copy
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from moeconv.models.activation import CONSTANTS, Activation
from moeconv.models.families.activation_rule import ActivationRule
from moeconv.models.families.config import ConfigKeys, ModelConfig, config_levels
from moeconv.models.families.family import Role
from moeconv.models.families.introspection import NotUnderstood
from moeconv.models.families.introspection.building import BuiltModel, build, experts_in
from moeconv.models.families.introspection.functions import is_same_function, layer_activations

Activations = dict[Role, dict[int, Activation]]  # by role, then by layer

_CONSTANT_KEY = re.compile(r"limit|clamp|softcap|situ|swiglu")
_MARK = 3.25  # a value that no config has by chance


def role_of(name: str, layer: Any) -> Role:
    if name in experts_in(layer):
        return "routed"
    return "shared" if "shared" in name else "dense"


def activation_rules(raw_config: dict[str, Any], model: BuiltModel) -> dict[Role, ActivationRule]:
    """Returns a rule for each role, which gives the model's own activation in every layer.

    A clamp that this config leaves off is found too, since each key is tried with a value of its own.
    """
    actual = _activations(model)
    kinds = {role: next(iter(by_layer.values())).kind for role, by_layer in actual.items()}
    keys: dict[Role, dict[str, str]] = {role: {} for role in actual}
    text_config = model.decoder.config
    for key in filter(_CONSTANT_KEY.search, text_config.to_dict()):
        marks = [_MARK + index % 8 / 4 for index in range(len(model.layers))]
        changed = _rebuilt(raw_config, key, _MARK)
        if changed is None:
            changed = _rebuilt(raw_config, key, marks)
        else:
            marks = [_MARK] * len(marks)
        if changed is None:
            continue
        for role, by_layer in _activations(changed).items():
            kind = next(iter(by_layer.values())).kind
            for constant in CONSTANTS[kind]:
                if all(getattr(activation, constant) == marks[index] for index, activation in by_layer.items()):
                    kinds[role] = kind
                    keys[role][constant] = key

    rules = {}
    for role, by_layer in actual.items():
        defaults = {}
        for constant in CONSTANTS[kinds[role]]:
            if constant in keys[role]:
                default = getattr(type(text_config), keys[role][constant], None)
            else:
                default = getattr(next(iter(by_layer.values())), constant)
            if isinstance(default, int | float):
                defaults[constant] = float(default)
        rules[role] = ActivationRule(kinds[role], keys[role], defaults)
        for index, activation in by_layer.items():
            if not is_same_function(rules[role].in_layer(ModelConfig(raw_config), index), activation):
                raise NotUnderstood(f"the activation of layer {index} does not follow from a key of its config")
    return rules


def config_keys(raw_config: dict[str, Any], model: BuiltModel, top_k: int) -> dict[str, list[str]]:
    """Returns the fields of `ConfigKeys` whose defaults would misread this family's config."""
    usual = asdict(ConfigKeys())
    measures: dict[str, Callable[[BuiltModel], int]] = {
        "layers": lambda built: len(built.layers),
        "experts": lambda built: _sizes(built)[0],
        "expert_input": lambda built: _sizes(built)[1],
        "expert_width": lambda built: _sizes(built)[2],
    }
    config = ModelConfig(raw_config)
    if config.count(*usual["top_k"]) != top_k:
        raise NotUnderstood("its config gives the number of experts per token under an unknown key")

    keys = {}
    for setting, measure in measures.items():
        size = measure(model)
        usual_key = next((key for key in usual[setting] if config.get(key) is not None), None)
        if usual_key and config.get(usual_key) == size and (setting in ("layers", "experts")):
            continue  # widths often coincide, and these counts do not
        candidates = [key for key, value in config_levels(raw_config)[0].items() if value == size]
        candidates.sort(key=lambda key: key != usual_key)
        found = next((key for key in candidates if _sets(raw_config, key, size, measure)), None)
        if found is not None and found != usual_key:
            keys[setting] = [found]
        elif usual_key and config.get(usual_key) != size:
            keys[setting] = []
    return keys


def _sets(raw_config: dict[str, Any], key: str, size: int, measure: Callable[[BuiltModel], int]) -> bool:
    changed = _rebuilt(raw_config, key, 2 * size)
    return changed is not None and measure(changed) == 2 * size


def _sizes(model: BuiltModel) -> tuple[int, int, int]:
    """Returns the number of routed experts, the width that they take, and their inner width."""
    experts = next(iter(experts_in(model.layers).values()))
    count, rows, columns = experts.down_proj.shape
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


def _activations(model: BuiltModel) -> Activations:
    activations: Activations = {}
    for index, layer in enumerate(model.layers):
        for name, activation in layer_activations(layer).items():
            activations.setdefault(role_of(name, layer), {})[index] = activation
    return activations


def _rebuilt(raw_config: dict[str, Any], key: str, value: Any) -> BuiltModel | None:
    """Returns the model with one setting changed, or None if transformers rejects that value."""
    changed = copy.deepcopy(raw_config)
    config_levels(changed)[0][key] = value
    try:
        return build(changed)
    except Exception:  # transformers validates a config in many ways
        return None
