"""Writes the output's config, and its dialect's own files."""

from moeconv.conversion.planning.work import Work
from moeconv.engines.registry import ENGINES, under_every_name
from moeconv.engines.skip_lists import NATIVE_KEYS
from moeconv.models.dialects.dialect import Config, Contents
from moeconv.models.dialects.native import Native, with_experts
from moeconv.models.dialects.registry import DIALECTS, with_quantization_config
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.skip_list import skip_list
from moeconv.models.kv_cache import stored_cache
from moeconv.models.model import Model
from moeconv.storage.output import json_bytes


def quantized_configs(
    model: Model, works: list[Work], modules: dict[StorageScheme, list[str]], power_of_two: bool
) -> dict[str, bytes]:
    """The files by name, for an output in which `modules` are quantized."""
    dialect = DIALECTS[next(iter(modules)).dialect]
    quantized = {module for names in modules.values() for module in names}
    written = (tensor for work in works for tensor in work.writes())
    skip = skip_list(written, _further_skip_entries(model, dialect.name, quantized))
    contents = Contents(modules, under_every_name(skip, model.family), model.config.dtype, power_of_two)
    config = dialect.declare(contents)
    if dialect.name == Native.name:
        config = with_experts(config, model.family.name, next(iter(modules)))
    files = {model.checkpoint.layout.config: _model_config(model, config), **dialect.extra_files(config, contents)}
    return {name: json_bytes(value) for name, value in files.items()}


def configs_with_experts(model: Model, experts: StorageScheme) -> dict[str, bytes]:
    """The source's config, for an output that differs from it only in the scheme of its routed experts."""
    assert model.quantization is not None, "only a quantized source has a config to keep"
    config = with_experts(model.quantization.config, model.family.name, experts)
    # A release's skip list may have been written for one engine. One that has none needs none.
    lists = [config[key] for key in NATIVE_KEYS if config.get(key) and isinstance(config[key], list)]
    if lists:
        unquantized = (weight.parts["values"] for weight in model.weights.values() if weight.scheme is None)
        needed = under_every_name(skip_list(unquantized, also=()), model.family)
        listed = [entry for entry in lists[0] if isinstance(entry, str)]
        config |= dict.fromkeys(NATIVE_KEYS, sorted({*listed, *needed}))
    return {model.checkpoint.layout.config: json_bytes(_model_config(model, config))}


def unquantized_configs(model: Model) -> dict[str, bytes]:
    return {model.checkpoint.layout.config: json_bytes(_model_config(model, None))}


def _model_config(model: Model, quantization: Config | None) -> Config:
    """Only a quantized output keeps its source's quantized lookup tables, and it says how they are stored."""
    tables = {weight.scheme for weight in model.weights.values() if weight.scheme and weight.is_table}
    if quantization is not None:
        quantization = quantization | {key: value for scheme in tables for key, value in scheme.config.items()}
    config = with_quantization_config(model.checkpoint.config, quantization)
    language_model = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for scheme in tables:
        for key, value in scheme.model_config.items():
            if quantization is None:
                language_model.pop(key, None)
            else:
                language_model[key] = value
    return config


def kv_cache_tensors(model: Model) -> list[str]:
    """The source's tensors that go with its config. Under a new one, `with_kv_cache` adds those that are carried."""
    return [item.tensor.name for item in stored_cache(model).tensors] if model.quantization else []


def _further_skip_entries(model: Model, dialect: str, quantized: set[str]) -> list[str]:
    """The entries that the names of the unquantized matrices do not give."""
    entries: list[str] = []
    for engine in ENGINES.values():
        entries += engine.family_rule(model.family).also_skip.get(dialect, ())
    if any(".self_attn." in module for module in quantized):
        entries = [entry for entry in entries if "self_attn" not in entry]
    for _, routed in model.routed:
        if routed.module not in quantized:  # some engines look for the layer, and others for each expert
            entries.append(routed.module)
            for projection in routed.projections:
                entries += routed.modules(projection)
    return entries
