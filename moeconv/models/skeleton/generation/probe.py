"""Builds a family's model under a changed config, and returns the names and shapes that it would be saved with."""

import copy
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion
from transformers.initialization import no_init_weights

from moeconv.models.families.config import config_levels
from moeconv.models.families.discovery import layer_pattern
from moeconv.models.families.introspection.building import BuiltModel, experts_in, model_class, trusted_config
from moeconv.models.families.introspection.disk_names import DiskNames
from moeconv.models.model import Model
from moeconv.models.skeleton.generation.arithmetic import Ledger
from moeconv.models.skeleton.skeleton import EMBEDDINGS, EXPERTS, HEAD, outer_name

Settings = dict[str, Any]  # the language model's table of a config
Tensors = dict[str, tuple[int, ...]]

_IN_LAYER = re.compile(r"(?P<layers>.+?)\.(?P<index>\d+)\.(?P<rest>.+)")
# The config decides how many of these there are, so they have no fixed names.
_NUMBERED = re.compile(r"\.\d+$|\.shard_\d+\.")
_USUAL_STACKS = ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Sample:
    settings: Settings
    outer: Tensors  # those outside the layers, by `outer_name`
    layers: list[Tensors]  # by their names within the layer
    formulas: dict[float, list[str]]  # all that the model's code worked out, by their values

    @property
    def names(self) -> list[set[str]]:
        return [set(tensors) for tensors in (self.outer, *self.layers)]


class Probe:
    """`seed` is an unquantized checkpoint of the family. Its names show what is an expert, and what is a tower."""

    def __init__(self, seed: Model) -> None:
        self._seed = seed
        self._raw_config = trusted_config(seed.checkpoint.config)
        self.settings: Settings = config_levels(self._raw_config)[0]
        self.layer_count = len(seed.layers)
        self.root = self._build(self.settings)
        self.spellings: dict[str, str] = {}  # from a name as it is saved to the name in memory, where they differ
        self._saved_names: dict[str, str] = {}  # the reverse, in full

        sources = DiskNames(BuiltModel(self.root, "", ""), seed.weights).sources
        routed = {
            name for layer in seed.layers for mlp in layer.mlps if mlp.role == "routed" for name in mlp.all_weights()
        }
        routed |= {f"{name}_bias" for name in routed}
        stacks = [_in_layer(name) for name, parts in sources.items() if parts[0].name in routed]
        self.layers_in_memory = stacks[0]["layers"]
        self._expert_stacks = {match["rest"] for match in stacks}
        for layer in self.root.get_submodule(self.layers_in_memory):  # a second set may share the first one's tensors
            self._expert_stacks |= {f"{name}.{stack}" for name in experts_in(layer) for stack in _USUAL_STACKS}
        # The seed knows better than transformers, which reverses some renamings too widely.
        self._seed_names = {
            _without_index(name): parts[0].name for name, parts in sources.items() if not parts[0].operations
        }
        self._tower_tensors = {name for name, parts in sources.items() if not self._is_own(name, parts[0].name)}
        transforms = get_model_conversion_mapping(self.root, add_legacy=False)
        # For the same reason nothing is split or joined, unless that happens to the seed's language model.
        own = [parts[0] for name, parts in sources.items() if name not in self._tower_tensors]
        converts = any(source.operations and source.name not in routed for source in own)
        unused = PrefixChange if converts else PrefixChange | WeightConverter
        self._transforms = [transform for transform in transforms if not isinstance(transform, unused)]

    def sample(self, settings: Settings) -> Sample | None:
        """Returns None if transformers rejects these settings."""
        ledger = Ledger()
        try:
            root = self._build(self._traced(settings, "", ledger), settings.get("hidden_size"))
            outer, layers = self._saved(root)
        except Exception:  # transformers validates a config in many ways
            return None
        return Sample(settings, outer, layers, dict(ledger.formulas))

    def _is_own(self, in_memory: str, saved: str) -> bool:
        """Whether a tensor belongs to the language model."""
        family = self._seed.family
        if outer_name(saved, family, self._seed.layers[0].name).startswith((EMBEDDINGS, HEAD)):
            return True
        return in_memory.startswith(self.layers_in_memory.rpartition(".")[0] + ".") and not family.is_in_tower(saved)

    def _traced(self, value: Any, formula: str, ledger: Ledger) -> Any:
        if formula == "per_layer_config" and value:
            return {layer: self._traced(own, "", ledger) for layer, own in value.items()}
        if isinstance(value, dict):
            return {
                key: self._traced(item, f"{formula}.{key}".lstrip("."), ledger) if key.isidentifier() else item
                for key, item in value.items()
            }
        if isinstance(value, list):
            is_by_layer = len(value) in (self.layer_count, 2 * self.layer_count)
            places = ["layer"] * len(value) if is_by_layer else range(len(value))
            return [self._traced(item, f"{formula}[{at}]", ledger) for item, at in zip(value, places, strict=True)]
        return ledger.number(value, formula) if type(value) in (int, float) else value

    def _build(self, settings: Settings, hidden_size: Any = None) -> Any:
        raw = copy.deepcopy(self._raw_config)
        own = config_levels(raw)[0]
        if own is not raw and hidden_size:  # a tower may have to end in the language model's width
            _replace_number(raw, self.settings["hidden_size"], hidden_size)
        own.clear()
        own.update(copy.deepcopy(settings))
        model_type = self._raw_config["model_type"]
        with warnings.catch_warnings(action="ignore"), torch.device("meta"), no_init_weights():
            config = transformers.CONFIG_MAPPING[model_type].from_dict(raw)
            return model_class(model_type)._from_config(
                config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
            )

    def _saved(self, root: Any) -> tuple[Tensors, list[Tensors]]:
        state = {}
        with_experts = set()
        for name, tensor in root.state_dict().items():
            match = _IN_LAYER.fullmatch(name)
            if match and match["layers"] == self.layers_in_memory and match["rest"] in self._expert_stacks:
                with_experts.add(int(match["index"]))
            elif name not in self._tower_tensors:
                state[name] = tensor

        saved = {self._saved_names[name]: tensor for name, tensor in state.items() if name in self._saved_names}
        saved |= self._convert(root, {name: tensor for name, tensor in state.items() if name not in self._saved_names})
        family = self._seed.family
        pattern = layer_pattern(family)
        outer: Tensors = {}
        layers: dict[int, Tensors] = {index: {EXPERTS: ()} for index in with_experts}
        for name, tensor in saved.items():
            if family.is_in_tower(name) or family.is_in_mtp_module(name) or _NUMBERED.search(name):
                continue
            if match := pattern.match(name):
                layers.setdefault(int(match[2]), {})[name[match.end() :]] = tuple(tensor.shape)
            else:
                outer[outer_name(name, family, self._seed.layers[0].name)] = tuple(tensor.shape)
        return outer, [layers[index] for index in range(len(layers))]

    def _convert(self, root: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Converts as `save_pretrained` does. That is slow, so plain renamings are remembered."""
        if not state:
            return {}
        root._weight_conversions = self._transforms
        names_in_memory = {id(tensor): name for name, tensor in state.items()}
        saved = {}
        for name, tensor in revert_weight_conversion(root, state).items():
            in_memory = names_in_memory.get(id(tensor))
            saved_name = self._as_in_seed(name, in_memory)
            saved[saved_name] = tensor
            if in_memory:
                self._saved_names[in_memory] = saved_name
                self._note_spelling(saved_name, in_memory)
        return saved

    def _as_in_seed(self, name: str, in_memory: str | None) -> str:
        match = _IN_LAYER.fullmatch(name)
        if not match or (in_memory and not in_memory.startswith(f"{self.layers_in_memory}.")):
            return name
        rest = match["rest"]
        if in_memory and _without_index(in_memory) in self._seed_names and name not in self._seed.weights:
            rest = _in_layer(self._seed_names[_without_index(in_memory)])["rest"]
        layers = self._seed.layers[0].name.rpartition(".")[0] if in_memory else match["layers"]
        return f"{layers}.{match['index']}.{rest}"

    def _note_spelling(self, saved: str, in_memory: str) -> None:
        if in_memory.startswith(f"{self.layers_in_memory}."):
            if not _IN_LAYER.fullmatch(saved):
                return
            saved, in_memory = _in_layer(saved)["rest"], _in_layer(in_memory)["rest"]
        else:
            family = self._seed.family
            saved = outer_name(saved, family, self._seed.layers[0].name)
            in_memory = outer_name(in_memory, family, f"{self.layers_in_memory}.0")
        if saved != in_memory:
            self.spellings[saved] = in_memory


def _in_layer(name: str) -> re.Match[str]:
    match = _IN_LAYER.fullmatch(name)
    assert match, f"{name} lies in no layer"
    return match


def _without_index(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name, count=1)


def _replace_number(table: dict[str, Any], old: int, new: int) -> None:
    for key, value in table.items():
        if isinstance(value, dict):
            _replace_number(value, old, new)
        elif type(value) is int and value == old and re.search("hidden_size|out_dim|in_dim|output_dim|input_size", key):
            table[key] = new
