"""The errors that moeconv raises on purpose. Each message names the cause and the remedy."""

import importlib
from collections.abc import Iterable
from typing import Any


class MoeconvError(Exception):
    """The input is bad, or this machine cannot do what was asked. Every error that moeconv means to raise is one."""


class GateError(MoeconvError):
    """Quantized weights failed the weight check or the kernel check, so they were not written."""


class Malformed(MoeconvError):
    """A checkpoint is broken, rather than just beyond moeconv. `verify` reports this as a finding.

    Args:
        code: The finding's code.
        names: The tensors or files at fault.
        message: The cause and the remedy.
    """

    def __init__(self, code: str, names: str | list[str], message: str) -> None:
        super().__init__(message)
        self.code = code
        self.names = [names] if isinstance(names, str) else names


def install_hint(extra: str) -> str:
    """Return the end of a sentence that tells how to install an optional extra."""
    return f"run `pip install '.[{extra}]'` in the moeconv checkout"


def require_extra(module: str, extra: str) -> Any:
    """Import and return an optional module, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MoeconvError(f"This needs {module}, which does not import ({error}): {install_hint(extra)}.") from error


def listing(items: Iterable[object], most: int = 3) -> str:
    """Return the first few items and a count of the rest, so that 10,000 experts make one line."""
    names = [str(item) for item in items]
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def require_version(found: object, known: int, file: object) -> None:
    """Refuse a stored file whose version is not the one that this release reads."""
    if type(found) is not int:
        raise MoeconvError(f"{file} gives its version as {found!r:.40}. Write the number {known}, without quotes.")
    if found != known:
        raise MoeconvError(f"{file} has version {found}; this moeconv reads {known}. Upgrade moeconv.")
