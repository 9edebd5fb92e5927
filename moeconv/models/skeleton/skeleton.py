"""A family's skeleton, as the files of `known/` hold it."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec

from moeconv import schema
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import Family, Outline
from moeconv.models.families.registry import family_of
from moeconv.models.skeleton.formulas import Keys, keys_in

KNOWN = Path(__file__).with_name("known")
# Stands for a layer's routed experts, which are read and checked with the family's table.
EXPERTS = "<experts>"
EMBEDDINGS, FINAL_NORM, HEAD = "<embeddings>", "<final norm>", "<head>"
ANY_SHAPE = "..."
EVERY_FAMILY = "every_family"  # the table of amendments that the others are laid over


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that a layer, or the model around its layers, has all of or none of."""

    tensors: dict[str, str]  # the formula of each one's shape
    when: str | None = None  # the condition on the config under which it is there, if one is known
    # Where that does not decide, it is there if this holds. `has` names another part by its first tensor.
    beside: str | None = None

    @property
    def name(self) -> str:
        return next(iter(self.tensors))


@dataclass(frozen=True)
class Skeleton:
    """The fields down to `never_shorter` are generated. `amendments.toml` gives the others.

    It may also add `spellings`, and `aliases` of the config's keys.
    """

    outer: tuple[TensorGroup, ...]
    layer: tuple[TensorGroup, ...]
    layers_in_memory: str  # transformers also loads the layers under this name
    keys: Keys = field(default_factory=Keys)
    spellings: dict[str, str] = field(default_factory=dict)  # from another name of a tensor to its name here
    never_longer: tuple[str, ...] = ()  # the lists that transformers rejects with more entries than layers
    never_shorter: tuple[str, ...] = ()

    released_as: dict[str, str] = field(default_factory=dict)  # where transformers saves a tensor by another name
    # By a glob of tensors, the condition under which releases or engines depart from transformers. Nothing is then
    # asked of those tensors.
    exempt: dict[str, str] = field(default_factory=dict)
    # The engines whose loaders raise on a tensor that the skeleton lacks. If there are none, releases may have such.
    strays_stop: tuple[str, ...] = ()
    text_names_stop: tuple[str, ...] = ()  # on a text model's names under a vision config
    vision_names_stop: tuple[str, ...] = ()  # on the reverse
    # For a family that borrows another's skeleton, globs of the tensors for which that holds.
    only: tuple[str, ...] = ()
    # For a list by layer that releases give under other keys, the condition under which an entry has each value.
    older_forms: dict[str, dict[str, str]] = field(default_factory=dict)

    @cached_property
    def keys_in_use(self) -> set[str]:
        keys = {key for part in (*self.outer, *self.layer) for shape in part.tensors.values() for key in keys_in(shape)}
        return keys | {alias for key in keys for alias in self.keys.aliases.get(key, ())}


def skeleton_of(family: Family) -> Skeleton | None:
    """Returns None for a family without a file, and for one that a user's table has changed."""
    usual = family_of(ModelConfig({"model_type": family.name}))
    fields = (
        "name",
        "outline",
        "layers",
        "block",
        "router",
        "shared",
        "norm",
        "attention",
        "dense",
        "gate",
        "up",
        "down",
    )
    return _skeleton(family.name) if all(getattr(family, key) == getattr(usual, key) for key in fields) else None


@cache
def _skeleton(name: str) -> Skeleton | None:
    own = dict(_amendments().get(name, {}))
    name = own.pop("borrows", name)
    path = KNOWN / f"{name}.toml"
    if not path.exists():
        return None
    generated = schema.read_toml(path)
    amendments = _amendments()[EVERY_FAMILY] | _amendments().get(name, {}) | own
    aliases = generated.setdefault("keys", {}).setdefault("aliases", {})
    for key, spellings in amendments.pop("aliases", {}).items():
        aliases[key] = [*aliases.get(key, ()), *spellings]
    released = {released: saved for saved, released in amendments.get("released_as", {}).items()}
    amendments["spellings"] = generated.get("spellings", {}) | amendments.get("spellings", {}) | released
    return msgspec.convert(generated | amendments, Skeleton)


@cache
def _amendments() -> dict[str, dict[str, Any]]:
    return schema.read_toml(Path(__file__).with_name("amendments.toml"))


def outer_name(name: str, family: Family, layer: str) -> str:
    """Returns the skeleton's name for a tensor outside the layers. `layer` is the name of any layer."""
    parent = "".join(f"{part}." for part in layer.split(".")[:-2])
    module, _, parameter = name.rpartition(".")
    for role, modules in outline_modules(family).items():
        for usual in modules:
            # A text model may be saved without the prefix of a multimodal one, so only the last name must agree.
            last = usual.rpartition(".")[2]
            if module in (usual, parent + last) or (role == HEAD and f".{module}".endswith(f".{last}")):
                return f"{role}.{parameter}"
    return name.removeprefix(parent)


def outline_modules(family: Family) -> dict[str, tuple[str, ...]]:
    outline = family.outline or Outline()
    return {EMBEDDINGS: outline.embeddings, FINAL_NORM: outline.final_norm, HEAD: outline.head}
