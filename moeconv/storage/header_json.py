"""Parses a safetensors header's JSON as strictly as the safetensors library, which is what the engines load with.

Python's own reader also takes UTF-16, a byte order mark, NaN, lone surrogates and numbers of any size, and it drops
all but the last of a repeated key. Here each of those raises `ValueError`, or stays visible.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

_LIBRARY_DEPTH = 127  # of nested objects and arrays
_WORD_DIGITS = 20  # no 64-bit integer has more


@dataclass(frozen=True, slots=True)
class JsonObject:
    """An object's members in order, repeated keys included."""

    members: list[tuple[str, Any]]


def parse_header_json(data: bytes) -> Any:
    """Objects come back as `JsonObject`. Give `check_value` the parts that are not otherwise looked at."""
    return json.loads(
        data.decode("utf-8"),
        object_pairs_hook=JsonObject,
        parse_int=_integer,
        parse_float=_finite,
        parse_constant=_finite,
    )


def check_value(value: Any, depth: int) -> None:
    """Raises for a lone surrogate or for deep nesting. `depth` counts the objects and arrays around `value`."""
    if isinstance(value, str):
        value.encode("utf-8")
    elif isinstance(value, JsonObject):
        check_value([part for member in value.members for part in member], depth)
    elif isinstance(value, list):
        if depth >= _LIBRARY_DEPTH:
            raise ValueError("it nests too deep")
        for item in value:
            check_value(item, depth + 1)


def _integer(text: str) -> int | float:
    if text == "-0" or len(text) > _WORD_DIGITS:  # the library reads these as floats
        return _finite(text)
    return int(text)


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
