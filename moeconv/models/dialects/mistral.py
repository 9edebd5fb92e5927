"""The key `quantization` of Mistral's `params.json`, which the engines turn into a `quantization_config`."""

from typing import Any

from moeconv.models.dialects.dialect import Config

MISTRAL_KEY = "quantization"
_OWN_KEYS = ("qformat_weight", "qscheme_act", "qscheme_weight", "block_size_out", "block_size_in")


def is_mistral_setting(value: Any) -> bool:
    return isinstance(value, dict) and ("qformat_weight" in value or "quant_method" in value)


def as_quantization_config(setting: Config) -> Config:
    if "quant_method" in setting:
        return setting
    others = {key: value for key, value in setting.items() if key not in _OWN_KEYS}
    is_dynamic = setting.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    config = {
        "quant_method": "fp8" if setting["qformat_weight"] == "fp8_e4m3" else setting["qformat_weight"],
        "activation_scheme": "dynamic" if is_dynamic else "static",
    }
    if setting.get("qscheme_weight") == "BLOCK":
        config["weight_block_size"] = [setting.get("block_size_out"), setting.get("block_size_in")]
    return others | config
