"""A checkpoint's config and the place of each of its tensors, from headers alone."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.storage.file_layouts import FILE_LAYOUTS, TRANSFORMERS, FileLayout, file_layout_of
from moeconv.storage.files import Files
from moeconv.storage.header import TensorInfo, read_header
from moeconv.storage.limits import MAX_TENSORS

CONFIG = TRANSFORMERS.config
ADAPTER_CONFIG = "adapter_config.json"
_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")


@dataclass(frozen=True)
class Checkpoint:
    """`index` gives the shard of each tensor as the index file claims it, and is empty if there is no such file."""

    files: Files
    config: dict[str, Any]
    shards: list[str]
    tensors: dict[str, TensorInfo]
    index: dict[str, str] = field(default_factory=dict)
    layout: FileLayout = TRANSFORMERS

    @property
    def nbytes(self) -> int:
        return sum(self.files.sizes[shard] for shard in self.shards)


def open_checkpoint(files: Files) -> Checkpoint:
    """Read the config and every shard's header. A missing, damaged or contradictory file raises `Malformed`."""
    _refuse_adapter(files)
    layout = file_layout_of(files.sizes)
    if layout.config not in files.sizes:
        raise Malformed(
            "file-missing", CONFIG, f"{files.label} has no {CONFIG}. Give the folder that holds a finished model."
        )
    config = files.read_json(layout.config)
    index = _read_index(files, layout.index) if layout.index in files.sizes else {}
    shards = sorted(set(index.values())) or _unindexed_shards(files, layout)
    missing = [shard for shard in shards if shard not in files.sizes]
    if missing:
        raise Malformed(
            "file-missing", missing, f"{files.label} lacks the shard {listing(missing)}. Download or copy it again."
        )

    tensors = _read_headers(files, shards)
    absent = [name for name in index if name not in tensors]
    if absent:
        raise Malformed(
            "index-mismatch",
            absent,
            f"{files.show(layout.index)} lists {listing(absent)}, which {index[absent[0]]} does not hold. "
            "Download or save the model again.",
        )
    return Checkpoint(files, config, shards, tensors, index, layout)


def _read_headers(files: Files, shards: list[str]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    pool = ThreadPoolExecutor(4)  # Several requests at once hide the Hub's latency.
    try:
        for header in pool.map(lambda shard: read_header(files, shard), shards):
            for tensor in header:
                first = tensors.setdefault(tensor.name, tensor)
                if first is not tensor:
                    raise Malformed(
                        "tensor-duplicated",
                        tensor.name,
                        f"{tensor.name} is in two shards, {first.file} and {tensor.file}. Remove the stale one.",
                    )
            if len(tensors) > MAX_TENSORS:
                raise Malformed(
                    "over-limit", tensor.file, f"{files.label} has over {MAX_TENSORS:,} tensors, which is the limit."
                )
    finally:
        pool.shutdown(cancel_futures=True)
    return tensors


def _refuse_adapter(files: Files) -> None:
    """transformers applies an adapter that lies beside the weights, so the weights alone are another model."""
    top_level = [name for name in (*files.sizes, *files.unfollowed_links) if "/" not in name]
    found = [name for name in top_level if name.lower().startswith((ADAPTER_CONFIG, "adapter_model."))]
    if found:
        raise MoeconvError(
            f"{files.label} holds an adapter ({listing(found)}), and moeconv would read the model without it. "
            "Merge it into its base model first, for example with PEFT's merge_and_unload(), "
            "save the result in a new folder, and use that."
        )


def _read_index(files: Files, file_name: str) -> dict[str, str]:
    index = files.read_json(file_name).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise Malformed(
            "file-damaged", file_name, f"{files.show(file_name)} has no usable weight_map. Download or save it again."
        )
    for shard in set(index.values()):
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts:
            raise Malformed(
                "path-escapes",
                shard,
                f"{files.show(file_name)} names {shard}, a path out of the folder. Do not trust it.",
            )
    return index


def _unindexed_shards(files: Files, layout: FileLayout) -> list[str]:
    """Return the shards of a checkpoint that has no index. A numbered series is returned whole, gaps included."""
    if layout.single_shard in files.sizes:
        return [layout.single_shard]
    present = [name for name in files.sizes if name.endswith(".safetensors") and "/" not in name]
    if layout.is_among(files.sizes) and any(other.is_among(files.sizes) for other in FILE_LAYOUTS if other != layout):
        present = list(filter(layout.is_shard, present))
    if not present and not any(name.endswith((".bin", ".pt", ".pth", ".gguf")) for name in files.sizes):
        raise Malformed(
            "file-missing", layout.single_shard, f"{files.label} has no weights. Download or copy it again."
        )
    if not present:
        raise MoeconvError(
            f"{files.label} has no .safetensors file. moeconv does not read pickled weights (.bin, .pt): "
            "save the model as safetensors first."
        )
    for match in filter(None, map(_NUMBERED.fullmatch, present)):
        stem, number, tail, last = match.groups()
        expected = (f"{stem}{index:0{len(number)}}{tail}" for index in range(1, int(last) + 1))
        found = (name for name in present if name.startswith(stem))
        return sorted({*found, *expected})
    return present
