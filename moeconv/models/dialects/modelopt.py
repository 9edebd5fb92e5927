"""NVIDIA ModelOpt's export, declared both in `config.json` and in a file of its own."""

from typing import Any

from moeconv.models.dialects.dialect import Config, Contents, Dialect, tables, unknown_keys
from moeconv.models.dialects.scheme import StorageScheme, schemes_of

QUANT_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_EARLIER_NAMES = {"FP8_BLOCK_SCALES": "FP8_PB_WO"}


class ModelOpt(Dialect):
    name = "modelopt"
    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
    keys = (
        "config_groups",
        "exclude_modules",
        "group_size",
        "ignore",
        "kv_cache_quant_algo",
        "kv_cache_scheme",
        "modelopt_quant_config",
        "producer",
        "quant_algo",
        "quant_library",
        "quantized_layers",
        "torch_dtype",
    )

    def unknown_settings(self, config: Config) -> list[str]:
        unknown = super().unknown_settings(config)
        for layer in tables(config.get("quantized_layers")):
            unknown += unknown_keys(layer, self.keys, "quantized_layers.*.")
        return unknown

    def declare(self, contents: Contents) -> Config:
        if len(contents.modules) == 1:
            (scheme,) = contents.modules
            settings = scheme.config
            if scheme.second_skip_key:
                settings = settings | {scheme.second_skip_key: contents.skip}
        else:
            layers = {name: scheme.config for scheme, names in contents.modules.items() for name in names}
            settings = {"quant_algo": _MIXED, "quantized_layers": layers}
        return {"quant_method": "modelopt", **settings, "ignore": contents.skip}

    def extra_files(self, config: Config, contents: Contents) -> dict[str, Config]:
        """TensorRT-LLM reads this file instead. Its AutoDeploy demands the producer, and would assume float16."""
        settings = {key: value for key, value in config.items() if key not in ("quant_method", "ignore")}
        settings.setdefault("group_size", None)
        settings |= {"kv_cache_quant_algo": None, "exclude_modules": contents.skip, "torch_dtype": contents.dtype}
        return {QUANT_FILE: {"producer": {"name": "modelopt"}, "quantization": settings}}

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        settings = tables(config.get("quantized_layers"))
        if not _is_only_for_mixes(scheme):
            settings.append(config)
        return any(_algorithm(table) == scheme.config["quant_algo"] for table in settings)

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        named = {_algorithm(table) for table in (config, *tables(config.get("quantized_layers")))}
        return sorted(named - {_MIXED, "NONE", *(scheme.config["quant_algo"] for scheme in declared)})

    def listed_modules(self, config: Config) -> list[str] | None:
        layers = config.get("quantized_layers")
        if _algorithm(config) == _MIXED and isinstance(layers, dict):
            return list(layers)
        return None


def config_in_file(file: dict[str, Any]) -> Config:
    """The contents of `hf_quant_config.json`, as a `quantization_config`."""
    settings = file["quantization"] if isinstance(file.get("quantization"), dict) else file
    return {"ignore": settings.get("exclude_modules"), **settings, "quant_method": "modelopt"}


def _is_only_for_mixes(scheme: StorageScheme) -> bool:
    """Whether it is a second form of an algorithm. The engines take that only in a mix."""
    siblings = (other for other in schemes_of(scheme.format) if other.dialect == scheme.dialect)
    return scheme.read_only and any(not other.read_only for other in siblings)


def _algorithm(settings: Config) -> str:
    name = str(settings.get("quant_algo")).upper()
    return _EARLIER_NAMES.get(name, name)
