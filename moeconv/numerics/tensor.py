"""A stack of quantized matrices, and how it decodes. Decoding shares no arithmetic with the encoders."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from moeconv.numerics.formats import Coding, Format

# A CPU works on this many weights at a time, so that the temporaries stay in its cache.
_CPU_PIECE = 2**19
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class QuantizedTensor:
    """Row-major matrices `[E, out, in]`. A weight is `(code - zero point) * block scale * global scale`."""

    format: Format
    codes: Tensor  # packed as the format's element packs them
    block_scales: Tensor | None = None  # [E, block rows, block columns]
    global_scale: Tensor | None = None  # float32 [E]
    zero_points: Tensor | None = None  # plain numbers, one for each block scale
    # int32 [E, in]: where `codes` holds each column, if the coding is reordered. Its blocks are neighbours in `codes`.
    column_places: Tensor | None = None

    @property
    def coding(self) -> Coding:
        return self.format.coding

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the weights, which for 4-bit codes is twice as wide as `codes`."""
        count, rows, stored_columns = self.codes.shape
        return count, rows, stored_columns * self.coding.element.codes_per_byte

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def parts(self) -> dict[str, Tensor]:
        """Return the tensors that are present, by the name of their field. The first axis of each is the matrix."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def block_parts(self) -> dict[str, Tensor]:
        """Return those of `parts()` that have one entry for each block."""
        return {name: part for name, part in self.parts().items() if name in ("block_scales", "zero_points")}

    def with_parts(self, parts: Mapping[str, Tensor]) -> QuantizedTensor:
        """Return a copy in which these parts are replaced."""
        changes: dict[str, Any] = dict(parts)
        return replace(self, **changes)

    def map(self, change: Callable[[Tensor], Tensor]) -> QuantizedTensor:
        """Apply the same change to every part, such as a move to a device or a choice of experts."""
        return self.with_parts({name: change(part) for name, part in self.parts().items()})

    def multipliers(self) -> Tensor:
        """Return each block's scale times the global scale, as float32 `[E, block rows, block columns]`."""
        scale_type = self.coding.scale
        if scale_type is None or self.block_scales is None:
            scales = torch.ones(len(self.codes), 1, 1, device=self.device, dtype=torch.float32)
        else:
            scales = scale_type.decode(self.block_scales)
        if self.global_scale is None:
            return scales
        return scales * self.global_scale.view(-1, 1, 1)

    def unscaled(self) -> Tensor:
        """Return each code's value less its zero point, as float32 in the order of `codes`."""
        values = self.coding.element.decode(self.codes)
        if self.zero_points is not None:
            self._apply_per_block(Tensor.sub_, values, self.zero_points.float())
        return values

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weights. They are computed in float32, and then converted to `dtype`."""
        count, rows, columns = self.shape
        if self.device.type != "cpu" or count * rows * columns <= _CPU_PIECE:
            return self._decode_at_once().to(dtype)

        block_height = self._block_height
        rows_per_piece = max(_CPU_PIECE // columns // block_height, 1) * block_height
        decoded = torch.empty(self.shape, dtype=dtype, device=self.device)
        for index in range(count):
            matrix = self.map(itemgetter(slice(index, index + 1)))
            for top in range(0, rows, rows_per_piece):
                piece = slice(top, top + rows_per_piece)
                decoded[index, piece] = matrix._whole_block_rows(piece)._decode_at_once()[0]
        return decoded

    def rows(self, row_range: slice) -> QuantizedTensor | None:
        """Return a view of some rows of each matrix, or None if that would cut through blocks."""
        start, _, step = row_range.indices(self.shape[1])
        if start % self._block_height or (step > 1 and self._block_height > 1):
            return None
        return self._whole_block_rows(row_range)

    def transposed(self) -> QuantizedTensor | None:
        """Return each matrix transposed, or None if codes share bytes or the blocks are not square."""
        if self.coding.element.codes_per_byte > 1 or len(set(self.coding.block)) > 1:
            return None
        parts = {"codes": self.codes, **self.block_parts()}
        return self.with_parts({name: part.mT.contiguous() for name, part in parts.items()})

    @property
    def _block_height(self) -> int:
        return self.coding.block[0] if self.coding.block else 1

    def _whole_block_rows(self, row_range: slice) -> QuantizedTensor:
        start, stop, step = row_range.indices(self.shape[1])
        height = self._block_height
        block_rows = slice(start // height, (stop + height - 1) // height, step)
        parts = {name: part[:, block_rows] for name, part in self.block_parts().items()}
        return self.with_parts({"codes": self.codes[:, row_range], **parts})

    def _decode_at_once(self) -> Tensor:
        values = self.unscaled()
        self._apply_per_block(Tensor.mul_, values, self.multipliers())
        if self.column_places is None:
            return values
        return values.gather(2, self.column_places.long()[:, None].expand_as(values))

    def _apply_per_block(self, update: Callable[[Tensor, Tensor], Tensor], values: Tensor, operands: Tensor) -> None:
        """Update each block of `values` in place with its own entry of `operands`."""
        count, rows, columns = self.shape
        height, width = self.coding.block_of(rows, columns)
        if rows % height or columns % width:
            per_weight = operands.repeat_interleave(height, 1)[:, :rows].repeat_interleave(width, 2)
            update(values, per_weight[..., :columns])
        else:
            update(values.view(count, rows // height, height, -1, width), operands[:, :, None, :, None])


Matrices = Tensor | QuantizedTensor


def dequantize(matrices: Matrices, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decode quantized matrices to `dtype`. Plain ones are returned as they are, in their own dtype."""
    if isinstance(matrices, QuantizedTensor):
        return matrices.decode(dtype)
    return matrices


def some_matrices(matrices: Matrices, matrix_range: slice) -> Matrices:
    """Return a view of some matrices of a stack."""
    if isinstance(matrices, QuantizedTensor):
        return matrices.map(itemgetter(matrix_range))
    return matrices[matrix_range]


def combine_parts(stacks: Sequence[QuantizedTensor], combine: Callable[[list[Tensor]], Tensor]) -> QuantizedTensor:
    """Build one stack from several. `combine` gets the same part of each, and returns that part of the result."""
    parts = [stack.parts() for stack in stacks]
    if any(other.keys() != parts[0].keys() for other in parts):
        raise ValueError("Stacks that have different parts cannot be combined.")
    return stacks[0].with_parts({name: combine([other[name] for other in parts]) for name in parts[0]})


def piece_size(matrices: Matrices) -> int:
    """Return how many matrices to work on at once: all on a GPU, and on a CPU as many as its cache holds."""
    count, rows, columns = matrices.shape
    if matrices.device.type == "cpu":
        return max(_CPU_PIECE // (rows * columns), 1)
    return count


def as_integers(tensor: Tensor) -> Tensor:
    """View a tensor's bits as integers, because torch cannot gather from or select among 8-bit floats."""
    return tensor.view(_INTEGER_DTYPES[tensor.itemsize])
