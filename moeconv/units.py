"""Byte counts as people type and read them."""

import re

from moeconv.errors import MoeconvError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """`200MB` counts in thousands, as the Hub does, and `200MiB` in 1024s."""
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise MoeconvError(f"{size!r} is not a size. Write a positive number and a unit, such as 200MB or 5GB.")


def show_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"
