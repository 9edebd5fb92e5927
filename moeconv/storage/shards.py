"""Gives every output tensor its shard and offset before any is written."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from moeconv.storage.file_layouts import TRANSFORMERS, FileLayout
from moeconv.storage.header import ITEM_BYTES, TensorInfo
from moeconv.storage.limits import MAX_HEADER_BYTES

_ENTRY_BYTES = 128  # A tensor's entry in the header takes this much, less its name.
# Writes to one file queue behind each other, so by default even a small model gets several shards.
_DEFAULT_SHARD_COUNT = 16
_SMALLEST_DEFAULT_SHARD = 150_000_000
_LARGEST_DEFAULT_SHARD = 5_000_000_000


class SameShard:
    """Tensors that must lie in one shard, such as a matrix's codes and its scales."""

    __slots__ = ("continues_stack", "tensors")

    def __init__(self, tensors: Iterable[TensorInfo], continues_stack: bool = False) -> None:
        self.tensors = tuple(tensors)
        self.continues_stack = continues_stack

    @classmethod
    def stacked(cls, groups: Iterable[Iterable[TensorInfo]]) -> list["SameShard"]:
        """Make a `SameShard` of each group, for groups that are written together, such as a layer's experts.

        The groups must list their tensors in the same order. Within a shard, the first tensors of all groups lie side
        by side, then the second ones, and so on. The codes of many experts can then be written in one call.
        """
        return [cls(tensors, continues_stack=index > 0) for index, tensors in enumerate(groups)]


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes  # Everything before the first tensor, the length prefix included.
    nbytes: int


@dataclass(frozen=True)
class ShardPlan:
    shards: list[Shard]
    tensors: dict[str, TensorInfo]  # By name, each with its file and offset.

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    def index(self) -> dict[str, Any]:
        """Return the content of the index file."""
        return {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in self.tensors.values())},
            "weight_map": {name: self.tensors[name].file for name in sorted(self.tensors)},
        }


def plan_shards(groups: Sequence[SameShard], max_bytes: int | None, layout: FileLayout = TRANSFORMERS) -> ShardPlan:
    """Fill shards with the groups, in order. A shard exceeds `max_bytes` only when a single group does.

    Very many small tensors start a new shard sooner, because safetensors refuses a header over its limit.
    """
    contents = _fill_shards(groups, max_bytes)
    shards = []
    placed: dict[str, TensorInfo] = {}
    for number, tensors in enumerate(contents, 1):
        shard, placed_here = _lay_out(layout.shard_name(number, len(contents)), tensors)
        shards.append(shard)
        placed |= placed_here
    return ShardPlan(shards, placed)


def _fill_shards(groups: Sequence[SameShard], max_bytes: int | None) -> list[list[TensorInfo]]:
    """Return each shard's tensors. The tensors at the same position in a stack's groups are neighbours."""
    data_sizes = [sum([tensor.nbytes for tensor in group.tensors]) for group in groups]
    if max_bytes is None:
        share = sum(data_sizes) // _DEFAULT_SHARD_COUNT
        max_bytes = min(max(share, _SMALLEST_DEFAULT_SHARD), _LARGEST_DEFAULT_SHARD)

    shards: list[dict[tuple[int, int], list[TensorInfo]]] = []  # The keys are a stack's number and a position.
    stack_number = 0
    free = 0
    free_in_header = 0
    for group, data_size in zip(groups, data_sizes, strict=True):
        size = data_size
        size_in_header = 0
        for tensor in group.tensors:
            size += len(tensor.name) + _ENTRY_BYTES
            size_in_header += len(json.dumps(tensor.name)) + _ENTRY_BYTES
        if size > free or size_in_header > free_in_header:
            shards.append(defaultdict(list))
            free = max_bytes - _ENTRY_BYTES
            free_in_header = MAX_HEADER_BYTES - _ENTRY_BYTES
        free -= size
        free_in_header -= size_in_header
        if not group.continues_stack:
            stack_number += 1
        for position, tensor in enumerate(group.tensors):
            shards[-1][stack_number, position].append(tensor)
    return [[tensor for neighbours in shard.values() for tensor in neighbours] for shard in shards]


def _lay_out(name: str, tensors: list[TensorInfo]) -> tuple[Shard, dict[str, TensorInfo]]:
    """Return the shard that holds these tensors, and the tensors by name with their file and offset filled in."""
    # The format allows no gaps, so wide dtypes go first to keep every tensor aligned.
    tensors = sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor.dtype])
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts = []
    end = 0
    for tensor in tensors:
        start = end
        end += tensor.nbytes
        starts.append(start)
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text

    placed = {
        tensor.name: TensorInfo(tensor.name, tensor.dtype, tensor.shape, name, len(header) + start)
        for tensor, start in zip(tensors, starts, strict=True)
    }
    return Shard(name, header, len(header) + end), placed
