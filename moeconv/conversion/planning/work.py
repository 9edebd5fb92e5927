"""The kinds of work. Each names what it reads and what it writes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.matrices import Piece, Placed
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import Matrices
from moeconv.storage.header import TensorInfo
from moeconv.storage.shards import Bundle


class ExpertSource(Protocol):
    @property
    def spec(self) -> MlpSpec: ...

    @property
    def format(self) -> Format | None: ...

    @property
    def has_input_scales(self) -> bool: ...

    def tensors(self) -> list[TensorInfo]: ...

    def load(self, folder: Path, chosen: range, device: torch.device) -> ExpertWeights[Matrices]: ...


class ExpertTarget(Protocol):
    @property
    def format(self) -> Format | None: ...

    @property
    def has_input_scales(self) -> bool: ...

    def bundles(self) -> list[Bundle]: ...

    def pieces(self, experts: ExpertWeights[Matrices], chosen: range, placed: Placed) -> Iterator[Piece]: ...

    def input_scale_pieces(self, first: float, down: float, placed: Placed) -> Iterator[Piece]: ...


@dataclass(frozen=True)
class CopyWork:
    tensor: TensorInfo

    def reads(self) -> list[TensorInfo]:
        return [self.tensor]

    def bundles(self) -> list[Bundle]:
        return [[[self.tensor]]]


@dataclass(frozen=True)
class StackWork:
    """Small tensors, copied into one."""

    sources: tuple[TensorInfo, ...]
    target: TensorInfo

    def reads(self) -> list[TensorInfo]:
        return list(self.sources)

    def bundles(self) -> list[Bundle]:
        return [[[self.target]]]


@dataclass(frozen=True)
class LinearsWork:
    """Matrices that are quantized together, since an engine fuses them; or one that is renamed or decoded."""

    sources: tuple[StoredWeight, ...]
    targets: tuple[StoredWeight, ...]

    def reads(self) -> list[TensorInfo]:
        return [part for weight in self.sources for part in weight.parts.values()]

    def bundles(self) -> list[Bundle]:
        return [[[part] for part in weight.parts.values()] for weight in self.targets]


@dataclass(frozen=True)
class ExpertsWork:
    layer: Layer
    source: ExpertSource
    target: ExpertTarget

    @property
    def needs_kernel(self) -> bool:
        """Whether a fused kernel should check the result."""
        for_kernel = self.target.format is not None or isinstance(self.target, PackedMlp)
        return for_kernel and self.source.spec.role == "routed"

    def reads(self) -> list[TensorInfo]:
        return self.source.tensors()

    def bundles(self) -> list[Bundle]:
        return self.target.bundles()


Work = CopyWork | StackWork | LinearsWork | ExpertsWork


def writes(work: Work) -> list[TensorInfo]:
    return [tensor for bundle in work.bundles() for stack in bundle for tensor in stack]


def planned_weight(
    name: str, shape: tuple[int, ...], scheme: StorageScheme | None, input_scale: bool = True
) -> StoredWeight:
    """A weight of the output: BF16 if it has no spelling."""
    if scheme is None:
        return StoredWeight(name, shape, {"values": TensorInfo(name, "BF16", shape)})
    parts = DIALECTS[scheme.dialect].tensors(scheme, name.removesuffix(".weight"), shape)
    if not input_scale:
        parts.pop("input_scale", None)
    return StoredWeight(name, shape, parts, scheme)
