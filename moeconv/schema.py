"""Reads TOML or JSON tables into frozen dataclasses, with errors that point to the entry.

msgspec checks the types and builds the objects. This module adds what a hand-written file needs: keys and choices in
any letter case, with dashes or underscores, a suggestion for a misspelt one, and errors in plain words.
"""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
import tomli_w

from moeconv.errors import MoeconvError

T = TypeVar("T")
Name = TypeVar("Name", bound=str)

_PACKAGE = Path(__file__).parent
_TYPES_IN_WORDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
    "null": "empty",
}
# msgspec gives the place and the cause of an error only as text.
_WRONG_TYPE = re.compile(r"Expected `(?P<expected>[^`]+?)(?: \| null)?`, got `(?P<found>[^`]+)`")
_MISSING_KEY = re.compile(r"Object missing required field `(?P<key>\w+)`")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, with or without a byte order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MoeconvError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise MoeconvError(f"{path} is not TOML in UTF-8: {error}. Correct it and try again.") from error


def to_toml(table: Mapping[str, Any]) -> str:
    """Write a table as TOML. TOML has no null, so keys whose value is None are left out at any depth."""
    return tomli_w.dumps(_without_none(table))


def data_files(folder: str) -> dict[str, Path]:
    """Return the TOML files of `formats` or `recipes`, by their names without the suffix."""
    # A wheel has these folders inside the package, and a checkout has them beside it.
    root = _PACKAGE if (_PACKAGE / folder).is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.toml"))}


def choose(name: str, known: Iterable[Name], what: str) -> Name:
    """Return the known name that equals `name`, ignoring letter case and treating dashes as underscores.

    `what` begins the error for an unknown name, as in "The format".
    """
    by_plain_name = {_plain(option): option for option in known}
    typed = _plain(name)
    if typed in by_plain_name:
        return by_plain_name[typed]
    message = f"{what} {name!r} is unknown."
    close = difflib.get_close_matches(typed, by_plain_name, n=1)
    if close:
        message += f" Did you mean {by_plain_name[close[0]]}?"
    raise MoeconvError(f"{message} Choose from: {', '.join(by_plain_name.values())}.")


def lower_keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the table with its own keys in lower case. Nested tables are not changed."""
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise MoeconvError(f"{where.rstrip('.: ')} gives a key twice, in different letter case. Remove one.")
    return lowered


def inherit(tables: Mapping[str, dict[str, Any]], name: str) -> dict[str, Any]:
    """Return the table `name`, laid over the table that its key `extends` names, and so on upwards."""
    table = dict(tables[name])
    parent = table.pop("extends", None)
    if parent is None:
        return table
    others = {key: value for key, value in tables.items() if key != name}  # A cycle then ends in an unknown name.
    return inherit(others, choose(str(parent), others, f"{name}.extends:")) | table


def build(kind: type[T], table: object, where: str, hidden: tuple[str, ...] = ()) -> T:
    """Build the dataclass `kind` from a table.

    `where` begins each error and ends in a separator, as in "recipe.toml: " or "families.toml: qwen.". `hidden` names
    the fields that a file may not set.
    """
    if not isinstance(table, dict):
        raise MoeconvError(f"{where.rstrip('.: ')} must be a table, not {table!r}.")
    return _convert(kind, _with_exact_keys(kind, table, where, hidden), where)


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _without_none(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_none(item) for item in value]
    return value


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


def _with_exact_keys(kind: Any, table: dict[str, Any], where: str, hidden: tuple[str, ...] = ()) -> dict[str, Any]:
    types = {name: hint for name, hint in _field_types(kind).items() if name not in hidden}
    exact = {}
    for key, value in table.items():
        name = key if key in types else choose(key, types, f"{where.rstrip('.: ')}: the key")
        if name in exact:
            raise MoeconvError(f"{where}{name} is given twice. Remove one.")
        exact[name] = _with_exact_names(types[name], value, where + name)
    return exact


def _with_exact_names(hint: Any, value: Any, where: str) -> Any:
    """Rewrite the keys and the choices in `value` exactly as the type `hint` has them."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (UnionType, Union) and value is not None:
        options = [argument for argument in arguments if argument is not NoneType]
        return _with_exact_names(options[0], value, where) if len(options) == 1 else value
    if origin is Literal and isinstance(arguments[0], str):
        return choose(str(value), arguments, f"{where}:")
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return _with_exact_keys(hint, value, f"{where}.")
    if origin in (list, tuple) and isinstance(value, list):
        return [_with_exact_names(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        # msgspec's errors leave out a dict's key, so each entry is converted on its own.
        entries = {}
        for key, item in value.items():
            exact_key = _with_exact_names(arguments[0], key, where)
            if exact_key in entries:
                raise MoeconvError(f"{where}.{exact_key} is given twice. Remove one.")
            exact_item = _with_exact_names(arguments[1], item, f"{where}.{key}")
            entries[exact_key] = _convert(arguments[1], exact_item, f"{where}.{key}.")
        return entries
    return value


def _convert(kind: type[T], value: Any, where: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise MoeconvError(_in_plain_words(str(error), where)) from error
    except UnicodeEncodeError as error:  # JSON can hold half a surrogate pair, which msgspec cannot describe.
        raise MoeconvError(f"{where.rstrip('.: ')} holds text where something else belongs. Correct it.") from error


def _in_plain_words(error: str, where: str) -> str:
    cause, _, path = error.partition(" - at `$")
    path = path.removesuffix("`")
    entry = where + path[1:] if path.startswith(".") else where.rstrip(".: ") + path

    missing = _MISSING_KEY.fullmatch(cause)
    if missing:
        table = f"{entry}." if path else where
        return f"{table}{missing['key']} is missing. Add it."
    wrong = _WRONG_TYPE.fullmatch(cause)
    if wrong:
        expected = " or ".join(_TYPES_IN_WORDS.get(name, name) for name in wrong["expected"].split(" | "))
        found = _TYPES_IN_WORDS.get(wrong["found"], wrong["found"])
        if (wrong["expected"], wrong["found"]) == ("int", "float"):
            found = "a number with a fraction"
        return f"{entry} must be {expected}, not {found}."
    return f"{entry} is not valid ({cause}). Correct it and try again."
