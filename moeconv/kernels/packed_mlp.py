"""A layer's experts as a packed checkpoint stores them: `<module>.fc1_weight` and so on, stacked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from moeconv.errors import MoeconvError
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.packing import MATRICES, Packed, Packing
from moeconv.models.dialects.scheme import SCALARS
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.matrices import Piece, Placed
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.storage.header import TensorInfo
from moeconv.storage.shards import Bundle
from moeconv.storage.tensors import DTYPE_NAMES, read_stack, rows_of


@dataclass(frozen=True)
class PackedMlp:
    """The canonical scalars are kept beside the kernel's, since a reciprocal or a maximum cannot be undone."""

    canonical: StoredMlp
    kernel: Kernel
    writes_kept_scalars: bool = False  # otherwise they are copied from a source
    placed: Placed | None = None  # to read from

    @property
    def spec(self) -> MlpSpec:
        return self.canonical.spec

    @property
    def format(self) -> Format | None:
        return self.canonical.format

    @property
    def has_input_scales(self) -> bool:
        return self.canonical.has_input_scales

    @property
    def packing(self) -> Packing:
        canonical = self.canonical
        return Packing(self.kernel.layout, self.format, canonical.activation, self.spec.hidden, self.spec.intermediate)

    @cached_property
    def outline(self) -> dict[str, TensorInfo]:
        tensors = self.packing.outline(self.spec.count, self.canonical.has_biases, self.has_input_scales)
        return {
            key: TensorInfo(f"{self.spec.module}.{key}", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
            for key, tensor in tensors.items()
        }

    @cached_property
    def kept_scalars(self) -> dict[TensorInfo, list[TensorInfo]]:
        """Each stacked tensor, and the canonical scalars whose bytes fill it."""
        kept = {}
        for stack in self.canonical.stacks:
            for part in SCALARS:
                if scalars := [weight.parts[part] for weight in self.canonical.of(stack) if part in weight.parts]:
                    if len({(each.dtype, each.shape) for each in scalars}) > 1:
                        raise MoeconvError(
                            f"{scalars[0].name} and its siblings differ in dtype or shape. Save them alike."
                        )
                    shape = (len(scalars), *scalars[0].shape)
                    kept[TensorInfo(f"{self.spec.module}.original_{stack}_{part}", scalars[0].dtype, shape)] = scalars
        return kept

    def scalar_places(self, placed: Placed) -> dict[str, TensorInfo]:
        """Where each canonical scalar lies, within its stacked tensor."""
        places = {}
        for stacked, scalars in self.kept_scalars.items():
            whole = placed[stacked.name]
            for at, scalar in enumerate(scalars):
                places[scalar.name] = scalar._replace(file=whole.file, offset=whole.offset + at * scalar.nbytes)
        return places

    def tensors(self) -> list[TensorInfo]:
        return list(self.outline.values())

    def bundles(self) -> list[Bundle]:
        return [[[tensor]] for tensor in (*self.tensors(), *(self.kept_scalars if self.writes_kept_scalars else ()))]

    def pieces(self, experts: ExpertWeights[Matrices], chosen: range, placed: Placed) -> Iterator[Piece]:
        require_one_global_scale(experts, self.spec.module, chosen.start)
        for key, tensor in self.packing.pack(experts).items():
            yield [rows_of(placed[self.outline[key].name], chosen.start, chosen.stop)], tensor
        if self.writes_kept_scalars and self.kept_scalars:
            scalars_only = self.canonical.with_parts(lambda part: part in SCALARS)
            yield from scalars_only.pieces(experts, chosen, self.scalar_places(placed))

    def input_scale_pieces(self, first: float, down: float, placed: Placed) -> Iterator[Piece]:
        for matrix, scale in zip(MATRICES, (first, down), strict=True):
            yield [placed[self.outline[f"{matrix}_input_scale"].name]], torch.full((self.spec.count,), scale)
        yield from self.canonical.input_scale_pieces(first, down, self.scalar_places(placed))

    def read(self, folder: Path, chosen: range, device: torch.device) -> Packed:
        assert self.placed is not None
        return {
            key: read_stack(folder, [rows_of(self.placed[tensor.name], chosen.start, chosen.stop)], device)[0]
            for key, tensor in self.outline.items()
        }

    def load(self, folder: Path, chosen: range, device: torch.device) -> ExpertWeights[Matrices]:
        return self.packing.unpack(self.read(folder, chosen, device))

    def stored_in(self, placed: Placed) -> "PackedMlp":
        for wanted in (*self.tensors(), *self.kept_scalars):
            found = placed.get(wanted.name)
            if found is None or found[1:3] != wanted[1:3]:
                raise MoeconvError(
                    f"{wanted.name} is absent, or is not {wanted.dtype} {list(wanted.shape)}. Pack the model again."
                )
        return replace(self, placed=placed)


def require_one_global_scale(experts: ExpertWeights[Matrices], module: str, first: int) -> None:
    gate, up = experts.gate, experts.up
    if isinstance(gate, QuantizedTensor) and isinstance(up, QuantizedTensor) and up.global_scale is not None:
        for index in torch.as_tensor(up.global_scale != gate.global_scale).nonzero()[:1]:
            raise MoeconvError(
                f"{module}, expert {first + int(index)}: gate and up have different global scales, and a fused kernel "
                f"takes one. Run `moeconv quantize --format {up.format.name}` on the checkpoint first."
            )
