"""Which files travel with the weights: the tokenizer, templates, processor configs, model code, licence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from moeconv.errors import listing
from moeconv.storage.checkpoint import CONFIG, Checkpoint
from moeconv.storage.files import LFS_POINTER, refuse_lfs_pointer
from moeconv.storage.output import EVALUATION, REPORT, REPORT_PAGE

UNPACK_RECORD = "moeconv-unpack.json"
RESCALING = "moeconv-rescaling.json"
CHOSEN_RECIPE = "moeconv-recipe.toml"
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|pkl|gguf|h5|msgpack|onnx|npz)(\.index\.json)?$", re.I)
# These describe the source's weights, and would contradict the new ones.
_STALE = {
    CONFIG,
    "hf_quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "recipe.yaml",
    "params.json",  # makes the engines look for Mistral's consolidated weights
    REPORT,
    REPORT_PAGE,
    EVALUATION,
    UNPACK_RECORD,
    CHOSEN_RECIPE,
}


def describes_weights(name: str) -> bool:
    """Whether the file holds weights, or is true of one set of weights only."""
    return name in _STALE or bool(_WEIGHTS.search(name))


@dataclass(frozen=True)
class SideFiles:
    copied: list[str]
    notices: list[str]  # what was left behind, and why


def side_files(checkpoint: Checkpoint, include: str | Sequence[str] = ()) -> SideFiles:
    """Choose the files that travel with the weights."""
    files = checkpoint.files
    paths = [PurePosixPath(name) for name in files.sizes]
    # A subfolder with weights is another copy of the model, such as `original/` or an earlier output.
    other_models = {path.parts[0] for path in paths if len(path.parts) > 1 and _WEIGHTS.search(path.name)}
    # The Hub's cache links every file to a store beside the snapshot.
    stores = {(files.folder / name).resolve().parent for name in (CONFIG, *checkpoint.shards)}
    wanted, outside = [], []
    for path in paths:
        if describes_weights(str(path)) or path.parts[0] in other_models:
            continue
        target = (files.folder / path).resolve()
        if not target.is_relative_to(files.folder) and target.parent not in stores:
            outside.append(str(path))
            continue
        if target.exists() and len(path.parts) == 1 and not path.name.endswith((".png", ".jpg", ".pdf")):
            refuse_lfs_pointer(files.read(str(path), 0, len(LFS_POINTER)), files.show(str(path)))
        wanted.append(str(path))
    notices = []
    if outside:
        notices.append(f"{listing(outside)} links out of the model's folder and is left behind.")
    return SideFiles(wanted, notices)
