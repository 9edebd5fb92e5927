"""Gives every output tensor its shard and offset before any is written."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moeconv.storage.checkpoint import SINGLE_SHARD
from moeconv.storage.header import ITEM_BYTES, TensorInfo
from moeconv.storage.limits import MAX_HEADER_BYTES

_ENTRY_BYTES = 128  # a header entry, less its name
# Writes to one file queue behind each other, so even a small model gets several.
_USUAL_COUNT, _USUAL_BYTES = 16, (150_000_000, 5_000_000_000)


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes
    nbytes: int


@dataclass(frozen=True)
class ShardPlan:
    shards: list[Shard]
    tensors: dict[str, TensorInfo]

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    def index(self) -> dict[str, Any]:
        return {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in self.tensors.values())},
            "weight_map": {name: self.tensors[name].file for name in sorted(self.tensors)},
        }


# Stacks of equal length. Tensor i of each (one expert's) shares a shard; within it, a stack is contiguous.
Bundle = Sequence[Sequence[TensorInfo]]


def plan_shards(bundles: Sequence[Bundle], max_bytes: int | None) -> ShardPlan:
    """A shard exceeds `max_bytes` only when one tensor, or one matrix with its scales, does.

    Very many small tensors start a new shard sooner, because safetensors refuses a header over its limit.
    """
    if max_bytes is None:
        total = sum(len(stack) * stack[0].nbytes for bundle in bundles for stack in bundle)
        max_bytes = min(max(total // _USUAL_COUNT, _USUAL_BYTES[0]), _USUAL_BYTES[1])
    contents: list[list[tuple[tuple[int, int], TensorInfo]]] = []
    free = free_in_header = 0
    for number, bundle in enumerate(bundles):
        for together in zip(*bundle, strict=True):
            size = sum(tensor.nbytes + len(tensor.name) + _ENTRY_BYTES for tensor in together)
            size_in_header = sum(len(json.dumps(tensor.name)) + _ENTRY_BYTES for tensor in together)
            if size > free or size_in_header > free_in_header:
                contents.append([])
                free, free_in_header = max_bytes - _ENTRY_BYTES, MAX_HEADER_BYTES - _ENTRY_BYTES
            free -= size
            free_in_header -= size_in_header
            contents[-1] += [((number, stack), tensor) for stack, tensor in enumerate(together)]

    plan = ShardPlan([], {})
    for number, members in enumerate(contents, 1):
        name = f"model-{number:05}-of-{len(contents):05}.safetensors" if len(contents) > 1 else SINGLE_SHARD
        # Wide dtypes first keeps every tensor aligned, since the format allows no gaps.
        members.sort(key=lambda member: (-ITEM_BYTES[member[1].dtype], member[0]))
        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for _, tensor in members:
            span = [end, end := end + tensor.nbytes]
            entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = len(text).to_bytes(8, "little") + text
        plan.shards.append(Shard(name, header, len(header) + end))
        for _, tensor in members:
            offset = len(header) + entries[tensor.name]["data_offsets"][0]
            plan.tensors[tensor.name] = tensor._replace(file=name, offset=offset)
    return plan
