"""A family under the keys of version 1, which three stored formats use.

A `--family` file may still use them, `moeconv-unpack.json` records them, and an unfinished conversion resumes under a
digest of them. Version 1 called `stacked` "fused", and had a key for each engine fact.
"""

import copy
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from moeconv import schema
from moeconv.models.families.family import Family

Table = dict[str, Any]

_ENGINES = ("vllm", "sglang", "trtllm")
_STACKING_KEYS = ("gate_up", "down", "transposed", "transposed_if_square", "interleaved", "biases")
_NEWER_STACKING_KEYS = ("gate", "flat")
_ROUTING_KEYS = ("scores", "choice_bias", "groups", "renormalize", "scaled", "weighs_input")
_KEYS_BEFORE_STACKING = ("name", "aliases", "transformers_type", "block", "router", "gate", "up", "down")
_KEYS_BEFORE_ROUTING = ("shared", "shared_gate", "latent", "activation")
_KEYS_AFTER_ROUTING = ("norm", "norm_gain", "dense", "attention")


@dataclass(frozen=True)
class _EngineKeys:
    """None means that the key was not given."""

    sglang_fuses_shared_if: dict[str, int] | None = None
    sglang_reads_shared_skip: bool | None = None
    router_quantized_in: tuple[str, ...] | None = None
    vision_quantized_in: tuple[str, ...] | None = None
    fused_in: tuple[str, ...] | None = None  # globs over "<engine> <format> <dialect>"
    also_skip: dict[str, tuple[str, ...]] | None = None
    not_in: tuple[str, ...] | None = None  # globs too


def upgraded(table: Table, inherited: Table, where: str) -> Table:
    """Lay a table that may use keys of version 1 over `inherited`, and return it under today's keys."""
    table = {key.replace("-", "_"): value for key, value in table.items()}
    old_keys = {key.name: table.pop(key.name) for key in fields(_EngineKeys) if key.name in table}
    rules = copy.deepcopy(inherited.get("engines", {}))
    _upgrade_engine_keys(schema.build(_EngineKeys, old_keys, where), rules)
    if "fused" in table:
        table["stacked"] = table.pop("fused")
    if isinstance(table.get("stacked"), dict):
        stacking = {key.lower().replace("-", "_"): value for key, value in table["stacked"].items()}
        rules.setdefault("transformers", {})["only_stacked"] = bool(stacking.pop("needs_fused_names", False))
        table["stacked"] = stacking
    if isinstance(table.get("activation"), str):
        table["activation"] = _activation_table(table["activation"])
    if isinstance(table.get("dense"), str):
        table["dense"] = [table["dense"]]

    own_rules = table.pop("engines", {})
    if not isinstance(own_rules, dict) or not all(isinstance(rule, dict) for rule in own_rules.values()):
        return inherited | table | {"engines": own_rules}  # building the family names the mistake
    for engine, rule in own_rules.items():
        rules.setdefault(engine.lower(), {}).update(rule)
    return inherited | table | {"engines": rules}


def family_record(family: Family) -> Table:
    """The family as `moeconv-unpack.json` stores it. Facts that version 1 lacked appear only where they are set."""
    return _without_nulls(_version_1_table(family) | _newer_facts(family))


@dataclass(frozen=True, repr=False)
class ResumeKey:
    """Its `repr` is the one that `Family` had in version 1, whatever its fields are called now."""

    family: Family

    def __repr__(self) -> str:
        table = _version_1_table(self.family) | _newer_facts(self.family)
        texts = {key: repr(value) for key, value in table.items()}
        texts["routing"] = _call("Routing", {key: repr(value) for key, value in table["routing"].items()})
        if table["fused"] is not None:
            texts["fused"] = _call("Fused", {key: repr(value) for key, value in table["fused"].items()})
        return _call("Family", texts)


def _activation_table(kind: str) -> Table:
    """Version 1 gave only the kind, and its one clamped kind had GPT-OSS's constants."""
    if kind.strip().lower().replace("_", "-") != "clamped-swiglu":
        return {"kind": kind}
    keys = {"alpha": "swiglu_alpha", "limit": "swiglu_limit"}
    return {"kind": kind, "keys": keys, "defaults": {"alpha": 1.702, "beta": 1.0, "limit": 7.0}}


def _upgrade_engine_keys(old: _EngineKeys, rules: dict[str, Table]) -> None:
    for engine in _ENGINES:
        rule = rules.setdefault(engine, {})
        if old.router_quantized_in is not None:
            rule["quantizes_router"] = engine in old.router_quantized_in
        if old.vision_quantized_in is not None:
            rule["quantizes_towers"] = engine in old.vision_quantized_in
        if old.fused_in is not None:
            rule["loads_stacked"] = _patterns_for(engine, old.fused_in)
        if old.not_in is not None:
            refused = _patterns_for(engine, old.not_in)
            rule["refuses"] = [pattern for pattern in refused if pattern != "*"]
            if "*" in refused:
                rule["loads"] = False
            elif rule.get("loads") is False:
                del rule["loads"]
    if old.sglang_fuses_shared_if is not None:
        rules["sglang"]["fuses_shared_expert_if"] = old.sglang_fuses_shared_if
    if old.sglang_reads_shared_skip is not None:
        rules["sglang"]["heeds_skipped_shared_expert"] = old.sglang_reads_shared_skip
    if old.also_skip is not None:
        rules["sglang"]["also_skip"] = {dialect: list(entries) for dialect, entries in old.also_skip.items()}


def _patterns_for(engine: str, patterns: tuple[str, ...]) -> list[str]:
    """Turn globs over "<engine> <format> <dialect>" into this engine's globs over "<format> <dialect>"."""
    own = []
    for pattern in patterns:
        head, _, tail = pattern.partition(" ")
        if fnmatchcase(engine, head) and tail:
            # A star that ends the first word could also match the format.
            own.append(f"* {tail}" if head.endswith("*") and " " not in tail else tail)
        elif fnmatchcase(engine, head) and head.endswith("*"):
            own.append("*")
        elif "*" in head and fnmatchcase(engine, head.partition("*")[0] + "*"):
            own.append(pattern[pattern.index("*") :])
    return own


def _version_1_table(family: Family) -> Table:
    values = asdict(family)
    rules = {engine: family.engines.get(engine, {}) for engine in _ENGINES}
    table = {key: values[key] for key in _KEYS_BEFORE_STACKING}
    table["fused"] = None
    if family.stacked:
        table["fused"] = {key: values["stacked"][key] for key in _STACKING_KEYS}
        table["fused"]["needs_fused_names"] = family.engines.get("transformers", {}).get("only_stacked", False)
        table["fused"]["stays_stacked"] = family.stacked.stays_stacked
        table["fused"] |= {key: values["stacked"][key] for key in _NEWER_STACKING_KEYS if values["stacked"][key]}
    table |= {key: values[key] for key in _KEYS_BEFORE_ROUTING}
    if {key: value for key, value in values["activation"].items() if value} == _activation_table(
        family.activation.kind
    ):
        table["activation"] = family.activation.kind
    table["routing"] = {key: values["routing"][key] for key in _ROUTING_KEYS}
    if family.routing.lookup:
        table["routing"]["lookup"] = family.routing.lookup
    table |= {key: values[key] for key in _KEYS_AFTER_ROUTING}
    if len(family.dense) < 2:
        table["dense"] = family.dense[0] if family.dense else None

    refusing = [f"{engine} *" for engine, rule in rules.items() if rule.get("loads") is False]
    return table | {
        "sglang_fuses_shared_if": rules["sglang"].get("fuses_shared_expert_if"),
        "sglang_reads_shared_skip": rules["sglang"].get("heeds_skipped_shared_expert", True),
        "router_quantized_in": tuple(engine for engine, rule in rules.items() if rule.get("quantizes_router")),
        "vision_quantized_in": tuple(engine for engine, rule in rules.items() if rule.get("quantizes_towers")),
        "fused_in": _version_1_patterns(rules, "loads_stacked"),
        "also_skip": {dialect: tuple(entries) for dialect, entries in rules["sglang"].get("also_skip", {}).items()},
        "not_in": (*refusing, *_version_1_patterns(rules, "refuses")),
    }


def _version_1_patterns(rules: dict[str, Table], key: str) -> tuple[str, ...]:
    patterns = []
    for engine, rule in rules.items():
        for pattern in rule.get(key, ()):
            in_every_engine = all(pattern in other.get(key, ()) for other in rules.values())
            patterns.append(pattern if in_every_engine and pattern.startswith("* ") else f"{engine} {pattern}")
    return tuple(dict.fromkeys(patterns))


def _newer_facts(family: Family) -> Table:
    old_keys = {*_KEYS_BEFORE_STACKING, *_KEYS_BEFORE_ROUTING, *_KEYS_AFTER_ROUTING, "stacked", "routing", "engines"}
    defaults = asdict(Family(family.name))
    values = asdict(replace(family, outline=None, is_from_user=False))  # these change no output
    return {key: value for key, value in values.items() if key not in old_keys and value != defaults[key]}


def _without_nulls(table: Table) -> Table:
    """Tuples become lists too, as they are after a trip through JSON."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return _without_nulls(value)
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return value

    return {key: plain(value) for key, value in table.items() if value is not None}


def _call(name: str, arguments: dict[str, str]) -> str:
    return f"{name}({', '.join(f'{key}={text}' for key, text in arguments.items())})"
