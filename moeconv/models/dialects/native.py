"""The engines' own `fp8`, `mxfp8` and `mxfp4` methods."""

from collections.abc import Iterable
from typing import Any

from moeconv.models.dialects.dialect import Config, Contents, Dialect
from moeconv.models.dialects.scheme import StorageScheme, schemes_in

EXPERT_DTYPE = "expert_dtype"
# Keys with which a config hands its routed experts to another method.
_EXPERT_METHODS = (EXPERT_DTYPE, "moe_quant_algo", "moe_quant_format", "routed_experts_quant_method", "store_dtype")
# ModelOpt describes such experts further with these.
_ABOUT_EXPERTS = ("config_groups", "group_size", "ignore", "producer", "quant_algo", "quantized_layers")
# This value hands them nowhere. transformers writes it as the `expert_dtype` of every FP8 config that it saves.
_NO_OTHER_METHOD = "fp8"


class Native(Dialect):
    name = "native"
    methods = ("fp8", "mxfp8", "mxfp4")
    mixes_formats = False
    keys = (
        *_EXPERT_METHODS,
        "activation_scheme",
        "dequantize",
        "engram_embed_block_size",
        "engram_embed_layers",
        "engram_embed_quant",
        "engram_embed_scale_dtype",
        "fmt",
        "ignored_layers",
        "kv_cache_quant_algo",
        "kv_cache_scheme",
        "modules_to_convert",
        "modules_to_not_convert",
        "scale_fmt",
        "weight_block_size",
    )

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        return [f"{key} {config[key]}" for key in _unknown_methods(config, declared)]

    def unknown_settings(self, config: Config) -> list[str]:
        unknown = super().unknown_settings(config)
        if config.get("moe_quant_algo"):
            unknown = [key for key in unknown if key not in _ABOUT_EXPERTS]
        return unknown + _unknown_methods(config, self.declared(config))

    def declare(self, contents: Contents) -> Config:
        (scheme,) = contents.modules
        config = dict(scheme.config)
        if contents.power_of_two:
            config |= scheme.power_of_two_config
        # vLLM's `mxfp8` reads only the first key. TensorRT-LLM's `fp8` and transformers read only the second.
        return config | {"ignored_layers": contents.skip, "modules_to_not_convert": contents.skip}

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        wanted = scheme.config
        same_method = _same(config.get("quant_method"), wanted["quant_method"])
        if takes_experts(scheme):
            return same_method and not unmet_settings(config, scheme, _EXPERT_METHODS)
        if config.get("weight_block_size"):
            return bool(config["weight_block_size"] == wanted.get("weight_block_size"))
        if wanted["quant_method"] == "fp8" and "weight_block_size" in wanted:  # a config must state such a size
            return False
        return same_method and wanted.get("activation_scheme") in (None, config.get("activation_scheme", "dynamic"))

    def method(self, config: Config, scheme: StorageScheme) -> str:
        if scheme.reads_skip_list:  # the engines take `fp8` with blocks of 1x32 for `mxfp8`
            return str(scheme.config["quant_method"])
        return str(config.get("quant_method")).lower()


def takes_experts(scheme: StorageScheme) -> bool:
    """Whether a config hands its routed experts to this scheme, and keeps another for its linears."""
    return any(key in scheme.config for key in _EXPERT_METHODS)


def unmet_settings(config: Config, scheme: StorageScheme, keys: Iterable[str]) -> list[str]:
    """Those of these keys that do not have the value which the scheme gives them."""
    unmet = []
    for key in keys:
        is_assumed = key in scheme.otherwise and config.get(key) is None
        if key in scheme.config and not is_assumed and not _same(config.get(key), scheme.config[key]):
            unmet.append(key)
    return unmet


def with_experts(config: Config, family: str, experts: StorageScheme) -> Config:
    """The config with its linears as they were, and with its routed experts in this scheme."""
    result = {key: value for key, value in config.items() if key not in (*_EXPERT_METHODS, *_ABOUT_EXPERTS)}
    for scheme in schemes_in(Native.name):
        if scheme.suits(family) and _same(config.get("quant_method"), scheme.config["quant_method"]):
            result |= scheme.otherwise
    return (result | experts.config) if takes_experts(experts) else result


def _unknown_methods(config: Config, declared: list[StorageScheme]) -> list[str]:
    """The keys that hand the experts to a method which is none of these schemes."""
    handing = [key for key in _EXPERT_METHODS if config.get(key) and not _same(config[key], _NO_OTHER_METHOD)]
    return [key for key in handing if not any(key in scheme.config for scheme in declared)]


def _same(value: Any, wanted: Any) -> bool:
    return str(value).lower() == str(wanted).lower()
