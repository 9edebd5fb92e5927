"""The language model's settings in a raw `config.json`."""

from typing import Any

from moeconv.errors import Malformed
from moeconv.storage.limits import MAX_EXPERTS, MAX_LAYERS


class ModelConfig:
    def __init__(self, raw: dict[str, Any]) -> None:
        text = raw.get("text_config")
        self._levels = [text, raw] if isinstance(text, dict) else [raw]

    def get(self, key: str, default: Any = None) -> Any:
        return next((level[key] for level in self._levels if level.get(key) is not None), default)

    def count(self, *keys: str, most: int = 2**31) -> int | None:
        """The value of the first of `keys` that is set."""
        for key in keys:
            if (value := self.get(key)) is not None:
                if type(value) is not int or not 0 <= value <= most:
                    raise Malformed(
                        "config-invalid",
                        "config.json",
                        f"config.json gives {key} as {value!r:.40}. It must be a whole number up to {most:,}.",
                    )
                return value
        return None

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise Malformed(
                "config-invalid", "config.json", f"config.json gives {key} as {value!r:.40}. It must be a number."
            )
        return float(value)

    @property
    def model_types(self) -> list[str]:
        return [str(level["model_type"]) for level in reversed(self._levels) if "model_type" in level]

    @property
    def experts(self) -> int | None:
        return self.count("num_experts", "num_local_experts", "n_routed_experts", most=MAX_EXPERTS)

    @property
    def top_k(self) -> int:
        return self.count("num_experts_per_tok", "experts_per_token") or 1

    @property
    def layers(self) -> int | None:
        return self.count("num_hidden_layers", most=MAX_LAYERS)

    @property
    def mtp_layers(self) -> int:
        """Multi-token prediction (MTP) layers."""
        return self.count("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules") or 0

    @property
    def dtype(self) -> str:
        return "float16" if self.get("torch_dtype", self.get("dtype")) == "float16" else "bfloat16"
