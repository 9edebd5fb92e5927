"""How a family's activation follows from a config."""

from dataclasses import dataclass, field
from typing import Any

from moeconv.errors import MoeconvError
from moeconv.models.activation import CONSTANTS, Activation, ActivationKind
from moeconv.models.families.config import ModelConfig, invalid_setting

_SILU = ("silu", "swish", "swiglu")
# What a config's `hidden_act` may say for each kind. Most configs say "silu" whatever they clamp.
_CONFIG_NAMES: dict[ActivationKind, tuple[str, ...]] = {
    "swiglu": _SILU,
    "late-clamp-swiglu": _SILU,
    "clamped-swiglu": (*_SILU, "swigluoai"),
    "situ": (*_SILU, "situ"),
    "geglu": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "relu2": ("relu2",),
}


@dataclass(frozen=True)
class ActivationRule:
    kind: ActivationKind = "swiglu"
    # The config key of each of the kind's constants, such as {"limit": "swiglu_limit"}. It may hold a list by layer.
    keys: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, float] = field(default_factory=dict)  # for a constant whose key the config lacks

    def __post_init__(self) -> None:
        if unknown := sorted({*self.keys, *self.defaults} - set(CONSTANTS[self.kind])):
            constants = ", ".join(CONSTANTS[self.kind]) or "none"
            raise MoeconvError(f"The activation {self.kind} has no constant {unknown[0]!r}. It has: {constants}.")

    @property
    def gated(self) -> bool:
        return Activation(self.kind).gated

    def in_layer(self, config: ModelConfig, index: int) -> Activation:
        """Returns the activation of the layer with this index. A clamp whose limit is 0 or null is no clamp."""
        constants: dict[str, Any] = {}
        for name in CONSTANTS[self.kind]:
            value = self._constant(config, name, index)
            if value is not None:
                constants[name] = value
        if self._is_swiglu_without_limit and not constants.get("limit"):
            return Activation("swiglu")
        if self.kind == "situ" and not constants.get("up_limit"):
            constants.pop("up_limit", None)
        for name in ("limit", "alpha"):
            if constants.get(name) == 0:
                raise invalid_setting(self.keys.get(name, f"the activation's {name}"), 0, "positive")
        return Activation(self.kind, **constants)

    @property
    def _is_swiglu_without_limit(self) -> bool:
        if self.kind == "clamped-swiglu":
            return self.defaults.get("alpha") == 1 and self.defaults.get("beta") == 0
        return self.kind == "late-clamp-swiglu"

    def _constant(self, config: ModelConfig, name: str, index: int) -> float | None:
        key = self.keys.get(name)
        if key is None or not config.has(key):
            return self.defaults.get(name)
        value = config.get(key)
        if isinstance(value, list):
            value = value[index] if index < len(value) else None
        if value is None:
            return None if self._is_swiglu_without_limit else self.defaults.get(name)
        if type(value) not in (int, float) or not 0 <= value < 1e30:
            raise invalid_setting(key, value, "a number that is not negative")
        return float(value)


def kinds_called(name: str) -> list[ActivationKind]:
    """The kinds for which a config's `hidden_act` may give this name."""
    return [kind for kind, names in _CONFIG_NAMES.items() if name.lower() in names]
