"""The works that write the scales of a KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moeconv.conversion.planning.work import Work, WorkItem
from moeconv.models.kv_cache import CachedAttention
from moeconv.storage.header import TensorInfo
from moeconv.storage.shards import SameShard

if TYPE_CHECKING:
    from moeconv.conversion.execution.worker import ItemResult, Worker
    from moeconv.models.budget import Budget
    from moeconv.models.model import Model

_LARGEST_CODE = 448.0  # of E4M3
# Text that shows nothing but zeros must not give a scale of zero.
_LEAST_RANGE = 0.01


@dataclass(frozen=True)
class CarriedScaleWork(Work):
    """One of the source's scales, under the name that the output gives it. One that served both gets two."""

    source: TensorInfo
    targets: tuple[TensorInfo, ...]

    def reads(self) -> list[TensorInfo]:
        return [self.source]

    def shard_groups(self) -> list[SameShard]:
        return [SameShard(self.targets)]

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        return worker.copy_to(self.source, self.targets)


@dataclass(frozen=True)
class MeasuredScalesWork(Work):
    """One attention module's two scales. Calibration runs it once the text has passed that layer."""

    attention: CachedAttention
    keys: TensorInfo
    values: TensorInfo

    @property
    def name(self) -> str:
        return self.keys.name

    def reads(self) -> list[TensorInfo]:
        return []

    def shard_groups(self) -> list[SameShard]:
        return [SameShard([self.keys, self.values])]

    def items(self, model: Model, budget: Budget) -> list[WorkItem]:
        """The item reads nothing. It names a shard of its layer, by which the items are put in order."""
        shard = next(iter(self.attention.key_weight.parts.values())).file
        return [WorkItem(self, key=self.name, size=0, shards=[shard])]

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        key_range, value_range = (worker.input_amax[cache_amax_key(self.attention, part)] for part in "kv")
        if self.attention.is_latent:
            # Engines differ in whether they apply a latent's scale, and to what. With 1 they all agree, so it is
            # used wherever the latent fits.
            key_range = value_range = max(key_range, value_range, _LARGEST_CODE)
        ranges = {self.keys: key_range, self.values: value_range}
        return worker.write_scalars({place: max(amax, _LEAST_RANGE) / _LARGEST_CODE for place, amax in ranges.items()})


def cache_amax_key(attention: CachedAttention, part: str) -> str:
    """Name the module under which calibration keeps the largest key ("k") or value ("v")."""
    return f"{attention.module}.{part}_cache"
