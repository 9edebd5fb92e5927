"""NVIDIA ModelOpt's export, declared both in `config.json` and in a file of its own."""

from typing import Any

from moeconv.models.dialects.dialect import Config, Contents, Dialect, tables, unknown_keys
from moeconv.models.dialects.scheme import StorageScheme

QUANT_FILE = "hf_quant_config.json"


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
            scheme = next(iter(contents.modules)).config
        else:
            layers = {name: each.config for each, names in contents.modules.items() for name in names}
            scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return {"quant_method": "modelopt", **scheme, "ignore": contents.skip}

    def extra_files(self, config: Config, contents: Contents) -> dict[str, Config]:
        """TensorRT-LLM reads this file instead. AutoDeploy demands the producer, and assumes float16."""
        scheme = {key: value for key, value in config.items() if key not in ("quant_method", "ignore")}
        rest = {"kv_cache_quant_algo": None, "exclude_modules": contents.skip, "torch_dtype": contents.dtype}
        settings = scheme | {"group_size": scheme.get("group_size")} | rest
        return {QUANT_FILE: {"producer": {"name": "modelopt"}, "quantization": settings}}

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        schemes = [config, *tables(config.get("quantized_layers"))]
        return any(str(table.get("quant_algo")).upper() == scheme.config["quant_algo"] for table in schemes)


def config_in_file(file: dict[str, Any]) -> Config:
    """`hf_quant_config.json` as a `quantization_config`."""
    settings = file.get("quantization")
    settings = settings if isinstance(settings, dict) else file
    return {"ignore": settings.get("exclude_modules"), **settings, "quant_method": "modelopt"}
