"""Writes what introspection found into a file of `known/`, and keeps the lines that were written by hand."""

import json
import re
import tomllib
from dataclasses import asdict
from typing import Any

from moeconv import schema
from moeconv.models.families.family import Family, Outline, Stacking
from moeconv.models.families.registry import KNOWN

Table = dict[str, Any]

_BEGIN = "# Generated from transformers. A key that is set below the end of this part replaces the generated one."
_END = "# End of the generated part."
# Each key of these tables has a line of its own, so that a line by hand replaces only that key.
_SPLIT_TABLES = ("outline", "config_keys", "engines")


def hand_written(text: str) -> str:
    return text.rpartition(_END)[2].strip("\n")


def updated(text: str, found: Table) -> str:
    """Returns a family's file with a new generated part."""
    by_hand = hand_written(text)
    own = tomllib.loads(by_hand)
    inherited = _inherited(own)
    inherited.pop("aliases", None)
    lines = [_BEGIN]
    for key, value in found.items():
        if key in _SPLIT_TABLES:
            if key == "engines" and key in inherited:
                continue
            for inner_key, inner_value in _without_defaults(key, value).items():
                if inner_key not in own.get(key, {}):
                    lines.append(f"{key}.{inner_key} = {_toml(inner_value)}")
        elif key not in own and _says_more(key, value, inherited):
            lines.append(f"{key} = {_toml(_without_defaults(key, value))}")
    return "\n".join([*lines, _END, *(["", by_hand] if by_hand else [])]) + "\n"


def _inherited(table: Table) -> Table:
    if "extends" not in table:
        return {}
    parent = schema.read_toml(KNOWN / f"{table['extends']}.toml")
    return _inherited(parent) | {key: value for key, value in parent.items() if key != "extends"}


def _says_more(key: str, value: Any, inherited: Table) -> bool:
    before = schema.build(Family, inherited | {"name": ""}, "")
    after = schema.build(Family, inherited | {"name": "", key: value}, "")
    if key == "attention":
        # A tiny model shows one form of attention, and the usual table covers the others that a config may choose.
        return not all(any(set(group) <= set(usual) for usual in before.attention) for group in after.attention)
    if key == "routing" and key in inherited:
        return after.routing.choice_bias != before.routing.choice_bias
    return after != before


def _without_defaults(key: str, value: Any) -> Any:
    if key not in ("stacked", "outline"):
        return value
    defaults = asdict(Stacking() if key == "stacked" else Outline())
    return {name: item for name, item in value.items() if item != defaults[name] and item != []}


def _toml(value: Any) -> str:
    """Writes a value on one line, which TOML's libraries do not do for a table."""
    if not isinstance(value, dict):
        return json.dumps(value)
    entries = []
    for key, item in value.items():
        name = key if re.fullmatch(r"\w+", key) else json.dumps(key)
        entries.append(f"{name} = {_toml(item)}")
    return f"{{ {', '.join(entries)} }}" if entries else "{}"
