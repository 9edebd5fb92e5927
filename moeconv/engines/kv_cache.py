"""What the engines do with a quantized KV cache, by the tables in `kv_cache.toml`."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from moeconv import schema
from moeconv.models.dialects.dialect import Config
from moeconv.models.dialects.kv_cache import FP8, declared_cache
from moeconv.models.globs import matches
from moeconv.models.kv_cache import CachedAttention

# What becomes of stored scales. A cache whose scales are ignored works, under scales of 1.
Fate = Literal["loads", "ignores", "fails", "misapplies", "unknown"]


@dataclass(frozen=True)
class ScaleRule:
    """The globs match "<dialect> <the name of the keys' scale>". Each family's loader has its own ways."""

    families: tuple[str, ...]
    loads: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()
    fails: tuple[str, ...] = ()


@dataclass(frozen=True)
class CacheRules:
    """One engine's table."""

    flag: str = ""  # asks for an FP8 cache, whatever the config says
    told_by: dict[str, str] = field(default_factory=dict)  # by `quant_method`, the key that makes the flag needless
    not_told_of_latents: tuple[str, ...] = ()  # the methods under which that holds only for ordinary attention
    refuses: tuple[str, ...] = ()  # globs of "<family> <dialect> <kind of cache>"
    needs_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by dialect, in `kv_cache_scheme`
    # Some of its attention back ends write a latent without its scale, and read it with that scale.
    misapplies_latent_scales: bool = False
    scales: tuple[ScaleRule, ...] = ()

    def flags(self, config: Config, attention: list[CachedAttention]) -> list[str]:
        """What the serve command needs for the engine to use the FP8 cache that this config declares."""
        if declared_cache(config) != FP8:
            return []
        method = str(config.get("quant_method")).lower()
        may_be_latent = not attention or any(module.is_latent for module in attention)
        if config.get(self.told_by.get(method, "")) and not (may_be_latent and method in self.not_told_of_latents):
            return []
        return self.flag.split()

    def refuses_cache(self, family: str, dialect: str, kind: str) -> bool:
        return matches(f"{family} {dialect} {kind}", self.refuses)

    def fate(self, family: str, dialect: str, spelling: str, is_latent: bool) -> Fate:
        label = f"{dialect} {spelling.format('k')}"
        for rule in self.scales:
            if family not in rule.families:
                continue
            if matches(label, rule.loads):
                return "misapplies" if is_latent and self.misapplies_latent_scales else "loads"
            if matches(label, rule.ignores):
                return "ignores"
            if matches(label, rule.fails):
                return "fails"
        return "unknown"


@cache
def cache_rules(engine: str) -> CacheRules:
    path = Path(__file__).with_suffix(".toml")
    return schema.build(CacheRules, schema.read_toml(path).get(engine, {}), f"{path}: {engine}.")
