"""AMD Quark's export. Its config describes a module's weights and its inputs apart, so any two kinds may meet."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from moeconv.errors import listing
from moeconv.models.dialects.dialect import Config, Contents, Dialect, tables, unknown_keys
from moeconv.models.dialects.quark_tensors import TENSOR_KEYS, Inputs, described, inputs_of, weight_coding, written
from moeconv.models.dialects.scheme import StorageScheme, schemes_in
from moeconv.models.fusions import known_fusions
from moeconv.numerics.formats import Coding
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

_REAL = "real_quantized"  # the other `weight_format` keeps the weights in 16 bits, beside their scales
_LAYER_KEYS = ("input_tensors", "target_device", "weight")
_EXPORT_KEYS = ("kv_cache_group", "min_kv_scale", "pack_method", "weight_format", "weight_merge_groups")
_ROTATION = "rotation"
# These only choose the codes, or fold scales and rotations into neighbouring tensors.
_ALGORITHMS = ("autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", _ROTATION, "smooth")
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")
# Such a matrix stands beside a linear, or once for all as `shared_input_rotation_<size>`.
_ROTATION_TENSOR = "input_rotation"
# Quark keeps GPT-OSS's experts so, one by one or stacked. Neither form has been compared with Quark's own decoding.
_JOINED_EXPERTS = re.compile(r"\.experts\.(\d+\.)?gate_up_proj(\.weight)?$")


class Quark(Dialect):
    name = "quark"
    methods = ("quark",)
    mixes_formats = False
    only_on_request = True
    keys = (
        "algo_config",
        "exclude",
        "export",
        "global_quant_config",
        "kv_cache_post_rope",
        "kv_cache_quant_config",
        "layer_quant_config",
        "quant_mode",
        "version",
    )

    def declare(self, contents: Contents) -> Config:
        (scheme,) = contents.modules
        tensors = {key: written(scheme.config[key]) for key in ("weight", "input_tensors")}
        return {
            "quant_method": self.name,
            "global_quant_config": tensors | {"output_tensors": None, "bias": None},
            # The engines and Quark itself fail without these two.
            "layer_quant_config": {},
            "layer_type_quant_config": {},
            "exclude": _with_fused_names(contents.skip),
            "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": _REAL},
        }

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        return scheme in self.declared(config)

    def declared(self, config: Config, family: str | None = None) -> list[StorageScheme]:
        if _weight_format(config) != _REAL:
            return []
        return list(dict.fromkeys(scheme for layer in _layers(config) if (scheme := _scheme_of(layer))))

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        if (form := _weight_format(config)) != _REAL:
            return [f"weight_format {form}"]
        layers = [layer for layer in _layers(config) if layer.get("weight") or layer.get("input_tensors")]
        return list(dict.fromkeys(_kind(layer) for layer in layers if _scheme_of(layer) not in declared))

    def unread_tensors(self, tensors: Mapping[str, TensorInfo]) -> str | None:
        if rotations := [name for name in tensors if _ROTATION_TENSOR in name]:
            return f"{listing(rotations)} is a rotation that must run at inference"
        codes = (name for name, tensor in tensors.items() if tensor.dtype not in FLOAT_DTYPES)
        if joined := [name for name in codes if _JOINED_EXPERTS.search(name)]:
            return f"{listing(joined)} has gate and up in one matrix, in a layout of Quark's own"
        return None

    def unknown_settings(self, config: Config) -> list[str]:
        # The tensors of an unread kind may look just like those of one that is read.
        unknown = super().unknown_settings(config) + self.unread_kinds(config, self.declared(config))
        unknown += unknown_keys(_export(config), _EXPORT_KEYS, "export.")
        for algorithm in _algorithms(config):
            name = algorithm.get("name")
            if name not in _ALGORITHMS:
                unknown.append(f"algo_config {name!s:.40}")
            unknown += [f"algo_config.*.{key}" for key in _ONLINE_ROTATIONS if algorithm.get(key)]
        for pattern, layer in _layers_by_pattern(config).items():
            known = (*_LAYER_KEYS, "output_tensors") if _is_cached(config, pattern) else _LAYER_KEYS
            unknown += unknown_keys(layer, known, "layer_quant_config.*.")
        for layer in tables({"": config.get("global_quant_config")}):
            unknown += unknown_keys(layer, _LAYER_KEYS, "global_quant_config.")
        for layer in _layers(config):
            for key in ("weight", "input_tensors"):
                if isinstance(layer.get(key), dict):
                    unknown += unknown_keys(layer[key], TENSOR_KEYS, f"*.{key}.")
        return unknown

    def is_rotated(self, config: Config) -> bool:
        return any(algorithm.get("name") == _ROTATION for algorithm in _algorithms(config))

    def settings_of(self, config: Config, module: str) -> Config | None:
        """The first pattern that matches counts. The engines look a layer's routed experts up as one module."""
        parent, is_expert, _ = module.partition(".experts.")
        names = [module, f"{parent}.experts"] if is_expert else [module]
        for pattern, layer in _layers_by_pattern(config).items():
            if any(_matches(name, pattern) for name in names):
                return config | {"global_quant_config": layer, "layer_quant_config": {}}
        return config | {"layer_quant_config": {}}


def _scheme_of(layer: Config) -> StorageScheme | None:
    coding, inputs = weight_coding(layer.get("weight")), inputs_of(layer.get("input_tensors"))
    return _scheme(coding, inputs) if coding and inputs else None


@cache
def _scheme(coding: Coding, inputs: Inputs) -> StorageScheme | None:
    """The formats' files have the usual pairs. Any other is read too, and no engine is known to load it."""
    same_weights = [scheme for scheme in schemes_in(Quark.name) if scheme.format.coding == coding]
    for scheme in same_weights:
        if Inputs(scheme.served_format.activations, scheme.served_format.activation_coding) == inputs:
            return scheme
    if not same_weights:
        return None
    nearest = max(same_weights, key=lambda scheme: scheme.format.activations == inputs.activations)
    suffixes = {part: suffix for part, suffix in nearest.suffixes.items() if part != "input_scale"}
    if inputs.activations == "static":
        suffixes["input_scale"] = "input_scale"
    return replace(
        nearest,
        suffixes=suffixes,
        activations=inputs.activations,
        activation_coding=inputs.coding,
        read_only=True,
        engines={name: rule for name, rule in nearest.engines.items() if rule.get("loads") is False},
    )


def _kind(layer: Config) -> str:
    inputs = layer.get("input_tensors")
    return described(layer.get("weight")) + (f" with inputs in {described(inputs)}" if inputs else "")


def _layers(config: Config) -> list[Config]:
    """The settings for all modules, and then those for some."""
    return [*tables({"": config.get("global_quant_config")}), *_layers_by_pattern(config).values()]


def _layers_by_pattern(config: Config) -> dict[str, Config]:
    layers = config.get("layer_quant_config")
    if not isinstance(layers, dict):
        return {}
    return {pattern: layer for pattern, layer in layers.items() if isinstance(layer, dict)}


def _matches(name: str, pattern: str) -> bool:
    """A config may have a full name for every linear, and compiling each as a glob would be slow."""
    return fnmatchcase(name, pattern) if "*" in pattern else name == pattern


def _export(config: Config) -> Config:
    export = config.get("export")
    return export if isinstance(export, dict) else {}


def _weight_format(config: Config) -> Any:
    return _export(config).get("weight_format") or _REAL


def _algorithms(config: Config) -> list[Config]:
    """Older exports have one table, and not a list. Anything else counts as an algorithm without a name."""
    algorithms = config.get("algo_config") or []
    listed = algorithms if isinstance(algorithms, list) else [algorithms]
    return [algorithm if isinstance(algorithm, dict) else {} for algorithm in listed]


def _is_cached(config: Config, pattern: str) -> bool:
    """Whether these modules' quantized outputs are the KV cache."""
    group = _export(config).get("kv_cache_group")
    return isinstance(group, list) and any(_matches(pattern, str(entry)) for entry in group)


def _with_fused_names(skip: list[str]) -> list[str]:
    """The engines match whole names, and many of SGLang's models cannot tell which linears a fused one is made of."""
    children = defaultdict(set)
    for module in skip:
        parent, _, last_name = module.rpartition(".")
        if ".experts." not in module:
            children[parent].add(last_name)
    fused = [
        f"{parent}.{fusion.name}"
        for parent, last_names in children.items()
        for fusion in known_fusions()
        if last_names.issuperset(fusion.parts)
    ]
    return sorted({*skip, *fused})
