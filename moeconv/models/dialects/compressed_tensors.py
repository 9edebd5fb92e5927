"""The compressed-tensors library's format, which llm-compressor writes."""

import re
from typing import Any

from moeconv.models.dialects.dialect import Config, Contents, Dialect, tables, unknown_keys
from moeconv.models.dialects.scheme import StorageScheme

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
            weights = group.get("weights")
            if isinstance(weights, dict) and weights.get("actorder") in (True, "group", "dynamic"):
                unknown.append("config_groups.*.weights.actorder")  # a block's columns are then not neighbours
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
        return any(_group_declares(group, scheme) for group in tables(config.get("config_groups")))

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        kinds = []
        for group in tables(config.get("config_groups")):
            weights = group.get("weights")
            if isinstance(weights, dict) and not any(_group_declares(group, scheme) for scheme in declared):
                kinds.append(f"{weights.get('type')}{weights.get('num_bits')} by {weights.get('strategy')}")
        return kinds

    def target_lists(self, config: Config) -> list[Any]:
        return [group.get("targets") for group in tables(config.get("config_groups"))]


def _group_declares(group: Config, scheme: StorageScheme) -> bool:
    weights, inputs = group.get("weights"), group.get("input_activations")
    wanted = _weight_arguments(scheme)
    if not isinstance(weights, dict) or weights.get("type") != wanted["type"]:
        return False
    same_weights = all(weights.get(key) == wanted[key] for key in _IDENTITY if key in wanted)
    if wanted["type"] == "int" and not _has_same_integers(weights, inputs, scheme):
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
    return all(inputs.get(key) == wanted_inputs[key] for key in ("type", "num_bits"))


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
    if arguments["strategy"] == "group":
        arguments["group_size"] = scheme.format.coding.block[1]
    return arguments


def _arguments(particular: Config | None) -> Config | None:
    return None if particular is None else _USUAL_ARGUMENTS | particular


def _target(module: str) -> str:
    """A pattern is needed, because the engines change prefixes and look for a layer's experts under several names."""
    from_layers_on = module[max(module.find("layers."), 0) :]
    return rf"re:(.*\.)?{re.escape(from_layers_on)}(\..*)?$"
