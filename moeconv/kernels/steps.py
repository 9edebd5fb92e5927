"""Steps over `[E, rows, columns]` stacks. Each is a view and a copy, with no cached indices to go stale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

Shape = tuple[int, ...]
_WORDS: dict[int, torch.dtype] = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Step(Protocol):
    @property
    def name(self) -> str: ...

    def apply(self, stack: Tensor) -> Tensor: ...

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        """`shape` is that of the stack which `apply` took."""


def apply_steps(steps: Sequence[Step], stack: Tensor) -> Tensor:
    for step in steps:
        stack = step.apply(stack)
    return stack.contiguous()


def undo_steps(steps: Sequence[Step], packed: Tensor, shape: Shape) -> Tensor:
    if not steps:
        return packed.reshape(shape)
    after_first = steps[0].apply(torch.empty(shape, dtype=packed.dtype, device="meta")).shape
    return steps[0].undo(undo_steps(steps[1:], packed, after_first), shape)


def as_words(stack: Tensor, run_bytes: int) -> Tensor:
    """The widest view that keeps runs of this length whole. Torch copies a word per thread, whatever its width."""
    strides = [stride * stack.itemsize for stride in (*stack.stride()[:-1], stack.storage_offset())]
    if stack.stride(-1) != 1:
        return stack.view(_WORDS[stack.itemsize])
    return stack.view(next(word for size, word in _WORDS.items() if all(n % size == 0 for n in (run_bytes, *strides))))


@dataclass(frozen=True)
class Permute:
    """Splits each matrix into axes and reorders them."""

    name: str
    axes: Callable[[int, int, int], Shape]  # from rows, columns and the size of an element
    order: Shape
    result: Callable[[Shape], Shape] | None = None  # from the reordered axes; by default the matrix's shape

    def apply(self, stack: Tensor) -> Tensor:
        count, rows, columns = stack.shape
        moved = _reorder(stack, self.axes(rows, columns, stack.itemsize), self.order)
        return moved.view(count, *(self.result(moved.shape[1:]) if self.result else (rows, columns)))

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        axes = self.axes(shape[1], shape[2], packed.itemsize)
        back = tuple(self.order.index(axis) for axis in range(len(axes)))
        return _reorder(packed, tuple(axes[axis] for axis in self.order), back).view(shape)


def _reorder(stack: Tensor, axes: Shape, order: Shape) -> Tensor:
    split = stack.reshape(len(stack), *axes)
    words = as_words(split, stack.itemsize * (axes[-1] if order[-1] == len(axes) - 1 else 1))
    moved = words.permute(0, *(axis + 1 for axis in order))
    return moved.contiguous().flatten().view(stack.dtype).view(len(stack), *(axes[axis] for axis in order))


@dataclass(frozen=True)
class PadTiles:
    """Zeros up to whole tiles."""

    name: str
    rows: int
    columns: int

    def apply(self, stack: Tensor) -> Tensor:
        extra = (0, -stack.shape[2] % self.columns, 0, -stack.shape[1] % self.rows)
        return pad(stack.view(torch.uint8), extra).view(stack.dtype) if any(extra) else stack

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        return packed[:, : shape[1], : shape[2]]


@dataclass(frozen=True)
class MoveBits:
    """Moves the bits within each little-endian 32-bit word."""

    name: str
    targets: Shape  # bit i goes to bit targets[i]

    def apply(self, stack: Tensor) -> Tensor:
        return _move_bits(stack, list(enumerate(self.targets)))

    def undo(self, packed: Tensor, shape: Shape) -> Tensor:
        return _move_bits(packed, [(target, source) for source, target in enumerate(self.targets)])


def _move_bits(stack: Tensor, moves: list[tuple[int, int]]) -> Tensor:
    words = stack.contiguous().view(torch.int32)
    result = torch.zeros_like(words)
    for shift in {target - source for source, target in moves}:
        mask = sum(1 << target for source, target in moves if target - source == shift)
        signed_mask = mask - (mask >> 31 << 32)
        result |= (words << shift if shift >= 0 else words >> -shift) & signed_mask
    return result.view(stack.dtype)


# Rows of the first half and of the second alternate. It applies to a gated FC1 only.
INTERLEAVE = Permute("interleave-halves", lambda rows, columns, _: (2, rows // 2, columns), (1, 0, 2))
# TRT-LLM-gen's epilogue tiles of 64 and 128: rows 0, 2, ..., 1, 3, ... and 0, 4, ..., 1, 5, ...
SHUFFLE_16 = Permute("shuffle-16", lambda rows, columns, _: (rows // 16, 8, 2, columns), (0, 2, 1, 3))
SHUFFLE_32 = Permute("shuffle-32", lambda rows, columns, _: (rows // 32, 8, 4, columns), (0, 2, 1, 3))
ROW_STEPS = (INTERLEAVE, SHUFFLE_16, SHUFFLE_32)

TRANSPOSE = Permute("transpose", lambda rows, columns, _: (rows, columns), (1, 0), tuple)
BLOCK_MAJOR_K = Permute(
    "block-major-k", lambda rows, columns, size: (rows, columns * size // 128, 128 // size), (1, 0, 2), tuple
)
SWIZZLE: tuple[Step, ...] = (
    PadTiles("pad-128x4", 128, 4),
    Permute("swizzle-128x4", lambda rows, columns, _: (rows // 128, 4, 32, columns // 4, 4), (0, 3, 2, 1, 4)),
)
FOLD_SM90 = Permute(
    "fold-sm90",
    lambda rows, columns, _: (rows // 64, 4, 16, columns // 4, 4),
    (0, 3, 2, 1, 4),
    lambda axes: (*axes[:3], 16),
)
# For each of a word's eight FP4 codes: where its three magnitude bits and its sign go.
_SM90_SLOTS = (
    *(6, 7, 8, 15), *(22, 23, 24, 31), *(3, 4, 5, 12), *(19, 20, 21, 28),
    *(0, 1, 2, 9), *(16, 17, 18, 25), *(13, 10, 11, 14), *(29, 26, 27, 30),
)  # fmt: skip
MIX_SM90: tuple[Step, ...] = (
    Permute("gather-sm90", lambda rows, columns, _: (rows // 16, 2, 8, columns // 16, 2, 2, 4), (0, 4, 2, 3, 6, 5, 1)),
    MoveBits("spread-bits-sm90", _SM90_SLOTS),
)
