"""Reads the language model's settings from a raw, untrusted `config.json`."""

from dataclasses import dataclass
from typing import Any

from moeconv.errors import Malformed
from moeconv.storage.limits import MAX_EXPERTS, MAX_LAYERS


@dataclass(frozen=True)
class ConfigKeys:
    """The keys under which a family's config gives its sizes. The first key that is set counts."""

    experts: tuple[str, ...] = ("num_experts", "num_local_experts", "n_routed_experts")
    top_k: tuple[str, ...] = ("num_experts_per_tok", "experts_per_token")
    layers: tuple[str, ...] = ("num_hidden_layers",)
    mtp_layers: tuple[str, ...] = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    expert_input: tuple[str, ...] = ("moe_latent_size", "hidden_size")
    expert_width: tuple[str, ...] = ("moe_intermediate_size", "intermediate_size")
    shared_experts: tuple[str, ...] = ("n_shared_experts", "shared_expert_intermediate_size")  # not 0 if it has one


class ModelConfig:
    """A multimodal model keeps these settings in `text_config`, which is searched before the top level."""

    def __init__(self, raw: dict[str, Any], keys: ConfigKeys | None = None) -> None:
        self.keys = keys or ConfigKeys()
        text_config = raw.get("text_config")
        self._levels = [text_config, raw] if isinstance(text_config, dict) else [raw]

    def get(self, key: str, default: Any = None) -> Any:
        """A key that is null counts as absent."""
        for level in self._levels:
            if level.get(key) is not None:
                return level[key]
        return default

    def count(self, *keys: str, most: int = 2**31) -> int | None:
        """The value of the first key that is set. Raises `Malformed` unless it is a whole number up to `most`."""
        for key in keys:
            value = self.get(key)
            if value is None:
                continue
            if type(value) is not int or not 0 <= value <= most:
                raise _invalid(key, value, f"a whole number up to {most:,}")
            return value
        return None

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise _invalid(key, value, "a number")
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
    def top_k(self) -> int:
        return self.count(*self.keys.top_k) or 1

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


def _invalid(key: str, value: object, wanted: str) -> Malformed:
    return Malformed("config-invalid", "config.json", f"config.json gives {key} as {value!r:.40}. It must be {wanted}.")
