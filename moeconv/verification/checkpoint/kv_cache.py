"""Checks the declaration of a quantized KV cache, and the names and shapes of its scales."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from moeconv.engines.kv_cache import cache_rules
from moeconv.engines.registry import ENGINES, engines_where
from moeconv.models.dialects.kv_cache import (
    COMMON_SPELLINGS,
    FP8,
    FP8_PER_HEAD,
    SCHEME,
    UNKNOWN,
    cache_form,
    declared_cache,
)
from moeconv.models.dialects.modelopt import QUANT_FILE, config_in_file
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.kv_cache import CachedAttention, CacheTensor, StoredCache, cached_attention, stored_cache
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.header import FLOAT_DTYPES
from moeconv.verification.checkpoint.findings import Findings

_ATTENTION = re.compile(r"(attn|attention|mixer)(\.\d+)?$")
_KEY_HEADS = ("num_key_value_heads", "num_global_key_value_heads", "swa_num_key_value_heads")  # layers may differ


def check_kv_cache(model: Model, engines: Iterable[str], findings: Findings) -> None:
    """`engines` are those whose own rules are applied."""
    quantization = model.quantization
    if quantization is None:
        return
    cache = stored_cache(model)
    _check_modelopt_file(model, quantization, findings)
    if cache.kind:
        for engine in engines:
            _check_declaration(model, quantization, cache.kind, engine, findings)
    if not cache.scales:
        if cache.kind:
            findings.add(
                "kv-scales-missing", CONFIG, "It declares a quantized KV cache, and no tensor holds its scales."
            )
        return
    if cache.kind is None:
        names = [scale.tensor.name for scale in cache.scales]
        findings.add("kv-scales-undeclared", names, "The config declares no quantized KV cache.")

    attention = {item.module: item for item in cached_attention(model)}
    _check_completeness(cache, attention, findings)
    well_named = []
    for scale in cache.scales:
        _check_shape(model, cache.kind, scale, findings)
        if mistake := _mistake_in_name(quantization, scale):
            findings.add("kv-scale-misnamed", scale.tensor.name, mistake)
        elif scale.module in attention or not attention:
            well_named.append(scale)
    for engine in engines:
        _check_fates(model, quantization, well_named, attention, engine, findings)


def _check_modelopt_file(model: Model, quantization: QuantizationConfig, findings: Findings) -> None:
    files = model.checkpoint.files
    if QUANT_FILE not in files.sizes:
        return
    in_config, in_file = (
        declared_cache(quantization.config),
        declared_cache(config_in_file(files.read_json(QUANT_FILE))),
    )
    if in_config != in_file:
        detail = f"Its KV cache is {in_file or 'unquantized'}, and config.json's is {in_config or 'unquantized'}."
        findings.add("configs-disagree", QUANT_FILE, detail, engines_where(lambda engine: engine.prefers_modelopt_file))


def _check_declaration(
    model: Model, quantization: QuantizationConfig, kind: str, engine: str, findings: Findings
) -> None:
    rules, dialect, title = cache_rules(engine), quantization.dialect.name, ENGINES[engine].title
    scheme = quantization.config.get(SCHEME)
    if rules.refuses_cache(model.family.name, dialect, kind):
        detail = f"It declares a KV cache in {kind}, which {title} refuses for this model in this dialect."
        findings.add("kv-cache-refused", CONFIG, detail, [engine])
    elif kind == UNKNOWN:
        findings.add("engine-unknown", CONFIG, f"It declares a KV cache in {kind}.", [engine])
    elif scheme:
        for key in rules.needs_keys.get(dialect, ()):
            if not isinstance(scheme, dict) or not scheme.get(key):
                findings.add("kv-cache-refused", CONFIG, f"Its {SCHEME} lacks {key}.", [engine])


def _check_completeness(cache: StoredCache, attention: dict[str, CachedAttention], findings: Findings) -> None:
    by_module = cache.scales_by_module()
    for module, scales in by_module.items():
        if "k" not in scales:
            findings.add("kv-scale-invalid", scales["v"].tensor.name, "The keys have no scale beside it.")
        elif "v" not in scales and not (module in attention and attention[module].is_latent):
            detail = "The values have no scale beside it, so they get this one or 1."
            findings.add("kv-scales-incomplete", scales["k"].tensor.name, detail)
    without_scales = [module for module in attention if module not in by_module]
    findings.add("kv-scales-incomplete", without_scales, "Other layers have KV-cache scales, and this one has none.")


def _check_shape(model: Model, kind: str | None, scale: CacheTensor, findings: Findings) -> None:
    tensor = scale.tensor
    count = math.prod(tensor.shape)
    if tensor.dtype not in FLOAT_DTYPES:
        findings.add("kv-scale-invalid", tensor.name, f"It is {tensor.dtype}, and a scale is a float.")
    elif kind not in (FP8_PER_HEAD, UNKNOWN) and count != 1:
        detail = f"It is {list(tensor.shape)}, and a cache in {kind or FP8} has one number here."
        findings.add("kv-scale-invalid", tensor.name, detail)
    elif kind == FP8_PER_HEAD:
        heads = [heads for key in _KEY_HEADS if (heads := model.config.count(key))]
        if heads and count not in heads:
            findings.add("kv-scale-invalid", tensor.name, f"It is {list(tensor.shape)}, for {heads[0]} key heads.")


def _mistake_in_name(quantization: QuantizationConfig, scale: CacheTensor) -> str | None:
    form = cache_form(quantization.dialect.name)
    if not _ATTENTION.search(scale.module):
        return f"{scale.module} is no attention module."
    if scale.spelling not in (form.spelling, *form.also_read, *COMMON_SPELLINGS):
        return f"In this dialect it is called {form.spelling.format(scale.parts[0])}."
    return None


def _check_fates(
    model: Model,
    quantization: QuantizationConfig,
    scales: list[CacheTensor],
    attention: dict[str, CachedAttention],
    engine: str,
    findings: Findings,
) -> None:
    title = ENGINES[engine].title
    names_by_spelling = defaultdict(list)
    for scale in scales:
        names_by_spelling[scale.spelling].append(scale.tensor.name)
    is_latent = any(item.is_latent for item in attention.values())
    for spelling, names in names_by_spelling.items():
        fate = cache_rules(engine).fate(model.family.name, quantization.dialect.name, spelling, is_latent)
        if fate == "fails":
            findings.add("kv-scale-misnamed", names, f"{title}'s loader for this family raises on this name.", [engine])
        elif fate == "ignores":
            findings.add("kv-scales-ignored", names, f"{title}'s loader for this family passes over it.", [engine])
        elif fate == "unknown":
            detail = f"{title} is not known to load this family with KV-cache scales of this name."
            findings.add("engine-unknown", names, detail, [engine])
