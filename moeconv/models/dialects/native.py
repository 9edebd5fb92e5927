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
        config = scheme.config | (scheme.power_of_two_config if contents.power_of_two else {})
        # vLLM's `mxfp8` reads only the first key; TensorRT-LLM's `fp8` and transformers only the second.
        return config | {"ignored_layers": contents.skip, "modules_to_not_convert": contents.skip}

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        wanted = scheme.config
        if keys := wanted.keys() & _EXPERT_METHODS:
            return all(config.get(key) == wanted[key] for key in keys)
        if block := config.get("weight_block_size"):
            return bool(block == wanted.get("weight_block_size"))
        activations = wanted.get("activation_scheme")
        return (
            str(config.get("quant_method")).lower() == wanted["quant_method"]
            and (scheme.format.coding.scale_type != "f32")  # those need their block size stated
            and activations in (None, config.get("activation_scheme", "dynamic"))
        )
