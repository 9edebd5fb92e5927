"""Matches the regular expressions of an untrusted config against the names of modules."""

import regex

from moeconv.errors import Malformed
from moeconv.storage.checkpoint import CONFIG

_SECONDS_PER_MATCH = 0.2
_LONGEST_PATTERN = 10_000
_MOST_REPEATS = 3  # counted repetitions, such as `x{5}`, in one pattern
_LARGE_REPEAT = regex.compile(r"\{[\d, ]*\d{3}")


def matches_pattern(pattern: str, name: str, anywhere: bool = False) -> bool:
    """Whether it matches the start of the name, or else `anywhere` in it. Raises `Malformed` if it cannot be used."""
    # A large repeat count takes memory to compile, before any timeout applies.
    if len(pattern) > _LONGEST_PATTERN or pattern.count("{") > _MOST_REPEATS or _LARGE_REPEAT.search(pattern):
        raise Malformed("over-limit", CONFIG, f"A pattern in {CONFIG} is too long, or repeats too often.")
    try:
        return (regex.search if anywhere else regex.match)(pattern, name, timeout=_SECONDS_PER_MATCH) is not None
    except (regex.error, TimeoutError, RecursionError) as error:
        raise Malformed("config-invalid", CONFIG, f"A pattern in {CONFIG} cannot be used: {error}.") from error
