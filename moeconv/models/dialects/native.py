"""The engines' own `fp8`, `mxfp8` and `mxfp4` methods."""

from moeconv.models.dialects.dialect import Config, Contents, Dialect
from moeconv.models.dialects.scheme import StorageScheme

# Keys with which an `fp8` config hands its routed experts to another method.
_EXPERT_METHODS = ("store_dtype", "routed_experts_quant_method")


class Native(Dialect):
    name = "native"
    methods = ("fp8", "mxfp8", "mxfp4")
    mixes_formats = False
    keys = (
        *_EXPERT_METHODS,
        "activation_scheme",
        "dequantize",
        "fmt",
        "ignored_layers",
        "kv_cache_scheme",
        "modules_to_convert",
        "modules_to_not_convert",
        "scale_fmt",
        "weight_block_size",
    )

    def unknown_settings(self, config: Config) -> list[str]:
        # transformers writes this default into every FP8 config that it saves.
        usual = {key: value for key, value in config.items() if (key, value) != ("expert_dtype", "fp8")}
        return super().unknown_settings(usual)

    def declare(self, contents: Contents) -> Config:
        (scheme,) = contents.modules
        config = dict(scheme.config)
        if contents.power_of_two:
            config |= scheme.power_of_two_config
        # vLLM's `mxfp8` reads only the first key. TensorRT-LLM's `fp8` and transformers read only the second.
        return config | {"ignored_layers": contents.skip, "modules_to_not_convert": contents.skip}

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        wanted = scheme.config
        expert_keys = [key for key in _EXPERT_METHODS if key in wanted]
        if expert_keys:
            return all(config.get(key) == wanted[key] for key in expert_keys)
        if config.get("weight_block_size"):
            return bool(config["weight_block_size"] == wanted.get("weight_block_size"))
        if scheme.format.coding.scale_type == "f32":  # a config must state the size of such blocks
            return False
        same_method = str(config.get("quant_method")).lower() == wanted["quant_method"]
        return same_method and wanted.get("activation_scheme") in (None, config.get("activation_scheme", "dynamic"))

    def method(self, config: Config, scheme: StorageScheme) -> str:
        if scheme.reads_skip_list:  # the engines take `fp8` with blocks of 1x32 for `mxfp8`
            return str(scheme.config["quant_method"])
        return str(config.get("quant_method")).lower()
