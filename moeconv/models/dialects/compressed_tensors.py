"""The compressed-tensors library's format, which llm-compressor writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from moeconv.models.dialects import packed_integers
from moeconv.models.dialects.dialect import Config, Contents, Dialect, tables, unknown_keys
from moeconv.models.dialects.patterns import matches_pattern
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.numerics.elements import Integer
from moeconv.storage.header import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

# The keys of a group's `weights` that tell one format from another.
_IDENTITY = ("num_bits", "strategy", "group_size", "block_structure")
_USUAL_ARGUMENTS: Config = {"type": "float", "symmetric": True}
_GROUP_KEYS = ("format", "input_activations", "targets", "weights")
_ARGUMENT_KEYS = (
    *_IDENTITY,
    "actorder",
    "dynamic",
    "observer",
    "observer_kwargs",
    "scale_dtype",
    "symmetric",
    "type",
    "zp_dtype",
)
# A transform at any other location has to run at inference.
_FOLDED_LOCATIONS = ("weight_input", "weight_output")


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors")
    scalar_shape = (1,)
    keys = (
        "config_groups",
        "format",
        "global_compression_ratio",
        "ignore",
        "kv_cache_scheme",
        "provider",
        "quantization_status",
        "sparsity_config",
        "transform_config",
        "version",
    )

    def unknown_settings(self, config: Config) -> list[str]:
        unknown = super().unknown_settings(config)
        if self.is_rotated(config) and not _is_folded(config["transform_config"]):
            unknown.append("transform_config")
        sparsity = config.get("sparsity_config")
        if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
            unknown.append("sparsity_config")
        for group in tables(config.get("config_groups")):
            unknown += unknown_keys(group, _GROUP_KEYS, "config_groups.*.")
            for part in ("weights", "input_activations"):
                if isinstance(group.get(part), dict):
                    unknown += unknown_keys(group[part], _ARGUMENT_KEYS, f"config_groups.*.{part}.")
            if _is_reordered(group) and group["weights"].get("type") != "int":
                unknown.append("config_groups.*.weights.actorder")
        return unknown

    def is_rotated(self, config: Config) -> bool:
        return config.get("transform_config") not in (None, {}, {"config_groups": {}})

    def declare(self, contents: Contents) -> Config:
        is_mixed = len(contents.modules) > 1
        groups = {}
        for number, (scheme, modules) in enumerate(contents.modules.items()):
            groups[f"group_{number}"] = {
                "targets": [_target(module) for module in modules] if is_mixed else ["Linear"],
                "format": scheme.config["format"],
                "weights": _weight_arguments(scheme),
                "input_activations": _arguments(scheme.config.get("input_activations")),
            }
        formats = {scheme.config["format"] for scheme in contents.modules}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": contents.skip,
        }

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        return any(_group_declares(group, scheme) for group in _groups(config))

    def declared(self, config: Config, family: str | None = None) -> list[StorageScheme]:
        reordered = [group for group in _groups(config) if _is_reordered(group)]
        return [
            replace(scheme, reordered=True)
            if _holds_integers(scheme) and any(_group_declares(group, scheme) for group in reordered)
            else scheme
            for scheme in super().declared(config, family)
        ]

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        kinds = []
        for group in _groups(config):
            weights, inputs = group.get("weights"), group.get("input_activations")
            if isinstance(weights, dict) and not any(_group_declares(group, scheme) for scheme in declared):
                with_inputs = f" with {_in_words(inputs)} inputs" if isinstance(inputs, dict) else ""
                kinds.append(_in_words(weights) + with_inputs)
        return kinds

    def target_lists(self, config: Config) -> list[Any]:
        return [group.get("targets") for group in tables(config.get("config_groups"))]

    def settings_of(self, config: Config, module: str) -> Config | None:
        """The first group that targets the module's name counts, and otherwise the last that targets its class."""
        groups = [group for group in _groups(config) if isinstance(group.get("targets"), list)]
        by_name = (group for group in groups if any(_names(target, module) for target in group["targets"]))
        by_class = (group for group in reversed(groups) if "Linear" in group["targets"])
        group = next(by_name, None) or next(by_class, None)
        return config | {"config_groups": {"group": group}}

    def tensors(self, scheme: StorageScheme, module: str, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
        if _holds_integers(scheme):
            return packed_integers.tensors(scheme, module, shape)
        return super().tensors(scheme, module, shape)

    def recognize(
        self, scheme: StorageScheme, codes: TensorInfo, tensors: Mapping[str, TensorInfo]
    ) -> StoredWeight | None:
        if _holds_integers(scheme):
            return packed_integers.recognize(scheme, codes, tensors)
        return super().recognize(scheme, codes, tensors)

    def load_part(self, weight: StoredWeight, part: str, stored: Tensor) -> Tensor:
        if weight.scheme and _holds_integers(weight.scheme):
            return packed_integers.load_part(weight, weight.scheme, part, stored)
        return stored

    def store_part(self, weight: StoredWeight, part: str, values: Tensor) -> Tensor:
        if weight.scheme and _holds_integers(weight.scheme):
            return packed_integers.store_part(weight, weight.scheme, part, values)
        return values


def _holds_integers(scheme: StorageScheme) -> bool:
    return isinstance(scheme.format.coding.element, Integer)


def _groups(config: Config) -> list[Config]:
    """Each has its `format`, which older configs give only once."""
    groups = tables(config.get("config_groups"))
    return [group | {"format": group.get("format") or config.get("format")} for group in groups]


def _is_reordered(group: Config) -> bool:
    """Whether a block's columns are not neighbours."""
    weights = group.get("weights")
    if not isinstance(weights, dict) or weights.get("strategy") == "channel":
        return False
    return str(weights.get("actorder")).lower() in ("true", "group", "dynamic")


def _names(target: Any, module: str) -> bool:
    if isinstance(target, str) and target.startswith("re:"):
        return matches_pattern(target.removeprefix("re:"), module)
    return bool(target == module)


def _in_words(arguments: Config) -> str:
    words = f"{arguments.get('type')}{arguments.get('num_bits')} by {arguments.get('strategy')}"
    if arguments.get("strategy") == "group":
        words += f" of {arguments.get('group_size')}"
    return words if arguments.get("symmetric", True) else f"asymmetric {words}"


def _group_declares(group: Config, scheme: StorageScheme) -> bool:
    weights, inputs = group.get("weights"), group.get("input_activations")
    wanted = _weight_arguments(scheme)
    if not isinstance(weights, dict) or weights.get("type") != wanted["type"]:
        return False
    same_weights = all(weights.get(key) == wanted[key] for key in _IDENTITY if key in wanted)
    if wanted["type"] == "int" and not (_has_same_integers(weights, inputs, scheme) and _packs_alike(group, scheme)):
        return False
    has_static_inputs = isinstance(inputs, dict) and inputs.get("dynamic") is not True
    return same_weights and has_static_inputs == (scheme.format.activations == "static")


def _has_same_integers(weights: Config, inputs: Any, scheme: StorageScheme) -> bool:
    """The same integer codes make another format with zero points, or with another type of activations."""
    if weights.get("symmetric", True) != _weight_arguments(scheme)["symmetric"]:
        return False
    wanted_inputs = _arguments(scheme.config.get("input_activations"))
    if wanted_inputs is None or not isinstance(inputs, dict):
        return wanted_inputs is None and not inputs
    inputs = {"symmetric": True} | inputs
    return all(inputs.get(key) == wanted_inputs[key] for key in ("type", "num_bits", "strategy", "symmetric"))


def _packs_alike(group: Config, scheme: StorageScheme) -> bool:
    """A group that names no packing may have any."""
    packing = "int-quantized" if group["format"] == "naive-quantized" else group["format"]
    return packing in (None, "mixed-precision", scheme.config["format"])


def _is_folded(transforms: Any) -> bool:
    """Whether the stored weights hold every transform already, so that the model needs none at inference."""
    schemes = tables(transforms.get("config_groups")) if isinstance(transforms, dict) else []
    for scheme in schemes:
        steps = scheme.get("apply")
        if not isinstance(steps, list):
            return False
        if not all(isinstance(step, dict) and step.get("location") in _FOLDED_LOCATIONS for step in steps):
            return False
    return bool(schemes)


def _weight_arguments(scheme: StorageScheme) -> Config:
    """The group size comes from the format, so that one scheme serves a format in all of its group sizes."""
    arguments: Config = _USUAL_ARGUMENTS | scheme.config["weights"]
    coding = scheme.format.coding
    if coding.zero_points:
        arguments |= {"symmetric": False, "zp_dtype": "torch.int8"}
    if arguments["strategy"] == "group":
        arguments |= {"group_size": coding.block[1]} if coding.block[1] else {"strategy": "channel"}
    return arguments


def _arguments(particular: Config | None) -> Config | None:
    return None if particular is None else _USUAL_ARGUMENTS | particular


def _target(module: str) -> str:
    """A pattern is needed, because the engines change prefixes and look for a layer's experts under several names."""
    from_layers_on = module[max(module.find("layers."), 0) :]
    return rf"re:(.*\.)?{re.escape(from_layers_on)}(\..*)?$"
