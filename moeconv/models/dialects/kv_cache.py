"""How each dialect declares a quantized KV cache, and what it calls the cache's scales."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from moeconv.models.dialects.dialect import Config

# The kinds of cache. moeconv writes only the first, which is E4M3 under one scale for keys and one for values.
FP8 = "fp8"
FP8_PER_HEAD = "fp8 per head"
NVFP4 = "nvfp4"
UNKNOWN = "an unknown format"

# The names of the scales, after an attention module's. `{0}` is "k" or "v".
ON_THE_MODULE = "{0}_scale"
ON_THE_PROJECTION = "{0}_proj.{0}_scale"
AS_AN_OUTPUT = "{0}_proj.output_scale"
# Hy3's and Mistral's releases have these, in any dialect.
RELEASE_SPELLINGS = ("{0}_cache.scale", "{0}_fake_quantizer.qscale_act")
# Those that some loader takes in any dialect.
COMMON_SPELLINGS = (
    ON_THE_MODULE,
    ON_THE_PROJECTION,
    "qkv_proj.{0}_scale",
    "attn.{0}_scale",
    "kv_scale",
    *RELEASE_SPELLINGS,
)

_ALGORITHM = "kv_cache_quant_algo"
SCHEME = "kv_cache_scheme"
# AutoFP8 wrote "static" as its scheme.
_KINDS_BY_NAME = {"fp8": FP8, "static": FP8, "nvfp4": NVFP4, "none": None}
_FP8_SCHEME: Config = {"dynamic": False, "num_bits": 8, "type": "float"}
_QUARK_GROUP = ["*k_proj", "*v_proj"]
_QUARK_OUTPUTS: Config = {
    "dtype": "fp8_e4m3",
    "qscheme": "per_tensor",
    "is_dynamic": False,
    # Only Quark's own reader demands these.
    "ch_axis": None,
    "group_size": None,
    "symmetric": True,
    "observer_cls": "PerTensorMinMaxObserver",
}


@dataclass(frozen=True)
class CacheForm:
    """One dialect's way."""

    spelling: str
    # For each kind of cache that it can hold, a function that adds the declaration to a `quantization_config`.
    declarations: dict[str, Callable[[Config], Config]]
    also_read: tuple[str, ...] = ()  # more spellings, beside the common ones
    methods_without_scales: tuple[str, ...] = ()  # values of `quant_method` under which no engine has room for any


def declared_cache(config: Config) -> str | None:
    """The kind of cache that an untrusted `quantization_config` of any dialect declares."""
    setting = config.get(SCHEME) or config.get(_ALGORITHM)
    if isinstance(setting, dict):
        return _kind_of_scheme(setting)
    if setting:
        return _KINDS_BY_NAME.get(str(setting).strip().lower(), UNKNOWN)
    return _kind_in_quark(config)


def without_cache(config: Config) -> Config:
    """A config in Quark's dialect is never kept from a source, so it has no declaration to lose."""
    return {key: value for key, value in config.items() if key not in (SCHEME, _ALGORITHM)}


def _kind_of_scheme(scheme: Config) -> str:
    if scheme.get("type", "float") != "float" or scheme.get("dynamic") is True or scheme.get("symmetric") is False:
        return UNKNOWN
    if scheme.get("num_bits") == 4:
        return NVFP4
    if scheme.get("num_bits") != 8:
        return UNKNOWN
    return {"tensor": FP8, "attn_head": FP8_PER_HEAD}.get(str(scheme.get("strategy") or "tensor"), UNKNOWN)


def _kind_in_quark(config: Config) -> str | None:
    export, layers = config.get("export"), config.get("layer_quant_config")
    group = export.get("kv_cache_group") if isinstance(export, dict) else None
    if not group:
        return None
    if not isinstance(group, list) or not isinstance(layers, dict):
        return UNKNOWN
    members = [layer for name, layer in layers.items() if any(fnmatchcase(name, str(glob)) for glob in group)]
    outputs = [layer.get("output_tensors") if isinstance(layer, dict) else None for layer in members]
    is_fp8 = [
        isinstance(output, dict) and all(output.get(key) == _QUARK_OUTPUTS[key] for key in ("dtype", "qscheme"))
        for output in outputs
    ]
    return FP8 if is_fp8 and all(is_fp8) else UNKNOWN


def _declare_in_quark(config: Config) -> Config:
    """Quark quantizes the outputs of two projections. The skip list still decides about their weights."""
    layers = {glob: config["global_quant_config"] | {"output_tensors": _QUARK_OUTPUTS} for glob in _QUARK_GROUP}
    return config | {
        "layer_quant_config": config.get("layer_quant_config", {}) | layers,
        "kv_cache_quant_config": layers,
        "export": config["export"] | {"kv_cache_group": _QUARK_GROUP},
    }


def _adding(settings: Config) -> Callable[[Config], Config]:
    return lambda config: config | settings


def _scheme(**settings: object) -> Callable[[Config], Config]:
    return _adding({SCHEME: _FP8_SCHEME | settings})


# By the name of each dialect that moeconv writes.
CACHE_FORMS = {
    "native": CacheForm(
        ON_THE_MODULE, {FP8: _adding({_ALGORITHM: "FP8"})}, also_read=(AS_AN_OUTPUT,), methods_without_scales=("mxfp4",)
    ),
    "modelopt": CacheForm(ON_THE_PROJECTION, {FP8: _scheme(), NVFP4: _scheme(num_bits=4, group_size=16)}),
    "compressed-tensors": CacheForm(
        ON_THE_MODULE,
        {FP8: _scheme(strategy="tensor", symmetric=True), FP8_PER_HEAD: _scheme(strategy="attn_head", symmetric=True)},
    ),
    "quark": CacheForm(AS_AN_OUTPUT, {FP8: _declare_in_quark}),
}


def cache_form(dialect: str) -> CacheForm:
    """A dialect that has no entry declares no cache."""
    return CACHE_FORMS.get(dialect, CacheForm(ON_THE_MODULE, {}))


def in_modelopt_file(config: Config) -> Config:
    """The setting with which `hf_quant_config.json` declares the same cache as this config."""
    kind = declared_cache(config)
    return {_ALGORITHM: kind.upper() if kind else None}
