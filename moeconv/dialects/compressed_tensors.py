"""The compressed-tensors library's format, which llm-compressor writes."""

import re

from moeconv.dialects.dialect import Config, Contents, Dialect, tables
from moeconv.dialects.spelling import Spelling

_IDENTITY = ("num_bits", "strategy", "group_size", "block_structure")


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors")
    scalar_shape = (1,)

    def declare(self, contents: Contents) -> Config:
        mixed = len(contents.modules) > 1
        groups = {
            f"group_{number}": {
                "targets": [_target(module) for module in modules] if mixed else ["Linear"],
                "format": spelling.config["format"],
                "weights": _arguments(spelling.config["weights"]),
                "input_activations": _arguments(spelling.config.get("input_activations")),
            }
            for number, (spelling, modules) in enumerate(contents.modules.items())
        }
        formats = {spelling.config["format"] for spelling in contents.modules}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": contents.skip,
        }

    def declares(self, config: Config, spelling: Spelling) -> bool:
        wanted = spelling.config["weights"]
        for group in tables(config.get("config_groups")):
            weights, inputs = group.get("weights"), group.get("input_activations")
            if isinstance(weights, dict) and weights.get("type") == "float":
                same_weights = all(weights.get(key) == wanted[key] for key in _IDENTITY if key in wanted)
                static = isinstance(inputs, dict) and inputs.get("dynamic") is not True
                if same_weights and static == (spelling.format.activations == "static"):
                    return True
        return False


def _arguments(particular: Config | None) -> Config | None:
    return particular and {"type": "float", "symmetric": True, **particular}


def _target(module: str) -> str:
    """A pattern, because the engines change prefixes and look for a layer's experts under several names."""
    tail = module[max(module.find("layers."), 0) :]
    return rf"re:(.*\.)?{re.escape(tail)}(\..*)?$"
