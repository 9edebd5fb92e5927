"""The facts about a kind of model: where it keeps its experts, and what they compute."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from moeconv.errors import MoeconvError
from moeconv.models.activation import Activation, ActivationKind
from moeconv.models.families.config import ConfigKeys, ModelConfig
from moeconv.models.routing import Routing

# The names that a config gives to the function inside each activation.
_CONFIG_NAMES = {
    "swiglu": ("silu", "swish", "swiglu"),
    "clamped-swiglu": ("silu", "swish", "swiglu"),
    "geglu": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "relu2": ("relu2",),
}


@dataclass(frozen=True)
class Stacking:
    """How a family stacks all of a layer's experts in two 3-D tensors. Gate comes before up."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    # The original release stores `[experts, in, out]`. When a checkpoint is read, its own shapes decide.
    transposed: bool = False
    # False if transformers tells the orientation from the shape, and so would not transpose a square matrix.
    transposed_if_square: bool = True
    # Gate is in the even rows and up in the odd ones, instead of in two halves.
    interleaved: bool = False
    # A tensor `<name>_bias` lies beside each of the two.
    biases: bool = False
    # The engines load no per-expert form, so quantized experts are stacked too.
    stays_stacked: bool = False


@dataclass(frozen=True)
class ActivationConstants:
    """The constants of a clamped activation."""

    alpha: float = Activation.alpha
    beta: float = Activation.beta
    limit: float = Activation.limit
    limit_key: str = "swiglu_limit"  # where the config has this key, its value replaces `limit`


@dataclass(frozen=True)
class Family:
    """One file of `known/`, or one table of the user's `--family` file. The defaults are those of Qwen3-MoE.

    The modules from `router` to `latent` are named relative to `<layer>.<block>`, and the others relative to the layer.
    """

    name: str  # the `model_type` in config.json
    aliases: tuple[str, ...] = ()  # other values of `model_type`
    transformers_type: str | None = None  # the `model_type` under which transformers builds it, if that is another
    config_keys: ConfigKeys = field(default_factory=ConfigKeys)

    layers: str = "layers"  # the last name of the module that holds the layers
    towers: tuple[str, ...] = ("visual", "vision_*", "audio_*")  # globs of the modules that are no language model
    mtp_modules: tuple[str, ...] = ("mtp", "mtp_*")  # globs of the modules that hold multi-token prediction layers

    block: str = "mlp"
    router: str = "gate"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    stacked: Stacking | None = None  # None if the release has a tensor for each expert and projection
    shared: str | None = None  # the shared expert
    shared_gate: str | None = None
    latent: tuple[str, ...] = ()  # optional projections before and after the routed experts

    activation: ActivationKind = "swiglu"
    activation_constants: ActivationConstants = field(default_factory=ActivationConstants)
    routing: Routing = field(default_factory=Routing)
    norm: str = "post_attention_layernorm"  # the RMS norm whose output the experts take
    norm_gain: Literal["weight", "one-plus-weight", "unknown"] = "weight"
    dense: str | None = None  # the MLP of a layer without experts, if it is not named as `block` is
    # Each inner tuple holds linears that the engines fuse into one matrix.
    attention: tuple[tuple[str, ...], ...] = (
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
        ("self_attn.q_b_proj",),
        ("self_attn.kv_b_proj",),
        ("self_attn.o_proj",),
    )
    # By engine. Only `moeconv.engines` reads these tables, as `FamilyRule`s.
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def projections(self) -> dict[str, str]:
        """The last name of the module of each projection: `gate` if there is one, `up` and `down`."""
        if Activation(self.activation).gated:
            return {"gate": self.gate, "up": self.up, "down": self.down}
        return {"up": self.up, "down": self.down}

    @property
    def stays_stacked(self) -> bool:
        return self.stacked is not None and self.stacked.stays_stacked

    def is_in_tower(self, name: str) -> bool:
        """Whether a tensor or module belongs to a vision or audio tower."""
        return _has_parent(name, self.towers)

    def is_in_mtp_module(self, name: str) -> bool:
        return _has_parent(name, self.mtp_modules)

    def activation_in(self, config: ModelConfig) -> Activation:
        """The experts' function, with the constants that this config gives it."""
        named = config.get("mlp_hidden_act") or config.get("hidden_act")
        if named is not None and str(named).lower() not in _CONFIG_NAMES[self.activation]:
            raise MoeconvError(
                f"config.json gives the activation {named!r}, but the family {self.name} computes "
                f"{self.activation}. Describe the model in a file and pass it with --family."
            )
        constants = self.activation_constants
        limit = config.number(constants.limit_key, constants.limit)
        return Activation(self.activation, alpha=constants.alpha, beta=constants.beta, limit=limit)

    def resume_key(self) -> object:
        """An object whose `repr` is part of the digest under which an unfinished conversion resumes."""
        from moeconv.models.families.version_1 import ResumeKey  # that module imports this one

        return ResumeKey(self)


# This serves for a `model_type` that has no file. It matches only per-expert tensors with the standard names,
# which leave nothing to guess.
STANDARD = Family("standard", norm_gain="unknown")


def _has_parent(name: str, globs: tuple[str, ...]) -> bool:
    parents = name.split(".")[:-1]
    return any(fnmatchcase(parent, glob) for parent in parents for glob in globs)
