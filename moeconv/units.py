"""Byte counts as people type and read them."""

import re

from moeconv.errors import MoeconvError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    """Return a positive number of bytes. `200MB` counts in thousands, as the Hub does, and `200MiB` in 1024s."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = int(float(number) * base ** _POWERS[prefix])
        if count > 0:
            return count
    raise MoeconvError(f"{size!r} is not a size. Write a positive number and a unit, such as 200MB or 5GB.")


def show_size(count: float) -> str:
    """Return a number of bytes as text, in the largest decimal unit that fits."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"
