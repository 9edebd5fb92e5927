"""A layer's experts as a packed checkpoint stores them: stacked, under names such as `<module>.fc1_weight`.

Planning and `inspect` use only the names and shapes, so torch is imported by the methods that handle values.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from moeconv.errors import MoeconvError
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layout import MATRICES
from moeconv.kernels.shapes import PackedShapes
from moeconv.models.dialects.scheme import SCALARS
from moeconv.storage.header import TensorInfo, rows_of
from moeconv.storage.shards import SameShard

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    import torch

    from moeconv.kernels.packing import Packed, Packing
    from moeconv.models.experts import ExpertWeights
    from moeconv.models.families.structure import MlpSpec
    from moeconv.models.matrices import Piece, Placed
    from moeconv.models.stored_mlp import StoredMlp
    from moeconv.numerics.formats import Format
    from moeconv.numerics.tensor import Matrices


@dataclass(frozen=True)
class PackedMlp:
    """One layer's packed tensors in a checkpoint, or in a planned one.

    The canonical global scales and input scales are kept beside the kernel's, since a reciprocal or a maximum cannot
    be undone exactly.
    """

    canonical: StoredMlp
    kernel: Kernel
    writes_kept_scalars: bool = False  # otherwise they are copied from the source
    placed: Placed = field(default_factory=dict)  # where an existing checkpoint holds the tensors; see `stored_in`

    @property
    def spec(self) -> MlpSpec:
        return self.canonical.spec

    @property
    def format(self) -> Format | None:
        return self.canonical.format

    @property
    def has_input_scales(self) -> bool:
        return self.canonical.has_input_scales

    @cached_property
    def shapes(self) -> PackedShapes:
        spec = self.spec
        return PackedShapes(self.kernel.layout, self.format, self.canonical.activation, spec.hidden, spec.intermediate)

    @cached_property
    def packing(self) -> Packing:
        from moeconv.kernels.packing import Packing

        spec = self.spec
        return Packing(self.kernel.layout, self.format, self.canonical.activation, spec.hidden, spec.intermediate)

    @cached_property
    def outline(self) -> dict[str, TensorInfo]:
        """The kernel's tensors, by their names within the module, such as `fc1_weight`."""
        tensors = self.shapes.outline(
            self.spec.count, biases=self.canonical.has_biases, input_scales=self.has_input_scales
        )
        return {tensor.name: tensor._replace(name=f"{self.spec.module}.{tensor.name}") for tensor in tensors}

    @cached_property
    def kept_scalars(self) -> dict[TensorInfo, list[TensorInfo]]:
        """Each stacked tensor of kept scalars, and the canonical scalars whose bytes fill it."""
        kept = {}
        for projection in self.canonical.stacks:
            weights = self.canonical.of(projection)
            for part in SCALARS:
                scalars = [weight.parts[part] for weight in weights if part in weight.parts]
                if scalars:
                    kept[_stack_of(scalars, f"{self.spec.module}.original_{projection}_{part}")] = scalars
        return kept

    def scalar_places(self, placed: Placed) -> dict[str, TensorInfo]:
        """Return where each canonical scalar lies within its stacked tensor, by the scalar's name."""
        places = {}
        for stacked, scalars in self.kept_scalars.items():
            start = placed[stacked.name]
            for index, scalar in enumerate(scalars):
                places[scalar.name] = scalar._replace(file=start.file, offset=start.offset + index * scalar.nbytes)
        return places

    def tensors(self) -> list[TensorInfo]:
        """List the kernel's tensors, without the kept scalars."""
        return list(self.outline.values())

    def shard_groups(self) -> list[SameShard]:
        """List what this writes. No two of its tensors need to share a shard."""
        tensors = self.tensors()
        if self.writes_kept_scalars:
            tensors += self.kept_scalars
        return [SameShard([tensor]) for tensor in tensors]

    def pieces(self, experts: ExpertWeights[Matrices], expert_range: range, placed: Placed) -> Iterator[Piece]:
        """Pack a group of the layer's experts, and yield each tensor with its place in the output."""
        _require_one_global_scale(experts, self.spec.module, expert_range.start)
        for key, tensor in self.packing.pack(experts).items():
            yield [self._rows(placed, key, expert_range)], tensor
        if self.writes_kept_scalars and self.kept_scalars:
            scalars_only = self.canonical.with_parts(lambda part: part in SCALARS)
            yield from scalars_only.pieces(experts, expert_range, self.scalar_places(placed))

    def input_scale_pieces(self, first: float, down: float, placed: Placed) -> Iterator[Piece]:
        """Yield the input scales of FC1 and FC2 with their places, for the kernel and among the kept scalars."""
        import torch

        for matrix, scale in zip(MATRICES, (first, down), strict=True):
            place = placed[self.outline[f"{matrix}_input_scale"].name]
            yield [place], torch.full((self.spec.count,), scale)
        yield from self.canonical.input_scale_pieces(first, down, self.scalar_places(placed))

    def read(self, folder: Path, expert_range: range, device: torch.device) -> Packed:
        """Read some experts' tensors, still packed."""
        from moeconv.storage.tensors import read_stack

        return {
            key: read_stack(folder, [self._rows(self.placed, key, expert_range)], device)[0] for key in self.outline
        }

    def load(self, folder: Path, expert_range: range, device: torch.device) -> ExpertWeights[Matrices]:
        """Read some experts, and unpack them."""
        return self.packing.unpack(self.read(folder, expert_range, device))

    def stored_in(self, placed: Placed) -> PackedMlp:
        """Check that a checkpoint holds all the tensors, and return a copy that reads from it."""
        for wanted in (*self.tensors(), *self.kept_scalars):
            found = placed.get(wanted.name)
            if found is None or found.dtype != wanted.dtype or found.shape != wanted.shape:
                raise MoeconvError(
                    f"{wanted.name} is absent, or is not {wanted.dtype} {list(wanted.shape)}. Pack the model again."
                )
        return replace(self, placed=placed)

    def _rows(self, placed: Placed, key: str, expert_range: range) -> TensorInfo:
        return rows_of(placed[self.outline[key].name], expert_range.start, expert_range.stop)


def _stack_of(scalars: list[TensorInfo], name: str) -> TensorInfo:
    first = scalars[0]
    if any(scalar.dtype != first.dtype or scalar.shape != first.shape for scalar in scalars):
        raise MoeconvError(f"{first.name} and its siblings differ in dtype or shape. Save them alike.")
    return TensorInfo(name, first.dtype, (len(scalars), *first.shape))


def _require_one_global_scale(experts: ExpertWeights[Matrices], module: str, first_expert: int) -> None:
    from moeconv.numerics.tensor import QuantizedTensor

    gate, up = experts.gate, experts.up
    if not isinstance(gate, QuantizedTensor) or not isinstance(up, QuantizedTensor):
        return
    if gate.global_scale is None or up.global_scale is None:
        return
    differing = (gate.global_scale != up.global_scale).nonzero()
    if len(differing) > 0:
        raise MoeconvError(
            f"{module}, expert {first_expert + int(differing[0])}: gate and up have different global scales, and a "
            f"fused kernel takes one. Run `moeconv quantize --format {up.format.name}` on the checkpoint first."
        )
