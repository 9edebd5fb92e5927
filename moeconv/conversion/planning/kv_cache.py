"""Adds the KV cache to a plan: its declaration, its scales, and what the serve commands need for it."""

import json
from dataclasses import dataclass, field, replace

from moeconv.conversion.outcome import INHERITED, MEASURED
from moeconv.conversion.planning.cache_work import CarriedScaleWork, MeasuredScalesWork
from moeconv.conversion.planning.plan import Plan, assemble, in_order
from moeconv.conversion.planning.work import Work
from moeconv.conversion.recipe import UNQUANTIZED
from moeconv.engines.kv_cache import Fate, cache_rules
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.errors import MoeconvError, listing
from moeconv.models.dialects.dialect import Config
from moeconv.models.dialects.kv_cache import (
    CACHE_FORMS,
    FP8,
    FP8_PER_HEAD,
    NVFP4,
    ON_THE_MODULE,
    ON_THE_PROJECTION,
    RELEASE_SPELLINGS,
    cache_form,
    declared_cache,
    in_modelopt_file,
    without_cache,
)
from moeconv.models.dialects.modelopt import QUANT_FILE
from moeconv.models.dialects.registry import DIALECTS, KEY
from moeconv.models.kv_cache import cached_attention, stored_cache
from moeconv.models.model import Model
from moeconv.storage.header import TensorInfo
from moeconv.storage.output import json_bytes

_UNSAFE: tuple[Fate, ...] = ("fails", "misapplies")
_REMEDY = "Leave out --kv-cache, or choose a format that has another dialect and name that with --dialect."


def with_kv_cache(
    plan: Plan, asked: str | None, engine: str | None, max_shard_size: int | str | None, measure: bool = False
) -> Plan:
    """`asked` is the value of --kv-cache, and `measure` says that text will show the keys and values.

    `plan` either lacks the source's cache, or has kept the source's config and with it the cache as it is.
    """
    planner = _Planner(plan, engine)
    if asked is None and planner.is_kept:
        return planner.with_serving(plan, planner.config, INHERITED if planner.source.scales else None)
    kind = planner.choose_kind(asked)
    if kind is None and not planner.is_kept:
        return replace(plan, warnings=[*plan.warnings, *planner.warnings])

    scales = _Scales()
    if kind:
        scales = planner.measured_scales() if measure else planner.carried_scales(kind)
    config = without_cache(planner.config)
    if kind:
        config = planner.form.declarations[kind](config)
    works = in_order([*(work for work in plan.works if work.name not in planner.source_names), *scales.works])
    shards = assemble(plan.model, works, {}, max_shard_size, []).shards
    result = replace(plan, works=works, shards=shards, configs=_with_config(plan, config))
    return planner.with_serving(result, config, scales.origin)


def dropped_cache_warnings(model: Model) -> list[str]:
    """For an output that is not quantized, and so has no config in which to declare a cache."""
    source = stored_cache(model)
    if source.kind is None and not source.scales:
        return []
    what = "KV cache and its scales are" if source.scales else "KV cache is"
    return [f"The source's quantized {what} dropped, so the engines will cache keys and values in 16 bits."]


@dataclass(frozen=True)
class _Scales:
    works: list[Work] = field(default_factory=list)
    origin: str | None = None  # in the report's words


class _Planner:
    def __init__(self, plan: Plan, engine: str | None) -> None:
        self._model = plan.model
        self._dialect = str(plan.dialect)
        self._attention = cached_attention(plan.model)
        targets = [engine] if engine else [name for name in plan.serve_flags if name in DEFAULT_TARGETS]
        self._targets = targets or list(plan.serve_flags)
        self.config: Config = json.loads(plan.configs[plan.model.checkpoint.layout.config])[KEY]
        self.form = cache_form(self._dialect)
        self.source = stored_cache(plan.model)
        self.source_names = {item.tensor.name for item in self.source.tensors}
        self.is_kept = bool(declared_cache(self.config) or self.source_names & plan.shards.tensors.keys())
        self.warnings: list[str] = []

    def choose_kind(self, asked: str | None) -> str | None:
        """Return the kind of cache that the output declares."""
        if asked == UNQUANTIZED:
            return None
        # The native dialect has long stored the scales of an FP8 cache without a declaration.
        kind = asked or self.source.kind or (FP8 if self.source.scales else None)
        if kind is None:
            return None
        if kind not in self.form.declarations:
            if asked:
                raise MoeconvError(f"The {self._dialect} dialect cannot declare a KV cache. {_REMEDY}")
            holders = [f"--dialect {name}" for name, form in CACHE_FORMS.items() if kind in form.declarations]
            self.warnings.append(
                f"The source's KV cache is in {kind}, which the {self._dialect} dialect cannot declare, so it is "
                f"dropped. To have a quantized one, pass {' or '.join([*holders, '--kv-cache fp8'])}."
            )
            return None
        family = self._model.family.name
        if refusing := [name for name in self._targets if cache_rules(name).refuses_cache(family, self._dialect, kind)]:
            reason = f"{_titles(refusing)} refuses this model if the {self._dialect} dialect declares a KV cache"
            if asked:
                raise MoeconvError(f"{reason}. {_REMEDY}")
            self.warnings.append(f"{reason}, so the source's is dropped.")
            return None
        if not asked and self.source.kind is None:
            self.warnings.append(
                "The source has the scales of an FP8 KV cache and declares none. The output declares it, so the "
                "engines use it. Pass --kv-cache bf16 to drop it."
            )
        return kind

    def measured_scales(self) -> _Scales:
        spelling = self._spelling("No KV-cache scales are measured")
        if spelling is None:
            return _Scales()
        shape = DIALECTS[self._dialect].scalar_shape
        works: list[Work] = []
        for attention in self._attention:
            keys, values = (TensorInfo(f"{attention.module}.{spelling.format(part)}", "F32", shape) for part in "kv")
            works.append(MeasuredScalesWork(attention, keys, values))
        return _Scales(works, MEASURED)

    def carried_scales(self, kind: str) -> _Scales:
        source = self.source
        if not source.scales:
            return _Scales()
        # The scales of an NVFP4 cache are those of an FP8 one: the largest value over 448.
        if kind != source.kind and source.kind not in (None, NVFP4):
            self.warnings.append(
                f"The scales of the source's KV cache are dropped, since they are for {source.kind}. "
                "`quantize` with --calibration measures new ones."
            )
            return _Scales()
        spelling: str | None = source.scales[0].spelling
        if spelling not in RELEASE_SPELLINGS:
            spelling = self._spelling("The source's KV-cache scales are dropped")
        if spelling is None:
            return _Scales()

        targets: dict[TensorInfo, list[TensorInfo]] = {}
        for module, scales in source.scales_by_module().items():
            if "k" in scales:  # without one of their own, the values have the keys' scale
                scales.setdefault("v", scales["k"])
            for part, scale in scales.items():
                is_scalar = kind != FP8_PER_HEAD and set(scale.tensor.shape) <= {1}
                shape = DIALECTS[self._dialect].scalar_shape if is_scalar else scale.tensor.shape
                target = TensorInfo(f"{module}.{spelling.format(part)}", scale.tensor.dtype, shape)
                targets.setdefault(scale.tensor, []).append(target)

        # Only vLLM reads a scale for the queries or the probabilities, and each dialect has its own names for them.
        others = [item.tensor for item in source.tensors if not item.parts and "scale" in item.suffix]
        if self._model.quantization and self._model.quantization.dialect.name == self._dialect:
            targets |= {tensor: [TensorInfo(tensor.name, tensor.dtype, tensor.shape)] for tensor in others}
        elif others:
            names = listing(tensor.name for tensor in others)
            self.warnings.append(f"Attention's scales other than those of keys and values are dropped: {names}.")
        return _Scales([CarriedScaleWork(tensor, tuple(places)) for tensor, places in targets.items()], INHERITED)

    def with_serving(self, plan: Plan, config: Config, origin: str | None) -> Plan:
        """Add the flags that the cache needs, and what the report says of it."""
        flags = {
            name: [*flags, *cache_rules(name).flags(config, self._attention)]
            for name, flags in plan.serve_flags.items()
        }
        kind = declared_cache(config)
        return replace(
            plan,
            serve_flags=flags,
            warnings=[*plan.warnings, *self.warnings],
            kv_cache=kind,
            kv_cache_scales=origin if kind else None,
        )

    def _spelling(self, consequence: str) -> str | None:
        """Return the dialect's own name for the scales, or else another that no target engine stumbles over.

        If there is none, a warning that begins with `consequence` says why.
        """
        method = self.config["quant_method"]
        if method in self.form.methods_without_scales:
            self.warnings.append(
                f"{consequence}, since the engines' {method} method takes none. The cache has scales of 1. "
                "Another --dialect can hold them."
            )
            return None
        for spelling in dict.fromkeys([self.form.spelling, ON_THE_MODULE, ON_THE_PROJECTION]):
            fates = self._fates(spelling)
            is_usual = spelling == self.form.spelling
            if not any(fate in _UNSAFE or (fate == "unknown" and not is_usual) for fate in fates.values()):
                self._warn_of_idle_scales(fates)
                return spelling
        fates = self._fates(self.form.spelling)
        unsafe = [name for name, fate in fates.items() if fate in _UNSAFE]
        warning = f"{consequence}, since {_titles(unsafe)} cannot load this model with them. The cache has scales of 1."
        if loading := [name for name, fate in fates.items() if fate == "loads"]:
            warning += f" With --engine {loading[0]}, they are stored."
        self.warnings.append(warning)
        return None

    def _fates(self, spelling: str) -> dict[str, Fate]:
        is_latent = any(attention.is_latent for attention in self._attention)
        family = self._model.family.name
        return {name: cache_rules(name).fate(family, self._dialect, spelling, is_latent) for name in self._targets}

    def _warn_of_idle_scales(self, fates: dict[str, Fate]) -> None:
        if ignoring := [name for name, fate in fates.items() if fate == "ignores"]:
            self.warnings.append(
                f"This model's KV-cache scales are not read by {_titles(ignoring)}, where the cache has scales of 1."
            )
        if unknown := [name for name, fate in fates.items() if fate == "unknown"]:
            self.warnings.append(
                f"moeconv does not know whether this model loads in {_titles(unknown)} with KV-cache scales. "
                "Try it before you rely on it."
            )


def _with_config(plan: Plan, config: Config) -> dict[str, bytes]:
    """The plan's configs, with a `quantization_config` that differs from theirs in its cache."""
    name = plan.model.checkpoint.layout.config
    files = {name: json.loads(plan.configs[name]) | {KEY: config}}
    if QUANT_FILE in plan.configs:
        files[QUANT_FILE] = json.loads(plan.configs[QUANT_FILE])
        files[QUANT_FILE]["quantization"] |= in_modelopt_file(config)
    return plan.configs | {name: json_bytes(content) for name, content in files.items()}


def _titles(engines: list[str]) -> str:
    return " or ".join(ENGINES[name].title for name in engines)
