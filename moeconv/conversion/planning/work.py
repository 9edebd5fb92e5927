"""The kinds of work that a plan holds.

Each kind says what it reads and writes, splits itself into work items, runs them and reports on them. So no caller
needs to know which kind it has. This module imports no torch: the arithmetic is the worker's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moeconv.conversion.outcome import Outcome, layer_report
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.stored import StoredWeight
from moeconv.report import Change, LayerReport
from moeconv.storage.header import TensorInfo
from moeconv.storage.shards import SameShard
from moeconv.verification.checks.kernel_check import LayerKind

if TYPE_CHECKING:
    from moeconv.conversion.execution.worker import ItemResult, Worker
    from moeconv.kernels.packed_mlp import PackedMlp
    from moeconv.models.budget import Budget
    from moeconv.models.dialects.scheme import StorageScheme
    from moeconv.models.families.structure import Layer, MlpSpec
    from moeconv.models.matrices import Piece, Placed
    from moeconv.models.model import Model
    from moeconv.models.stored_mlp import StoredMlp
    from moeconv.numerics.formats import Format

_ROLES_IN_WORDS = {"routed": "routed experts", "shared": "shared experts", "dense": "dense MLPs"}


@dataclass(frozen=True, eq=False)
class WorkItem:
    """The part of a work that one thread does at a time, and that the journal records as done."""

    work: Work
    key: str  # in the journal; it begins with the name of a tensor or module
    size: int  # the bytes that it reads
    shards: list[str]  # the source's shards that it reads
    expert_range: range = range(0)


class Work(ABC):
    """A piece of a plan. The defaults suit work that is done in one go and changes no weight."""

    @abstractmethod
    def reads(self) -> list[TensorInfo]:
        """Return the source's tensors that this work replaces."""

    @abstractmethod
    def shard_groups(self) -> list[SameShard]:
        """Return the output's tensors, in the groups that must share a shard."""

    @abstractmethod
    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        """Do one of this work's items."""

    @property
    def name(self) -> str:
        """That of a tensor, which tells this work from the others and decides its place among them."""
        return self.reads()[0].name

    def writes(self) -> list[TensorInfo]:
        return [tensor for group in self.shard_groups() for tensor in group.tensors]

    def items(self, model: Model, budget: Budget) -> list[WorkItem]:
        """Split this work into items that fit the memory budget."""
        tensors = self.reads()
        shards = sorted({tensor.file for tensor in tensors})
        return [WorkItem(self, key=tensors[0].name, size=_nbytes(tensors), shards=shards)]

    def target_mlps(self) -> list[StoredMlp]:
        """Return the MLPs that this work writes, in their canonical form even if they are then packed."""
        return []

    def target_linears(self) -> list[tuple[StoredWeight, ...]]:
        """Return the matrices that this work writes. Those that an engine fuses stand together."""
        return []

    def kernel_layers(self, model: Model) -> list[LayerKind]:
        """Return the kinds of layer for which this work needs a fused kernel to check it."""
        return []

    @property
    def stores_input_scales(self) -> bool:
        """Whether this work writes input scales, which text can measure."""
        return False

    def fittable_experts(self) -> list[ExpertsWork]:
        """Return the experts here that a calibrated rounding can fit to text."""
        return []

    def change(self) -> Change | None:
        """Return this work's row in the report's summary, if it changes any weights."""
        return None

    def report(self, outcomes: list[Outcome]) -> LayerReport | None:
        """Merge the outcomes of this work's items."""
        return None

    def final_pieces(self, report: LayerReport, placed: Placed) -> Iterable[Piece]:
        """Return what can be written only when all of this work's items are done."""
        return ()


@dataclass(frozen=True)
class CopyWork(Work):
    """One tensor that is copied as it is."""

    tensor: TensorInfo

    def reads(self) -> list[TensorInfo]:
        return [self.tensor]

    def shard_groups(self) -> list[SameShard]:
        return [SameShard([self.tensor])]

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        return worker.copy(self.tensor)


@dataclass(frozen=True)
class StackWork(Work):
    """Small tensors that are copied into one."""

    sources: tuple[TensorInfo, ...]
    target: TensorInfo

    def reads(self) -> list[TensorInfo]:
        return list(self.sources)

    def shard_groups(self) -> list[SameShard]:
        return [SameShard([self.target])]

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        return worker.stack(self.sources, self.target)


@dataclass(frozen=True)
class LinearsWork(Work):
    """Matrices that are quantized together because an engine fuses them, or one that is renamed or decoded."""

    sources: tuple[StoredWeight, ...]
    targets: tuple[StoredWeight, ...]

    @property
    def module(self) -> str:
        return self.sources[0].module

    @property
    def format(self) -> Format | None:
        return self.targets[0].format

    def reads(self) -> list[TensorInfo]:
        return [part for weight in self.sources for part in weight.parts.values()]

    def shard_groups(self) -> list[SameShard]:
        return [SameShard(weight.parts.values()) for weight in self.targets]

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        return worker.convert_linears(self)

    def target_linears(self) -> list[tuple[StoredWeight, ...]]:
        return [self.targets]

    @property
    def stores_input_scales(self) -> bool:
        return "input_scale" in self.targets[0].parts

    def change(self) -> Change:
        # `convert` moves the routed experts one matrix at a time.
        kind = _ROLES_IN_WORDS["routed"] if ".experts." in self.sources[0].name else "linears"
        return _change(self, kind, self.format, matrices=len(self.targets))

    def report(self, outcomes: list[Outcome]) -> LayerReport:
        return layer_report(self.module, self.sources[0].format, self.format, outcomes)


@dataclass(frozen=True)
class TableWork(LinearsWork):
    """One lookup table that is decoded, a band of rows at a time."""

    def items(self, model: Model, budget: Budget) -> list[WorkItem]:
        (table,) = self.sources
        shards = sorted({tensor.file for tensor in self.reads()})
        return [
            WorkItem(self, f"{table.name}[{band.start}:{band.stop}]", table.rows(band).nbytes, shards, band)
            for band in table.bands()
        ]

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        return worker.decode_rows(self.sources[0], expert_range)

    def change(self) -> Change:
        return _change(self, "lookup tables", None, matrices=1)


@dataclass(frozen=True)
class ExpertsWork(Work):
    """A layer's routed experts, or one shared or dense MLP. It is done a group of experts at a time."""

    layer: Layer
    source: StoredMlp | PackedMlp
    target: StoredMlp

    @property
    def spec(self) -> MlpSpec:
        return self.source.spec

    @property
    def module(self) -> str:
        return self.spec.module

    @property
    def format(self) -> Format | None:
        return self.target.format

    @property
    def written_as(self) -> StoredMlp | PackedMlp:
        """The form that the experts take on the disk."""
        return self.target

    @property
    def needs_kernel(self) -> bool:
        """Whether a fused kernel should check the result."""
        return self.format is not None and self.spec.role == "routed"

    def reads(self) -> list[TensorInfo]:
        return self.source.tensors()

    def shard_groups(self) -> list[SameShard]:
        return self.written_as.shard_groups()

    def writes(self) -> list[TensorInfo]:
        return self.target.tensors()  # far quicker than through the groups

    def run(self, worker: Worker, expert_range: range) -> ItemResult:
        return worker.convert_experts(self, expert_range)

    def items(self, model: Model, budget: Budget) -> list[WorkItem]:
        size = _nbytes(self.reads())
        common_shards = self._shards_for_every_group(model)
        return [
            WorkItem(
                self,
                key=f"{self.module}[{expert_range.start}:{expert_range.stop}]",
                size=size * len(expert_range) // self.spec.count,
                shards=sorted(common_shards | self._shards_of_group(model, expert_range)),
                expert_range=expert_range,
            )
            for expert_range in budget.groups(self.spec)
        ]

    def target_mlps(self) -> list[StoredMlp]:
        return [self.target]

    def kernel_layers(self, model: Model) -> list[LayerKind]:
        if not self.needs_kernel:
            return []
        return [LayerKind(self.format, self.spec.activation, model.stored(self.spec).has_biases)]

    @property
    def stores_input_scales(self) -> bool:
        return self.format is not None and self.target.has_input_scales

    def fittable_experts(self) -> list[ExpertsWork]:
        # Text is not run through MTP layers.
        if self.format and self.format.fits_to_text and self.spec.role == "routed" and not self.layer.is_mtp:
            return [self]
        return []

    def change(self) -> Change:
        matrices = self.spec.count * len(self.spec.projections)
        return _change(self, _ROLES_IN_WORDS[self.spec.role], self.format, matrices)

    def report(self, outcomes: list[Outcome]) -> LayerReport:
        return layer_report(self.module, self.source.format, self.format, outcomes)

    def final_pieces(self, report: LayerReport, placed: Placed) -> Iterable[Piece]:
        """All of a layer's experts share their input scales, so those depend on every group."""
        if report.input_scale and report.down_input_scale:
            return self.written_as.input_scale_pieces(report.input_scale, report.down_input_scale, placed)
        return ()

    def _shards_of_group(self, model: Model, expert_range: range) -> set[str]:
        stored = model.stored(self.spec)
        weights = (weight for stack in stored.stacks for weight in stored.of(stack, expert_range))
        return {part.file for weight in weights for part in weight.parts.values()}

    def _shards_for_every_group(self, model: Model) -> set[str]:
        """Return the shards of the biases, and of the weights from which input scales are estimated."""
        names = [f"{name}_bias" for name in self.spec.stacked or ()]
        names += model.bounding_weights(self.layer, self.spec)
        return {part.file for name in names if name in model.weights for part in model.weights[name].parts.values()}


@dataclass(frozen=True)
class PackWork(ExpertsWork):
    """Routed experts that are written in a kernel's layout."""

    packed: PackedMlp

    @property
    def written_as(self) -> PackedMlp:
        return self.packed

    @property
    def needs_kernel(self) -> bool:
        return True

    def writes(self) -> list[TensorInfo]:
        return Work.writes(self)  # not the canonical tensors


@dataclass(frozen=True)
class UnpackWork(ExpertsWork):
    """Routed experts that are read from a kernel's layout."""

    def _shards_of_group(self, model: Model, expert_range: range) -> set[str]:
        # The model's original tensors lie in no shard, so their names do not tell where the packed ones are.
        return set(model.checkpoint.shards)


def target_mlps(works: Iterable[Work]) -> dict[str, StoredMlp]:
    """Return the MLPs that these works write, by module. Those that are decoded to BF16 have no format."""
    return {mlp.spec.module: mlp for work in works for mlp in work.target_mlps()}


def target_linears(works: Iterable[Work]) -> list[tuple[StoredWeight, ...]]:
    """Return the matrices that these works write. Those that are decoded to BF16 have no format."""
    return [weights for work in works for weights in work.target_linears()]


def planned_weight(
    name: str,
    shape: tuple[int, ...],
    scheme: StorageScheme | None,
    input_scale: bool = True,
    source: StoredWeight | None = None,
) -> StoredWeight:
    """Describe a weight of the output, which is BF16 if it has no storage scheme.

    With `input_scale` false, the weight gets no input scale even if its scheme has one. Scales that come from
    `source` unchanged keep their dtype.
    """
    if scheme is None:
        return StoredWeight(name, shape, {"values": TensorInfo(name, "BF16", shape)})
    parts = DIALECTS[scheme.dialect].tensors(scheme, name.removesuffix(".weight"), shape)
    if not input_scale:
        parts.pop("input_scale", None)
    if source and source.format and scheme.format.coding.keeps_scales_of(source.format.coding):
        parts["block_scales"] = parts["block_scales"]._replace(dtype=source.parts["block_scales"].dtype)
    return StoredWeight(name, shape, parts, scheme)


def _change(work: Work, kind: str, fmt: Format | None, matrices: int) -> Change:
    return Change(
        weights=kind,
        format=fmt.name if fmt else "bf16",
        matrices=matrices,
        bytes_before=_nbytes(work.reads()),
        bytes_after=_nbytes(work.writes()),
    )


def _nbytes(tensors: list[TensorInfo]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
