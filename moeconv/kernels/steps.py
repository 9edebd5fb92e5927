"""The reversible steps from which layouts are made. Each rearranges a stack `[E, rows, columns]` of matrices.

A step is a view and a copy, with no cached indices that could go stale. It also gives its result's shape, so that
planning needs no torch. Packed configs store the steps' names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Shape = tuple[int, ...]


class Step(Protocol):
    @property
    def name(self) -> str: ...

    def result_shape(self, shape: Shape, itemsize: int) -> Shape:
        """Return the shape that `apply` gives a stack of this shape, whose elements have `itemsize` bytes."""

    def apply(self, stack: Tensor) -> Tensor: ...

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        """Return the stack that `apply` took, which had this shape."""


def shape_after_steps(steps: Sequence[Step], shape: Shape, itemsize: int) -> Shape:
    for step in steps:
        shape = step.result_shape(shape, itemsize)
    return shape


def apply_steps(steps: Sequence[Step], stack: Tensor) -> Tensor:
    for step in steps:
        stack = step.apply(stack)
    return stack.contiguous()


def undo_steps(steps: Sequence[Step], packed: Tensor, shape: Shape) -> Tensor:
    """Invert `apply_steps`. `shape` is that of the stack which it took."""
    if not steps:
        return packed.reshape(shape)
    first, *later = steps
    after_first = undo_steps(later, packed, first.result_shape(shape, packed.itemsize))
    return first.undo(after_first, shape)


def as_words(stack: Tensor, run_bytes: int) -> Tensor:
    """View the stack in the widest dtype that keeps runs of `run_bytes` whole.

    Torch copies one element for each thread, whatever its width, so wide elements copy faster.
    """
    dtypes = _word_dtypes()
    if stack.stride(-1) != 1:
        return stack.view(dtypes[stack.itemsize])
    strides = (*stack.stride()[:-1], stack.storage_offset())
    boundaries = [run_bytes, *(stride * stack.itemsize for stride in strides)]
    width = next(width for width in dtypes if all(boundary % width == 0 for boundary in boundaries))
    return stack.view(dtypes[width])


@cache
def _word_dtypes() -> dict[int, torch.dtype]:
    """Map each width in bytes to a dtype, the widest first."""
    import torch

    return {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@dataclass(frozen=True, kw_only=True)
class Permute:
    """Splits each matrix into axes and reorders them."""

    name: str
    axes: Callable[[int, int, int], Shape]  # from the rows, the columns and an element's bytes
    order: Shape
    result: Callable[[Shape], Shape] | None = None  # from the reordered axes; by default a matrix keeps its shape

    def result_shape(self, shape: Shape, itemsize: int) -> Shape:
        count, rows, columns = shape
        if self.result is None:
            return count, rows, columns
        axes = self.axes(rows, columns, itemsize)
        return count, *self.result(_reordered(axes, self.order))

    def apply(self, stack: Tensor) -> Tensor:
        _, rows, columns = stack.shape
        moved = _permute(stack, self.axes(rows, columns, stack.itemsize), self.order)
        return moved.view(self.result_shape(stack.shape, stack.itemsize))

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        _, rows, columns = shape
        axes = self.axes(rows, columns, packed.itemsize)
        inverse_order = tuple(self.order.index(axis) for axis in range(len(axes)))
        return _permute(packed, _reordered(axes, self.order), inverse_order).view(shape)


def _reordered(axes: Shape, order: Shape) -> Shape:
    return tuple(axes[axis] for axis in order)


def _permute(stack: Tensor, axes: Shape, order: Shape) -> Tensor:
    split = stack.reshape(len(stack), *axes)
    last_axis_stays = order[-1] == len(axes) - 1
    run_length = axes[-1] if last_axis_stays else 1
    words = as_words(split, run_length * stack.itemsize)
    moved = words.permute(0, *(axis + 1 for axis in order))
    return moved.contiguous().flatten().view(stack.dtype).view(len(stack), *_reordered(axes, order))


@dataclass(frozen=True, kw_only=True)
class PadTiles:
    """Pads each matrix with zeros, up to whole tiles of `rows` by `columns`."""

    name: str
    rows: int
    columns: int

    def result_shape(self, shape: Shape, itemsize: int) -> Shape:
        count, rows, columns = shape
        return count, rows + -rows % self.rows, columns + -columns % self.columns

    def apply(self, stack: Tensor) -> Tensor:
        import torch

        extra_rows = -stack.shape[1] % self.rows
        extra_columns = -stack.shape[2] % self.columns
        if extra_rows == 0 and extra_columns == 0:
            return stack
        padded = torch.nn.functional.pad(stack.view(torch.uint8), (0, extra_columns * stack.itemsize, 0, extra_rows))
        return padded.view(stack.dtype)

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        _, rows, columns = shape
        return packed[:, :rows, :columns]


@dataclass(frozen=True, kw_only=True)
class MoveBits:
    """Moves the bits within each little-endian 32-bit word."""

    name: str
    targets: tuple[int, ...]  # bit i goes to bit targets[i]

    def result_shape(self, shape: Shape, itemsize: int) -> Shape:
        return shape

    def apply(self, stack: Tensor) -> Tensor:
        return _move_bits(stack, dict(enumerate(self.targets)))

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        return _move_bits(packed, {target: source for source, target in enumerate(self.targets)})


def _move_bits(stack: Tensor, targets: dict[int, int]) -> Tensor:
    """Move all the bits that travel the same distance with one shift and one mask."""
    import torch

    words = stack.contiguous().view(torch.int32)
    result = torch.zeros_like(words)
    for distance in {target - source for source, target in targets.items()}:
        mask = sum(1 << target for source, target in targets.items() if target - source == distance)
        if mask >= 2**31:  # the words are signed
            mask -= 2**32
        shifted = words << distance if distance >= 0 else words >> -distance
        result |= shifted & mask
    return result.view(stack.dtype)


@dataclass(frozen=True, kw_only=True)
class FlipBits:
    """Flips the same bits in every byte, which is its own inverse."""

    name: str
    mask: int

    def result_shape(self, shape: Shape, itemsize: int) -> Shape:
        return shape

    def apply(self, stack: Tensor) -> Tensor:
        return stack ^ self.mask

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        return (packed ^ self.mask).reshape(shape)


# Our INT4 codes have an offset of 8. The kernels take two's complement, which differs in each code's top bit.
TWOS_COMPLEMENT = FlipBits(name="twos-complement", mask=0x88)

# The rows of FC1's first half and of its second alternate.
INTERLEAVE = Permute(name="interleave-halves", axes=lambda rows, columns, _: (2, rows // 2, columns), order=(1, 0, 2))
# For TRT-LLM-gen's epilogue tile of 64, each 16 rows come in the order 0, 2, ..., 1, 3, ...
SHUFFLE_16 = Permute(name="shuffle-16", axes=lambda rows, columns, _: (rows // 16, 8, 2, columns), order=(0, 2, 1, 3))
# For its tile of 128, each 32 rows come in the order 0, 4, ..., 1, 5, ...
SHUFFLE_32 = Permute(name="shuffle-32", axes=lambda rows, columns, _: (rows // 32, 8, 4, columns), order=(0, 2, 1, 3))
# These move whole rows, and so apply to biases too.
ROW_STEPS = (INTERLEAVE, SHUFFLE_16, SHUFFLE_32)

TRANSPOSE = Permute(name="transpose", axes=lambda rows, columns, _: (rows, columns), order=(1, 0), result=tuple)
# Each row is cut into blocks of 128 bytes. The first blocks of all rows come first, then the second ones, and so on.
BLOCK_MAJOR_K = Permute(
    name="block-major-k",
    axes=lambda rows, columns, itemsize: (rows, columns * itemsize // 128, 128 // itemsize),
    order=(1, 0, 2),
    result=tuple,
)
# Blackwell's tensor cores read block scales in tiles of 128 rows by 4 columns.
SWIZZLE: tuple[Step, ...] = (
    PadTiles(name="pad-128x4", rows=128, columns=4),
    Permute(
        name="swizzle-128x4", axes=lambda rows, columns, _: (rows // 128, 4, 32, columns // 4, 4), order=(0, 3, 2, 1, 4)
    ),
)

# Hopper's mixed GEMM reads MXFP4 block scales in tiles of 64 rows by 4 columns.
FOLD_SM90 = Permute(
    name="fold-sm90",
    axes=lambda rows, columns, _: (rows // 64, 4, 16, columns // 4, 4),
    order=(0, 3, 2, 1, 4),
    result=lambda axes: (*axes[:3], 16),
)
# For each of a word's eight FP4 codes, this says where that GEMM wants its three magnitude bits and its sign.
_SM90_BIT_TARGETS = (
    (6, 7, 8, 15),
    (22, 23, 24, 31),
    (3, 4, 5, 12),
    (19, 20, 21, 28),
    (0, 1, 2, 9),
    (16, 17, 18, 25),
    (13, 10, 11, 14),
    (29, 26, 27, 30),
)
MIX_SM90: tuple[Step, ...] = (
    Permute(
        name="gather-sm90",
        axes=lambda rows, columns, _: (rows // 16, 2, 8, columns // 16, 2, 2, 4),
        order=(0, 4, 2, 3, 6, 5, 1),
    ),
    MoveBits(name="spread-bits-sm90", targets=tuple(bit for code in _SM90_BIT_TARGETS for bit in code)),
)

# With INT4 weights, that GEMM reads its BF16 scales in tiles of 64 rows by one column.
FOLD_INT4_SM90 = Permute(
    name="fold-int4-sm90",
    axes=lambda rows, columns, _: (rows // 64, 8, 8, columns),
    order=(0, 3, 2, 1),
    result=tuple,
)
# Each of its 32-bit words holds four INT4 codes of one row, and the four that lie eight rows below them.
GATHER_INT4_SM90 = Permute(
    name="gather-int4-sm90",
    axes=lambda rows, columns, _: (rows // 16, 2, 8, columns // 16, 2, 4, 2),
    order=(0, 4, 2, 3, 5, 1, 6),
)
