"""Builds frozen dataclasses from TOML or JSON tables, with errors that point to the entry."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from moeconv.errors import MoeconvError

T = TypeVar("T")
_KINDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MoeconvError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise MoeconvError(f"{path} is not TOML in UTF-8: {error}. Correct it and try again.") from error


def choose(name: str, known: Iterable[str], what: str) -> str:
    """The known name that `name` spells, whatever its letter case and dashes."""
    spellings = {option.lower().replace("_", "-"): option for option in known}
    typed = name.strip().lower().replace("_", "-")
    if typed in spellings:
        return spellings[typed]
    close = difflib.get_close_matches(typed, spellings, n=1)
    guess = f" Did you mean {spellings[close[0]]}?" if close else ""
    raise MoeconvError(f"{what} {name!r} is unknown.{guess} Choose from: {', '.join(spellings.values())}.")


def lower_keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise MoeconvError(f"{where.rstrip('.: ')} gives a key twice, in different letter case. Remove one.")
    return lowered


def inherit(tables: Mapping[str, dict[str, Any]], name: str) -> dict[str, Any]:
    """The table `name`, laid over the one that its `extends` names."""
    table = dict(tables[name])
    if (parent := table.pop("extends", None)) is None:
        return table
    others = {key: value for key, value in tables.items() if key != name}
    return inherit(others, choose(str(parent), others, f"{name}.extends:")) | table


def build(kind: type[T], table: object, where: str, hidden: tuple[str, ...] = ()) -> T:
    """An instance of the dataclass `kind`. `where` leads each error, and ends in a separator."""
    if not isinstance(table, dict):
        raise MoeconvError(f"{where.rstrip('.: ')} must be a table, not {table!r}.")
    hints = {name: hint for name, hint in get_type_hints(kind).items() if name not in hidden}
    values = {}
    for key, value in table.items():
        name = choose(key, hints, f"{where.rstrip('.: ')}: the key")
        if name in values:
            raise MoeconvError(f"{where}{name} is given twice. Remove one.")
        values[name] = _value(hints[name], value, where + name)
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise MoeconvError(f"{where}{field.name} is missing. Add it.")
    return kind(**values)


def _value(hint: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return value
    if origin in (UnionType, Union):  # always `X | None`
        return None if value is None else _value(arguments[0], value, where)
    if origin is Literal:
        return choose(str(value), arguments, f"{where}:")
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, f"{where}.")
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_value(arguments[0], item, f"{where}[{at}]") for at, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _value(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if type(value) is hint or (hint is float and type(value) is int):
        return hint(value)
    wanted = _KINDS.get(hint, "a list" if origin in (tuple, list) else "a table")
    raise MoeconvError(f"{where} must be {wanted}, not {value!r}.")


_PACKAGE = Path(__file__).parent


def data_files(folder: str) -> dict[str, Path]:
    """The TOML files of a data folder, by stem."""
    root = _PACKAGE if (_PACKAGE / folder).is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.toml"))}
