"""Reads a family that is newer than the files of `known/` from transformers, if that is installed and has it."""

import importlib.util
from collections.abc import Iterable
from typing import Any

from moeconv import schema
from moeconv.models.families.family import Family


def family_from_transformers(raw_config: dict[str, Any], weight_names: Iterable[str]) -> Family | None:
    """Returns None unless every fact could be read, so that the family is then unknown and nothing is guessed."""
    model_type = raw_config.get("model_type")
    if not isinstance(model_type, str) or importlib.util.find_spec("transformers") is None:
        return None
    try:
        from transformers import CONFIG_MAPPING

        if model_type not in CONFIG_MAPPING:
            return None
        from moeconv.models.families.introspection.description import describe  # this imports torch

        table = describe(raw_config, weight_names)
        return schema.build(Family, table | {"name": model_type, "is_introspected": True}, "")
    except Exception:  # a model that we have never seen can fail in any way
        return None
