"""Compares a checkpoint's config with its source's."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_KEYS_THAT_QUANTIZING_CHANGES = {"quantization_config", "auto_map", "architectures"}
# Saving a model may change these settings without changing its answers.
_INCIDENTAL_KEY = re.compile(
    r"_?name_or_path|.*version|.*dtype|use_cache|.*token_id|.*nextn.*|.*mtp.*|.*implementation.*"
    r"|max_position_embeddings|output_.*"
)


@dataclass(frozen=True)
class ChangedSetting:
    key: str
    value: Any
    source_value: Any


def changed_settings(config: dict[str, Any], source_config: dict[str, Any]) -> Iterator[ChangedSetting]:
    """The settings, at any depth, to which the two configs give different values. An absent or null one is skipped."""
    for key in (config.keys() & source_config.keys()) - _KEYS_THAT_QUANTIZING_CHANGES:
        value = config[key]
        source_value = source_config[key]
        if value is None or source_value is None:
            continue
        if isinstance(value, dict) and isinstance(source_value, dict):
            yield from changed_settings(value, source_value)
        elif not _same_json(value, source_value) and not _INCIDENTAL_KEY.fullmatch(key):
            yield ChangedSetting(key, value, source_value)


def _same_json(first: Any, second: Any) -> bool:
    """Equality of JSON values, except that NaN equals NaN."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same_json, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same_json(first[key], second[key]) for key in first)
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return bool(first == second)
