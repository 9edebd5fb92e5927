"""A list of module names and patterns from a config, with every way in which an engine matches a name against it."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from moeconv.models.dialects.patterns import matches_pattern, require_few

_REGEX_PREFIX = "re:"


@dataclass(frozen=True)
class NameList:
    entries: frozenset[str]

    @classmethod
    def of(cls, value: Any) -> "NameList":
        """Takes the strings of an untrusted list, and ignores anything else."""
        if not isinstance(value, list):
            return cls(frozenset())
        return cls(frozenset(entry for entry in value if isinstance(entry, str)))

    def exact(self, name: str) -> bool:
        return name in self.entries

    def dotted_run(self, name: str) -> bool:
        """An entry equals any run of the name's dotted parts, with or without a dot after it."""
        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return any(run in self.entries or f"{run}." in self.entries for run in runs)

    def dotted_suffix(self, name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[start:]) in self.entries for start in range(len(parts)))

    def substring(self, name: str) -> bool:
        # The list may have thousands of entries, but they have few different lengths.
        pieces = (name[start : start + size] for size in self._lengths for start in range(len(name) - size + 1))
        return any(piece in self.entries for piece in pieces)

    def glob(self, name: str) -> bool:
        return self.exact(name) or any(fnmatchcase(name, glob) for glob in self._globs)

    def glob_or_part(self, name: str) -> bool:
        """A glob matches the name, the name without its multimodal prefix, or one of its dotted parts."""
        candidates = (name, name.removeprefix("language_model."), *name.split("."))
        return any(self.glob(candidate) for candidate in candidates)

    def glob_or_parent(self, name: str) -> bool:
        parts = name.split(".")
        return any(self.glob(".".join(parts[:stop])) for stop in range(len(parts), 0, -1))

    def regular_expression(self, name: str) -> bool:
        """An entry that begins with `re:` matches the start of the name."""
        return any(matches_pattern(pattern, name) for pattern in self._patterns)

    def any_expert(self, name: str) -> bool:
        """An entry names one of these routed experts, which counts for all of them."""
        return name.endswith("experts") and name in self._expert_modules

    @cached_property
    def _lengths(self) -> set[int]:
        return {len(entry) for entry in self.entries}

    @cached_property
    def _globs(self) -> list[str]:
        plain = (entry for entry in self.entries if not entry.startswith(_REGEX_PREFIX))
        globs = [entry for entry in plain if any(wildcard in entry for wildcard in "*?[")]
        require_few(len(globs))
        return globs

    @cached_property
    def _patterns(self) -> list[str]:
        patterns = [entry.removeprefix(_REGEX_PREFIX) for entry in self.entries if entry.startswith(_REGEX_PREFIX)]
        require_few(len(patterns))
        return patterns

    @cached_property
    def _expert_modules(self) -> set[str]:
        return {entry.partition("experts")[0] + "experts" for entry in self.entries if "experts" in entry}


Match = Callable[[NameList, str], bool]
