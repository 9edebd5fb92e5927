"""Reads the language model's settings from a raw, untrusted `config.json`."""

from dataclasses import dataclass
from typing import Any

from moeconv.errors import Malformed
from moeconv.models.families.mistral_params import with_usual_keys
from moeconv.storage.limits import MAX_EXPERTS, MAX_LAYERS

# The tables that lead to the language model's settings. The family is learned from them, so no family names them.
_INNER_TABLES = ("thinker_config", "text_config", "llm_config", "language_config")
_MOST_INNER_TABLES = 3


@dataclass(frozen=True)
class ConfigKeys:
    """The keys under which a family's config gives its sizes. The first key that is set counts.

    A dot leads into a table or a list, as in `ffn_config.moe_top_k` and `moe_topk.0`.
    """

    experts: tuple[str, ...] = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    mtp_experts: tuple[str, ...] = ()  # where MTP layers may have another number of experts
    top_k: tuple[str, ...] = (
        "num_experts_per_tok",
        "experts_per_token",
        "num_experts_per_token",
        "moe_top_k",
        "moe_topk",
        "moe_k",
        "top_k_experts",
    )
    layers: tuple[str, ...] = ("num_hidden_layers",)
    mtp_layers: tuple[str, ...] = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    expert_input: tuple[str, ...] = ("moe_latent_size", "hidden_size")
    expert_width: tuple[str, ...] = ("moe_intermediate_size", "intermediate_size")
    shared_experts: tuple[str, ...] = ("n_shared_experts", "shared_expert_intermediate_size")  # not 0 if it has one
    choice_bias: tuple[str, ...] = ()  # false if the router has no bias for choosing
    activation: tuple[str, ...] = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")


def config_levels(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """The language model's own table, and then each table around it."""
    levels = [raw]
    for _ in range(_MOST_INNER_TABLES):
        inner = [levels[0][key] for key in _INNER_TABLES if isinstance(levels[0].get(key), dict)]
        levels = inner[:1] + levels
    return levels


class ModelConfig:
    """A multimodal model keeps these settings in a table such as `text_config`, which is searched first."""

    def __init__(self, raw: dict[str, Any], keys: ConfigKeys | None = None) -> None:
        self.keys = keys or ConfigKeys()
        self._levels = config_levels(with_usual_keys(raw))

    def has(self, key: str) -> bool:
        """Whether the key is there, even if it is null."""
        return any(key in level for level in self._levels) or self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        """A key that is null counts as absent."""
        for level in self._levels:
            value = _follow(level, key)
            if value is not None:
                return value
        return default

    def first(self, keys: tuple[str, ...]) -> Any:
        """The value of the first key that is set, or None."""
        return next((value for value in map(self.get, keys) if value is not None), None)

    def count(self, *keys: str, most: int = 2**31) -> int | None:
        """The value of the first key that is set. Raises `Malformed` unless it is a whole number up to `most`."""
        for key in keys:
            value = self.get(key)
            if value is None:
                continue
            if type(value) is not int or not 0 <= value <= most:
                raise invalid_setting(key, value, f"a whole number up to {most:,}")
            return value
        return None

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise invalid_setting(key, value, "a number")
        return float(value)

    @property
    def model_types(self) -> list[str]:
        """The whole model's type, and then its language model's."""
        return [str(level["model_type"]) for level in reversed(self._levels) if "model_type" in level]

    @property
    def model_type(self) -> str:
        """For messages."""
        return self.model_types[0] if self.model_types else "not given"

    @property
    def experts(self) -> int | None:
        return self.count(*self.keys.experts, most=MAX_EXPERTS)

    @property
    def declared_top_k(self) -> int | None:
        """The number of experts that each token uses, or None if no known key gives it."""
        return self.count(*self.keys.top_k) or None

    @property
    def top_k(self) -> int:
        """For running the experts, which works with any number. Report `declared_top_k` instead."""
        return self.declared_top_k or 1

    @property
    def layers(self) -> int | None:
        return self.count(*self.keys.layers, most=MAX_LAYERS)

    @property
    def mtp_layers(self) -> int:
        """The number of multi-token prediction (MTP) layers, which serve speculative decoding."""
        return self.count(*self.keys.mtp_layers) or 0

    @property
    def dtype(self) -> str:
        declared = self.get("torch_dtype", self.get("dtype"))
        return "float16" if declared == "float16" else "bfloat16"


def _follow(value: Any, key: str) -> Any:
    for part in key.split("."):
        if isinstance(value, dict):
            value = value.get(part)
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return None
    return value


def invalid_setting(key: str, value: object, wanted: str) -> Malformed:
    return Malformed("config-invalid", "config.json", f"config.json gives {key} as {value!r:.40}. It must be {wanted}.")
