"""Which modules each engine quantizes, by its own reading of the config. Every reader differs."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import regex

from moeconv.errors import Malformed
from moeconv.models.dialects.dialect import tables
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.storage.checkpoint import CONFIG

_PATTERN_SECONDS = 0.2
_MOST_PATTERNS = 20_000


@dataclass(frozen=True)
class Entries:
    """A list from the config, with each way of matching a module's name against it."""

    items: frozenset[str]

    @classmethod
    def of(cls, value: Any) -> "Entries":
        return cls(
            frozenset(item for item in value if isinstance(item, str)) if isinstance(value, list) else frozenset()
        )

    def exact(self, name: str) -> bool:
        return name in self.items

    def dotted_run(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return any(run in self.items or f"{run}." in self.items for run in runs)

    def dotted_suffix(self, name: str) -> bool:
        return any(name.split(".", cuts)[-1] in self.items for cuts in range(name.count(".") + 1))

    def substring(self, name: str) -> bool:
        return any(name[at : at + size] in self.items for size in self._lengths for at in range(len(name) - size + 1))

    def glob(self, name: str) -> bool:
        return self.exact(name) or any(fnmatchcase(name, item) for item in self._globs)

    def glob_or_part(self, name: str) -> bool:
        return any(map(self.glob, (name, name.removeprefix("language_model."), *name.split("."))))

    def glob_or_parent(self, name: str) -> bool:
        return any(self.glob(name.rsplit(".", cuts)[0]) for cuts in range(name.count(".") + 1))

    def pattern(self, name: str) -> bool:
        try:
            return any(regex.match(item[3:], name, timeout=_PATTERN_SECONDS) for item in self._patterns)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise Malformed(
                "config-invalid", CONFIG, f"A `re:` pattern in {CONFIG} cannot be used: {error}."
            ) from error

    def child(self, name: str) -> bool:
        """Listing one expert skips them all."""
        return name.endswith("experts") and name in self._expert_parents

    @cached_property
    def _lengths(self) -> set[int]:
        return {len(item) for item in self.items}

    @cached_property
    def _globs(self) -> list[str]:
        return self._bounded([item for item in self.items if set(item) & set("*?[") and not item.startswith("re:")])

    @cached_property
    def _patterns(self) -> list[str]:
        patterns = self._bounded([item for item in self.items if item.startswith("re:")])
        # A large repeat count takes memory to compile, before any timeout applies.
        if any(len(item) > 10_000 or item.count("{") > 3 or regex.search(r"\{[\d, ]*\d{3}", item) for item in patterns):
            raise Malformed("over-limit", CONFIG, f"A `re:` pattern in {CONFIG} is too long, or repeats too often.")
        return patterns

    @cached_property
    def _expert_parents(self) -> set[str]:
        return {item[: item.find("experts") + len("experts")] for item in self.items}

    @staticmethod
    def _bounded(patterns: list[str]) -> list[str]:
        if len(patterns) > _MOST_PATTERNS:
            raise Malformed(
                "over-limit", CONFIG, f"{CONFIG} lists over {_MOST_PATTERNS:,} patterns, which is the limit."
            )
        return patterns


Match = Callable[[Entries, str], bool]


@dataclass(frozen=True)
class Reader:
    keys: tuple[str, ...]  # it takes the first that has entries
    linears: tuple[Match, ...]
    experts: tuple[Match, ...]
    needs_targets: bool = False  # it refuses a module that is neither skipped nor a target
    head: bool = False  # it would quantize lm_head


_NATIVE = ("ignored_layers", "modules_to_not_convert")
_MODELOPT = ("ignore", "exclude_modules")
_LOOSE = (Entries.substring, Entries.glob)
_SGLANG = Reader(_NATIVE, (Entries.dotted_run,), (Entries.dotted_run, Entries.child))
_TRT = (Entries.glob_or_parent, Entries.pattern)
_VLLM_CT, _SGLANG_CT = (Entries.exact, Entries.pattern), (Entries.dotted_suffix, Entries.pattern)
# By engine, then `quant_method` or dialect, or that with the format.
READERS = {
    "vllm fp8": Reader(_NATIVE, (Entries.exact,), (Entries.child,)),
    "vllm mxfp8": Reader(_NATIVE[:1], _LOOSE, (*_LOOSE, Entries.child), head=True),
    "vllm modelopt": Reader(_MODELOPT, _LOOSE, (*_LOOSE, Entries.child), head=True),
    "vllm compressed-tensors": Reader(("ignore",), _VLLM_CT, _VLLM_CT),
    "sglang fp8": _SGLANG,
    "sglang mxfp8": _SGLANG,
    "sglang modelopt mxfp8": Reader(_MODELOPT, _SGLANG.linears, _SGLANG.experts),
    "sglang modelopt": Reader(
        _MODELOPT, (Entries.dotted_run, Entries.glob_or_part), (Entries.glob_or_part,), head=True
    ),
    "sglang compressed-tensors": Reader(("ignore",), _SGLANG_CT, _SGLANG_CT, needs_targets=True),
    "trtllm fp8": Reader(_NATIVE[1:], _TRT, _TRT),
    "trtllm mxfp8": Reader(_NATIVE, _TRT, _TRT),
    "trtllm modelopt": Reader(_MODELOPT, _TRT, _TRT),
}


class Reading:
    """One engine's view of one config."""

    def __init__(self, engine: str, quantization: QuantizationConfig) -> None:
        config, dialect, main = quantization.config, quantization.dialect, quantization.schemes[0]
        method = str(config.get("quant_method")).lower() if dialect.name == "native" else dialect.name
        if dialect.name == "native" and main.reads_skip_list:  # `fp8` with blocks of 1x32 is MXFP8
            method = main.config["quant_method"]
        self.reader = READERS.get(f"{engine} {method} {main.format_name}") or READERS.get(f"{engine} {method}")
        self._skip = Entries.of(
            next((config[key] for key in self.reader.keys if config.get(key)), None) if self.reader else None
        )
        groups = tables(config.get("config_groups")) if dialect.name == "compressed-tensors" else []
        self._targets = [Entries.of(group.get("targets")) for group in groups]
        layers = config.get("quantized_layers") if str(config.get("quant_algo")).upper() == "MIXED_PRECISION" else None
        self.untargeted: list[str] = []
        self._listed = Entries.of(list(layers)) if isinstance(layers, dict) else None

    def quantizes(self, name: str, fused_name: str | None = None, first_expert: str | None = None) -> bool:
        """`first_expert` is one projection's module, given when `name` is a layer's routed experts."""
        if self.reader is None:  # `mxfp4` reads no list
            return first_expert is not None
        # compressed-tensors looks experts up by their projections.
        names = [first_expert if self._targets and first_expert else name, *filter(None, [fused_name])]
        matches = self.reader.experts if first_expert else self.reader.linears
        if any(match(self._skip, each) for match in matches for each in names):
            return False
        if self._listed is not None:
            return self._listed.child(name) or any(map(self._listed.exact, names))
        classes = {"Linear", "FusedMoE", "RoutedExperts"} if first_expert else {"Linear"}
        targeted = not self._targets or any(
            targets.items & classes or any(targets.dotted_suffix(each) or targets.pattern(each) for each in names)
            for targets in self._targets
        )
        if not targeted:
            self.untargeted.append(name)
        return targeted
