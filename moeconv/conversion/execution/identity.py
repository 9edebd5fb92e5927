"""Everything that decides a job's bytes and checks. Unfinished work is resumed only under an equal identity."""

import re
from dataclasses import dataclass
from typing import Any

from moeconv.storage.checkpoint import CONFIG, Checkpoint
from moeconv.storage.output import digest

_V1_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|pkl|gguf|h5|msgpack|onnx|npz)(\.index\.json)?$", re.I)
_V1_NOT_COPIED = {
    CONFIG,
    "hf_quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "recipe.yaml",
    "params.json",
    "moeconv-report.json",
    "moeconv-report.html",
    "moeconv-eval.json",
    "moeconv-unpack.json",
    "moeconv-recipe.toml",
}


@dataclass(frozen=True)
class Identity:
    checkpoint: Checkpoint
    digests: dict[str, str]  # under the names by which a change is reported

    def changes_since(self, earlier: dict[str, Any]) -> list[str]:
        """Name what differs from the digests that an earlier run's journal holds."""
        changes = [name for name, value in self.digests.items() if earlier.get(name) != value]
        if "source" in changes and earlier.get("source") == _version_1_source(self.checkpoint):
            changes.remove("source")
        return changes


def _version_1_source(checkpoint: Checkpoint) -> str:
    """A journal of version 1 knew its source by the size and time of the shards and of nearly every other file."""
    files = checkpoint.files
    if files.revision:
        return digest(files.revision, checkpoint.config)
    other_models = {name.partition("/")[0] for name in files.sizes if "/" in name and _V1_WEIGHTS.search(name)}

    def counted(name: str) -> bool:
        if name in checkpoint.shards:
            return True
        return not (name in _V1_NOT_COPIED or _V1_WEIGHTS.search(name) or name.partition("/")[0] in other_models)

    stamps = [(name, size, files.modified(name)) for name, size in files.sizes.items() if counted(name)]
    return digest(stamps, checkpoint.config)
