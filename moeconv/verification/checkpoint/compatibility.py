"""Which engine serves a checkpoint on which generation of GPU, at which tensor-parallel sizes."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

from moeconv import schema
from moeconv.kernels.choice import KernelChoice, KernelLimit
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.model import Model
from moeconv.report import Support
from moeconv.verification.checkpoint.findings import Findings

T = TypeVar("T")
GENERATIONS = (80, 89, 90, 100, 120)
TP_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class EngineRules:
    version: str
    least_arch: dict[str, int] = field(default_factory=dict)
    most_arch: dict[str, int] = field(default_factory=dict)
    share_multiple: dict[str, int] = field(default_factory=dict)
    blackwell_share_multiple: dict[str, int] = field(default_factory=dict)
    loads: tuple[str, ...] | None = None
    notes: dict[str, str] = field(default_factory=dict)


@cache
def engine_rules() -> dict[str, EngineRules]:
    path = Path(__file__).with_name("engines.toml")
    return {
        name: schema.build(EngineRules, table, f"{path}: {name}.") for name, table in schema.read_toml(path).items()
    }


class Compatibility:
    def __init__(self, model: Model, supporting: list[str]) -> None:
        self._model, self._supporting = model, supporting
        # Each kind of MLP once: its spelling and intermediate size, and a module that has them.
        self._widths: dict[tuple[StorageScheme | None, int, bool], str] = {}
        for mlp in (mlp for layer in model.layers for mlp in layer.mlps):
            scheme = model.stored(mlp).of("up", range(1))[0].scheme
            self._widths.setdefault((scheme, mlp.intermediate, mlp.role == "routed"), mlp.module)
        self._spellings = list(dict.fromkeys(weight.scheme for weight in model.weights.values() if weight.scheme))

    def table(self, findings: Findings) -> list[Support]:
        rows = []
        for engine, rules in engine_rules().items():
            for arch in GENERATIONS:
                sizes = [size for size in TP_SIZES if not self.split_limit(engine, arch, size)]
                note = self.limit(engine, arch) or ", ".join(dict.fromkeys(findings.stopping(engine)))
                loads = not note and bool(sizes)
                rows.append(
                    Support(engine, rules.version, f"sm{arch}", loads, sizes * loads, self._kernels(arch), note)
                )
        return rows

    def limit(self, engine: str, arch: int | None = None) -> str | None:
        """Why the engine cannot serve these formats at all, or on that architecture."""
        rules = engine_rules()[engine]
        if rules.loads is None and engine not in self._supporting:
            return "does not load this format and dialect for this model"
        for each in self._spellings:
            # transformers has no mapping from per-expert names for a family that is released fused.
            unmapped = self._model.family.stacked is not None and self._model.family.stacked.needs_fused_names
            if rules.loads is not None and not each.stacked and (_key(each) not in rules.loads or unmapped):
                return (
                    not unmapped and rules.notes.get(_key(each))
                ) or "raises, or loads wrong weights; use `moeconv dequantize`"
            if arch and arch < (least := _rule(rules.least_arch, each, 0)):
                return f"needs sm{least} or later for {each.format_name}"
            if arch and arch > _rule(rules.most_arch, each, arch):
                return f"has no {each.format_name} kernel for it"
        return None

    def split_limit(self, engine: str, arch: int | None, ranks: int) -> tuple[str, str] | None:
        """What cannot be split over this many ranks, and why."""
        rules, config = engine_rules()[engine], self._model.config
        heads, shared_heads = config.count("num_attention_heads") or ranks, config.count("num_key_value_heads") or ranks
        if heads % ranks or (shared_heads % ranks and ranks % shared_heads):
            return (
                "config.json",
                f"{heads} attention heads and {shared_heads} key heads do not divide over {ranks} ranks.",
            )
        for (scheme, width, routed), module in self._widths.items():
            multiple = 1
            if scheme and not scheme.stacked:  # stacked experts are padded first
                multiple = _rule(rules.share_multiple, scheme, 1)
                if routed and arch and arch >= 100 and self._model.activation.gated:
                    multiple = _rule(rules.blackwell_share_multiple, scheme, multiple)
                whole = scheme.format.intermediate_multiple
                multiple = max(multiple, whole) if width % whole or not routed else multiple
            if width % (ranks * multiple):
                return (
                    module,
                    f"Its width of {width} over {ranks} ranks is {width / ranks:g}, not a multiple of {multiple}.",
                )
        return None

    def _kernels(self, arch: int) -> list[str]:
        found: list[str] = []
        for stored in {
            each.format: each for each in (self._model.stored(mlp) for _, mlp in self._model.routed)
        }.values():
            try:
                found += (
                    each.id
                    for each in KernelChoice(None, arch).fitting(stored.format, stored.activation, stored.has_biases)
                )
            except KernelLimit:
                continue
        return found


def _key(scheme: StorageScheme) -> str:
    return f"{scheme.format_name} {scheme.dialect}"


def _rule(table: dict[str, T], scheme: StorageScheme, default: T) -> T:
    return table.get(_key(scheme), table.get(scheme.format_name, default))
