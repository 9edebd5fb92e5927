"""A family is data: an entry of `known.toml`, or of a file that the user supplies."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

from moeconv import schema
from moeconv.errors import MoeconvError, require_version
from moeconv.models.activation import Activation, ActivationKind
from moeconv.models.families.config import ModelConfig
from moeconv.models.routing import Routing
from moeconv.paths import typed_path

FAMILY_FILE_VERSION = 1
_KNOWN = Path(__file__).with_name("known.toml")
# The config's names for the function inside each activation.
_CONFIG_NAMES = {
    "swiglu": ("silu", "swish", "swiglu"),
    "clamped-swiglu": ("silu", "swish", "swiglu"),
    "geglu": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "relu2": ("relu2",),
}


@dataclass(frozen=True)
class Stacking:
    """Experts stacked in two 3-D tensors. Gate comes before up."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # how the original release stores them; a source's own shapes decide on reading
    transposed_if_square: bool = True  # False where transformers goes by shape, and would not turn a square one
    interleaved: bool = False  # gate in the even outputs and up in the odd ones, instead of halves
    biases: bool = False  # `<name>_bias` beside each
    needs_fused_names: bool = False  # transformers loads no per-expert form
    stays_stacked: bool = False  # the engines load no per-expert form


@dataclass(frozen=True)
class Family:
    """Names follow `<layer>.` or, from `router` to `latent`, `<layer>.<block>.`."""

    name: str
    aliases: tuple[str, ...] = ()
    transformers_type: str | None = None  # its `model_type` there, if that is another
    block: str = "mlp"
    router: str = "gate"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    fused: Stacking | None = None
    shared: str | None = None
    shared_gate: str | None = None
    latent: tuple[str, ...] = ()  # optional projections before and after the routed experts
    activation: ActivationKind = "swiglu"
    routing: Routing = field(default_factory=Routing)
    norm: str = "post_attention_layernorm"  # the RMS norm whose output the experts take
    norm_gain: Literal["weight", "one-plus-weight", "unknown"] = "weight"
    dense: str | None = None  # a dense layer's MLP, if not `block`
    # Linears that the engines fuse stand together.
    attention: tuple[tuple[str, ...], ...] = (
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
        ("self_attn.q_b_proj",),
        ("self_attn.kv_b_proj",),
        ("self_attn.o_proj",),
    )
    sglang_fuses_shared_if: dict[str, int] | None = None  # config values; empty means always
    sglang_reads_shared_skip: bool = True  # and so does not fuse a skipped one, in the dialects that allow it
    router_quantized_in: tuple[str, ...] = ()  # engines that quantize a router which is not skipped
    vision_quantized_in: tuple[str, ...] = ()
    fused_in: tuple[str, ...] = ()  # as `not_in`: what loads quantized experts that are fused as `experts.gate_up_proj`
    also_skip: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by dialect
    not_in: tuple[str, ...] = ()  # globs over "<engine> <format> <dialect>": what does not load for this family

    @property
    def projections(self) -> dict[str, str]:
        gate = {"gate": self.gate} if Activation(self.activation).gated else {}
        return gate | {"up": self.up, "down": self.down}

    @property
    def stacked(self) -> Stacking | None:
        return self.fused

    def resume_key(self) -> object:
        """An object whose `repr` is part of the digest under which an unfinished conversion resumes."""
        return self

    @property
    def stays_stacked(self) -> bool:
        return self.fused is not None and self.fused.stays_stacked

    def loads(self, engine: str, fmt: str, dialect: str) -> bool:
        return not any(fnmatchcase(f"{engine} {fmt} {dialect}", pattern) for pattern in self.not_in)

    def loads_fused(self, engine: str, fmt: str, dialect: str) -> bool:
        return any(fnmatchcase(f"{engine} {fmt} {dialect}", pattern) for pattern in self.fused_in)

    def activation_in(self, config: ModelConfig) -> Activation:
        named = config.get("mlp_hidden_act") or config.get("hidden_act")
        if named is not None and str(named).lower() not in _CONFIG_NAMES[self.activation]:
            raise MoeconvError(
                f"config.json gives the activation {named!r}, but the family {self.name} computes "
                f"{self.activation}. Describe the model in a file and pass it with --family."
            )
        return Activation(self.activation, limit=config.number("swiglu_limit", Activation.limit))

    def sglang_fuses_shared(self, config: ModelConfig) -> bool:
        wanted = self.sglang_fuses_shared_if
        return wanted is not None and all(config.get(key) == value for key, value in wanted.items())


# For a `model_type` that has no entry. It matches per-expert standard names only, which leave nothing to guess.
STANDARD = Family("standard", norm_gain="unknown")


def family_of(config: ModelConfig, family_file: Path | None = None) -> Family:
    families = _from_file(typed_path(family_file)) if family_file else known_families()
    for model_type in config.model_types:
        for family in families.values():
            if model_type.lower() in (name.lower() for name in (family.name, *family.aliases)):
                return family
    if family_file:
        wanted = next(iter(config.model_types), "the model_type")
        raise MoeconvError(f"{family_file} has no table [{wanted}]. Name the table after config.json's model_type.")
    return STANDARD


@cache
def known_families() -> dict[str, Family]:
    tables = schema.read_toml(_KNOWN)
    return {name: _build(tables, name, _KNOWN) for name in tables}


def _from_file(path: Path) -> dict[str, Family]:
    tables = schema.lower_keys(schema.read_toml(path), f"{path}: ")
    require_version(tables.pop("version", FAMILY_FILE_VERSION), FAMILY_FILE_VERSION, path)
    if loose := [key for key, table in tables.items() if not isinstance(table, dict)]:
        raise MoeconvError(f"{path}: {loose[0]} stands outside a table. Put it under [<model_type>].")
    known = schema.read_toml(_KNOWN)
    parents = {name: schema.inherit(known, name) for name in known}
    return {
        name: _build(parents | {name: schema.lower_keys(table, f"{path}: {name}.")}, name, path)
        for name, table in tables.items()
    }


def _build(tables: dict[str, Any], name: str, path: Path) -> Family:
    table = schema.inherit(tables, name) | {"name": name, "aliases": tables[name].get("aliases", [])}
    return schema.build(Family, table, f"{path}: {name}.")
