"""Puts works together: whatever they leave alone is copied, and every tensor gets its place."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moeconv.conversion.planning.work import CopyWork, Work, writes
from moeconv.models.dialects.dialect import Contents
from moeconv.models.dialects.registry import DIALECTS, with_quantization_config
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.skip_list import skip_list
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG, Checkpoint
from moeconv.storage.output import json_bytes
from moeconv.storage.shards import ShardPlan, plan_shards
from moeconv.storage.side_files import side_files
from moeconv.units import parse_size


@dataclass(frozen=True)
class Plan:
    model: Model
    works: list[Work]
    shards: ShardPlan
    configs: dict[str, bytes]  # by file name
    warnings: list[str]
    side_files: list[str] = field(default_factory=list)
    format: str = "bf16"
    dialect: str | None = None
    serve_flags: dict[str, list[str]] = field(default_factory=dict)  # by engine that loads the output
    power_of_two: bool = False  # whether float32 block scales are rounded up to powers of two

    @property
    def nbytes(self) -> int:
        return self.shards.nbytes + sum(self.model.checkpoint.files.sizes[name] for name in self.side_files)


def with_copies(checkpoint: Checkpoint, works: list[Work], dropped: Iterable[str] = ()) -> list[Work]:
    taken = {tensor.name for work in works for tensor in work.reads()}.union(dropped)
    copies = [CopyWork(tensor) for name, tensor in checkpoint.tensors.items() if name not in taken]
    return in_order([*works, *copies])


def in_order(works: list[Work]) -> list[Work]:
    """By name, so that the output does not depend on how the source was sharded."""
    return sorted(works, key=lambda work: _natural(work.reads()[0].name))


def declare(
    model: Model, works: list[Work], modules: dict[StorageScheme, list[str]], power_of_two: bool = False
) -> dict[str, bytes]:
    """`config.json` and the dialect's own files, for an output that holds `modules` quantized."""
    dialect = DIALECTS[next(iter(modules)).dialect]
    quantized = {module for names in modules.values() for module in names}
    also = list(model.family.also_skip.get(dialect.name, ()))
    for _, routed in model.routed:
        if routed.module not in quantized:
            also += [routed.module, *(name for each in routed.projections for name in routed.modules(each))]
    if any(".self_attn." in module for module in quantized):
        also = [entry for entry in also if "self_attn" not in entry]
    skip = skip_list((tensor for work in works for tensor in writes(work)), also)
    contents = Contents(modules, skip, model.config.dtype, power_of_two)
    config = dialect.declare(contents)
    files = {CONFIG: with_quantization_config(model.checkpoint.config, config), **dialect.extra_files(config, contents)}
    return {name: json_bytes(value) for name, value in files.items()}


def assemble(
    model: Model,
    works: list[Work],
    configs: dict[str, bytes],
    max_shard_size: int | str | None,
    warnings: list[str],
    **rest: Any,
) -> Plan:
    shards = plan_shards(
        [bundle for work in works for bundle in work.bundles()],
        None if max_shard_size is None else parse_size(max_shard_size),
    )
    return Plan(model, works, shards, configs, [*model.notices(), *warnings], **rest)


def with_side_files(plan: Plan, include: str | Sequence[str]) -> Plan:
    beside = side_files(plan.model.checkpoint, include)
    return replace(plan, side_files=beside.copied, warnings=[*plan.warnings, *beside.notices])


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(10), name)
