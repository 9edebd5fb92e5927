"""Matches the regular expressions of an untrusted config against the names of modules."""

from functools import lru_cache

import regex

from moeconv.errors import Malformed
from moeconv.storage.checkpoint import CONFIG

_MOST_PATTERNS = 20_000
_SECONDS_PER_MATCH = 0.2
_LONGEST_PATTERN = 10_000
_MOST_REPEATS = 3  # counted repetitions, such as `x{5}`, in one pattern
_LARGE_REPEAT = regex.compile(r"\{[\d, ]*\d{3}")


def matches_pattern(pattern: str, name: str, anywhere: bool = False) -> bool:
    """Whether it matches the start of the name, or else `anywhere` in it. Raises `Malformed` if it cannot be used."""
    try:
        compiled = _compiled(pattern)
        return (compiled.search if anywhere else compiled.match)(name, timeout=_SECONDS_PER_MATCH) is not None
    except (regex.error, TimeoutError, RecursionError) as error:
        raise Malformed("config-invalid", CONFIG, f"A pattern in {CONFIG} cannot be used: {error}.") from error


def require_few(count: int) -> None:
    """Raises `Malformed` for a config with more patterns than any tool writes."""
    if count > _MOST_PATTERNS:
        raise Malformed("over-limit", CONFIG, f"{CONFIG} lists over {_MOST_PATTERNS:,} patterns, which is the limit.")


# A config may have a pattern for each module, and the library itself remembers only 500.
@lru_cache(maxsize=_MOST_PATTERNS)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    # A large repeat count takes memory to compile, before any timeout applies.
    if len(pattern) > _LONGEST_PATTERN or pattern.count("{") > _MOST_REPEATS or _LARGE_REPEAT.search(pattern):
        raise Malformed("over-limit", CONFIG, f"A pattern in {CONFIG} is too long, or repeats too often.")
    return regex.compile(pattern)
