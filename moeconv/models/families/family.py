"""The facts about a kind of model: where it keeps its experts, and what they compute."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from moeconv.errors import MoeconvError
from moeconv.models.families.activation_rule import ActivationRule, kinds_called
from moeconv.models.families.config import ConfigKeys, ModelConfig
from moeconv.models.globs import matches
from moeconv.models.routing import Routing

Role = Literal["routed", "shared", "dense"]


@dataclass(frozen=True)
class Stacking:
    """How a family stacks all of a layer's experts in two tensors, or in three. Gate comes before up."""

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
    # Gate has this tensor of its own, and `gate_up` holds only up.
    gate: str | None = None
    # Each of the three tensors is the matrix `[experts * width, hidden]`, so down is transposed.
    flat: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The tensors, in the order gate, up, down."""
        if self.gate is None:
            return self.gate_up, self.down
        return self.gate, self.gate_up, self.down


@dataclass(frozen=True)
class Projections:
    """The last names of an MLP's linears."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Outline:
    """What a whole checkpoint looks like. Only checks read this, so it changes no output.

    Each tuple holds the full names under which a module is stored: transformers and a release may differ.
    """

    layers: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()
    final_norm: tuple[str, ...] = ()  # empty if the model has none
    head: tuple[str, ...] = ()
    ties_head_by_default: bool = False  # when the config lacks `tie_word_embeddings`
    # In every layer of every release, `input_layernorm` feeds attention and so bounds its input.
    usual_layers: bool = False


@dataclass(frozen=True)
class Family:
    """One file of `known/`, or one table of the user's `--family` file. The defaults are those of Qwen3-MoE.

    The names from `router` to `latent_norm` and those in `routing` follow `<layer>.<block>`, unless they begin with a
    slash. Those, and all others, follow the layer's name. `in_block` puts the whole name together.
    """

    name: str  # the `model_type` in config.json
    aliases: tuple[str, ...] = ()  # other values of `model_type`
    transformers_type: str | None = None  # the `model_type` under which transformers builds it, if that is another
    is_introspected: bool = False  # it has no file, and was read from the installed transformers
    is_from_user: bool = False  # it was read from a `--family` file
    config_keys: ConfigKeys = field(default_factory=ConfigKeys)
    outline: Outline | None = None

    layers: str = "layers"  # the last name of the module that holds the layers
    towers: tuple[str, ...] = ("visual", "vision_*", "audio_*")  # globs of the modules that are no language model
    towers_need_processor: bool = True  # False if the engines prepare images with code of their own
    mtp_modules: tuple[str, ...] = ("mtp", "mtp_*")  # globs of the modules that hold multi-token prediction layers
    mtp_body: str | None = None  # the child of an MTP layer that is laid out like any other layer, if it is not itself

    block: str = "mlp"  # empty if the experts lie directly under the layer
    router: str = "gate"
    router_has_expert_rows: bool = True  # False if it has further outputs, or is stored transposed
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    stacked: Stacking | None = None  # None if the release has a tensor for each expert and projection
    shared: str | None = None  # the shared expert, if it has a matrix for each projection
    shared_gate: str | None = None
    latent: tuple[str, ...] = ()  # optional projections before and after the routed experts
    latent_norm: str | None = None  # a norm between the first of them and the experts
    beside_experts: tuple[str, ...] = ()  # globs of the tensors under an `experts` that are no routed experts' weights
    # The engines' name for a second set of experts, which take the tokens of images. On disk they are numbered on
    # from the first set, under `experts`.
    vision_experts: str | None = None

    activation: ActivationRule = field(default_factory=ActivationRule)
    # By the config's `hidden_act`, for a family whose models differ in it. It then holds for every MLP.
    named_activations: dict[str, ActivationRule] = field(default_factory=dict)
    routing: Routing = field(default_factory=Routing)
    # The norm whose output bounds the experts' input. It is empty if they take the hidden states as they are.
    norm: str = "post_attention_layernorm"
    norm_gain: Literal["weight", "one-plus-weight", "unknown"] = "weight"
    dense: tuple[str, ...] = ()  # the MLPs that no router chooses, if they are not named as `block` is
    dense_norms: dict[str, str] = field(default_factory=dict)  # for those of them that `norm` does not feed
    # These four are None where the routed experts' own hold.
    shared_projections: Projections | None = None
    shared_activation: ActivationRule | None = None
    dense_projections: Projections | None = None
    dense_activation: ActivationRule | None = None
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
        """The last name of the module of each of an expert's projections: `gate` if there is one, `up` and `down`."""
        return self.projections_of("routed")

    def projections_of(self, role: Role) -> dict[str, str]:
        own = {"routed": None, "shared": self.shared_projections, "dense": self.dense_projections}[role]
        names = own or Projections(self.gate, self.up, self.down)
        if self._activation_of(role).gated:
            return {"gate": names.gate, "up": names.up, "down": names.down}
        return {"up": names.up, "down": names.down}

    def in_block(self, layer: str, name: str) -> str:
        """The whole name of something that follows the block, such as `router`, in the layer of this name."""
        if name.startswith("/") or not self.block:
            return f"{layer}.{name.removeprefix('/')}"
        return f"{layer}.{self.block}.{name}"

    @property
    def stays_stacked(self) -> bool:
        return self.stacked is not None and self.stacked.stays_stacked

    def is_in_tower(self, name: str) -> bool:
        """Whether a tensor or module belongs to a vision or audio tower."""
        return _has_parent(name, self.towers)

    def is_in_mtp_module(self, name: str) -> bool:
        return _has_parent(name, self.mtp_modules)

    def activation_rule(self, role: Role, config: ModelConfig) -> ActivationRule:
        """The rule for MLPs of this role. Raises `MoeconvError` if the config names another function."""
        named = config.first(config.keys.activation)
        if named is None:
            return self._activation_of(role)
        if str(named).lower() in self.named_activations:
            return self.named_activations[str(named).lower()]
        kinds = kinds_called(str(named))
        if self.activation.kind in kinds:
            return self._activation_of(role)
        if not kinds:
            raise MoeconvError(
                f"config.json gives the activation {named!r:.40}, which moeconv cannot compute, so it could not "
                "check a conversion of this model."
            )
        raise MoeconvError(
            f"config.json gives the activation {named!r}, but the family {self.name} computes "
            f"{self.activation.kind}. Describe the model in a file and pass it with --family."
        )

    def _activation_of(self, role: Role) -> ActivationRule:
        own = {"routed": None, "shared": self.shared_activation, "dense": self.dense_activation}[role]
        return own or self.activation

    def resume_key(self) -> object:
        """An object whose `repr` is part of the digest under which an unfinished conversion resumes."""
        from moeconv.models.families.version_1 import ResumeKey  # that module imports this one

        return ResumeKey(self)


# This serves for a `model_type` that has no file. It matches only per-expert tensors with the standard names,
# which leave nothing to guess.
STANDARD = Family("standard", norm_gain="unknown")


def _has_parent(name: str, globs: tuple[str, ...]) -> bool:
    return any(_matches_any(parent, globs) for parent in name.split(".")[:-1])


@lru_cache(maxsize=4096)  # a model's names are made of a few parts, each of which occurs thousands of times
def _matches_any(part: str, globs: tuple[str, ...]) -> bool:
    return matches(part, globs)
