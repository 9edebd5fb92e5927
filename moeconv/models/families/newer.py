"""Reads a family that is newer than the files of `known/` from transformers, if that is installed and has it."""

import importlib.util
import math
import re
from typing import Any

from moeconv import schema
from moeconv.models.families.family import Family
from moeconv.models.families.structure import Shapes

# The keys of a config that give a number of modules.
_DEPTH_KEY = re.compile(r"layers$|depths?$|blocks$")
# Introspection doubles one size at a time, and a stack of experts has two halves.
_LARGEST_SHARE_OF_CHECKPOINT = 4


def family_from_transformers(raw_config: dict[str, Any], shapes: Shapes) -> Family | None:
    """Returns None unless every fact could be read, so that the family is then unknown and nothing is guessed.

    The config is untrusted, so no model is built that is far larger than these weights.
    """
    model_type = raw_config.get("model_type")
    has_experts = any("expert" in name or "moe" in name for name in shapes)
    if not isinstance(model_type, str) or not has_experts or _greatest_depth(raw_config) > len(shapes):
        return None
    if importlib.util.find_spec("transformers") is None:
        return None
    try:
        return _introspect(model_type, raw_config, shapes)
    except Exception:  # a model that we have never seen can fail in any way
        return None


def _introspect(model_type: str, raw_config: dict[str, Any], shapes: Shapes) -> Family | None:
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        return None
    from torch.nn.modules.module import register_module_parameter_registration_hook

    from moeconv.models.families.introspection import NotUnderstood
    from moeconv.models.families.introspection.description import describe

    largest = _LARGEST_SHARE_OF_CHECKPOINT * sum(map(math.prod, shapes.values()))

    def refuse_huge(_module: Any, name: str, parameter: Any) -> None:
        if parameter.numel() > largest:
            raise NotUnderstood(f"its config makes {name} larger than the whole checkpoint")

    with register_module_parameter_registration_hook(refuse_huge):
        table = describe(raw_config, shapes)
    return schema.build(Family, table | {"name": model_type, "is_introspected": True}, "")


def _greatest_depth(value: Any, key: str = "") -> int:
    if isinstance(value, dict):
        return max((_greatest_depth(item, name) for name, item in value.items()), default=0)
    if isinstance(value, list):
        return max((_greatest_depth(item, key) for item in value), default=0)
    return value if isinstance(value, int) and _DEPTH_KEY.search(key) else 0
