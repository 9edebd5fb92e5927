"""Writes a skeleton as a file of `known/`."""

import json
from collections.abc import Iterator
from typing import Any

from moeconv.models.skeleton.formulas import tidy
from moeconv.models.skeleton.skeleton import Skeleton, TensorGroup

_HEADING = "# Generated from transformers. Changes belong in ../amendments.toml."


def as_toml(skeleton: Skeleton) -> str:
    entries: dict[str, Any] = {
        "layers_in_memory": skeleton.layers_in_memory,
        "never_longer": skeleton.never_longer,
        "never_shorter": skeleton.never_shorter,
        "keys.optional": skeleton.keys.optional,
    }
    tables: dict[str, dict[str, Any]] = {
        "keys.aliases": skeleton.keys.aliases,
        "keys.choices": skeleton.keys.choices,
        "spellings": skeleton.spellings,
    }
    for table, values in tables.items():
        entries |= {f"{table}.{_key(key)}": value for key, value in values.items()}
    lines = [_HEADING, *(f"{key} = {json.dumps(value)}" for key, value in entries.items() if value)]
    for table, parts in (("outer", skeleton.outer), ("layer", skeleton.layer)):
        lines += (line for part in parts for line in _part(table, part))
    return "\n".join(lines) + "\n"


def _part(table: str, part: TensorGroup) -> Iterator[str]:
    yield f"\n[[{table}]]"
    for key, condition in (("when", part.when), ("beside", part.beside)):
        if condition:
            yield f"{key} = {json.dumps(tidy(condition))}"
    for name, shape in part.tensors.items():
        yield f"tensors.{json.dumps(name)} = {json.dumps(tidy(f'[{shape}]')[1:-1])}"


def _key(key: str) -> str:
    return key if key.isidentifier() else json.dumps(key)
