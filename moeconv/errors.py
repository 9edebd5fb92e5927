"""The errors that moeconv raises on purpose. Each message names the cause and the remedy."""

import importlib
from collections.abc import Iterable
from typing import Any


class MoeconvError(Exception):
    """Bad input, or a machine that cannot do what was asked."""


class GateError(MoeconvError):
    """Quantized weights failed a check, so they were not written."""


class Malformed(MoeconvError):
    """A checkpoint that is broken, rather than just beyond moeconv. `verify` reports it under `code`."""

    def __init__(self, code: str, names: str | list[str], message: str) -> None:
        super().__init__(message)
        self.code, self.names = code, [names] if isinstance(names, str) else names


def install_hint(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in the moeconv checkout"


def require_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MoeconvError(f"This needs {module}, which does not import ({error}): {install_hint(extra)}.") from error


def listing(items: Iterable[object], most: int = 3) -> str:
    """The first few items and a count of the rest, so that 10,000 experts make one line."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require_version(found: object, known: int, file: object) -> None:
    if type(found) is not int:
        raise MoeconvError(f"{file} gives its version as {found!r:.40}. Write the number {known}, without quotes.")
    if found != known:
        raise MoeconvError(f"{file} has version {found}; this moeconv reads {known}. Upgrade moeconv.")
