"""A plan fixes every output tensor's name, dtype, shape, shard and offset before any weight is read."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from moeconv.conversion.outcome import MEASURED
from moeconv.conversion.planning.work import CopyWork, Work
from moeconv.models.model import Model
from moeconv.storage.checkpoint import Checkpoint
from moeconv.storage.shards import ShardPlan, plan_shards
from moeconv.storage.side_files import side_files
from moeconv.units import parse_size

_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Plan:
    model: Model  # the source
    works: list[Work]
    shards: ShardPlan
    configs: dict[str, bytes]  # by file name
    warnings: list[str]
    side_files: list[str] = field(default_factory=list)  # copied from the source
    format: str = "bf16"  # of the routed experts
    dialect: str | None = None
    serve_flags: dict[str, list[str]] = field(default_factory=dict)  # by engine that may load the output
    power_of_two: bool = False  # whether float32 block scales are rounded up to powers of two
    kv_cache: str | None = None  # the kind that the output declares
    kv_cache_scales: str | None = None  # where its scales come from, in the report's words, if it has any

    @property
    def measures_kv_cache(self) -> bool:
        return self.kv_cache_scales == MEASURED

    @property
    def nbytes(self) -> int:
        """The room that the output needs."""
        sizes = self.model.checkpoint.files.sizes
        return self.shards.nbytes + sum(sizes[name] for name in self.side_files)


def assemble(
    model: Model,
    works: list[Work],
    configs: dict[str, bytes],
    max_shard_size: int | str | None,
    warnings: list[str],
    *,
    format: str = "bf16",
    dialect: str | None = None,
) -> Plan:
    """Give every tensor that the works write its place in a shard."""
    max_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    groups = [group for work in works for group in work.shard_groups()]
    shards = plan_shards(groups, max_bytes, model.checkpoint.layout)
    return Plan(model, works, shards, configs, [*model.notices(), *warnings], format=format, dialect=dialect)


def with_copies(checkpoint: Checkpoint, works: list[Work], dropped: Iterable[str] = ()) -> list[Work]:
    """The works in order, with a copy of each tensor that none of them reads and that is not dropped."""
    taken = {tensor.name for work in works for tensor in work.reads()}.union(dropped)
    copies = [CopyWork(tensor) for name, tensor in checkpoint.tensors.items() if name not in taken]
    return in_order([*works, *copies])


def in_order(works: list[Work]) -> list[Work]:
    """Sort by name, so that the output does not depend on how the source was sharded. Layer 2 precedes layer 10."""
    return sorted(works, key=lambda work: _NUMBER.sub(lambda number: number[0].zfill(10), work.name))


def with_side_files(plan: Plan, include: str | Sequence[str]) -> Plan:
    """Add the files that are copied beside the weights, and the notices about those that are not."""
    beside = side_files(plan.model.checkpoint, include)
    return replace(plan, side_files=beside.copied, warnings=[*plan.warnings, *beside.notices])
