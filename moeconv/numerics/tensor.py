"""A stack of quantized matrices, and how it decodes. Decoding shares nothing with the encoders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from moeconv.numerics.formats import Coding, Format

CODE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e2m1": torch.uint8}
SCALE_DTYPES = {"f32": torch.float32, "e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CPU_PIECE = 2**19


@cache
def byte_values(kind: str, device: torch.device) -> Tensor:
    """What each of the 256 bytes means: `[256, 2]` for packed E2M1, low nibble first, else `[256, 1]`."""
    if kind == "e2m1":
        nibble = [*_E2M1, *(-value for value in _E2M1)]
        table = torch.tensor([[nibble[byte % 16], nibble[byte // 16]] for byte in range(256)])
    elif kind == "e8m0":
        table = torch.tensor([[2.0 ** (byte - 127)] for byte in range(255)] + [[torch.nan]])
    else:
        table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).unsqueeze(1)
    return table.to(device, torch.float32)


def look_up(kind: str, stored: Tensor) -> Tensor:
    table = byte_values(kind, stored.device)
    indices = stored.view(torch.uint8).int().flatten()
    # One index moves a byte's values as a single wider word, which is several times faster than rows.
    words = table.view(torch.int64 if table.shape[1] == 2 else torch.int32).flatten()
    return words.index_select(0, indices).view(torch.float32).view(*stored.shape[:-1], -1)


@dataclass(frozen=True)
class QuantizedTensor:
    """`[E, out, in]`, row-major. A weight is its code times its block scale times its global scale."""

    format: Format
    codes: Tensor  # E4M3, or uint8 with column 2j in the low nibble of byte j
    block_scales: Tensor | None = None
    global_scale: Tensor | None = None  # float32 [E]

    @property
    def coding(self) -> Coding:
        return self.format.coding

    @property
    def shape(self) -> tuple[int, int, int]:
        count, rows, stored = self.codes.shape
        return count, rows, stored * 8 // self.coding.element.bits

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def multipliers(self) -> Tensor:
        """Each block's whole scale, as float32 `[E, block rows, block columns]`."""
        if self.block_scales is None:
            scales = torch.ones(len(self.codes), 1, 1, device=self.device, dtype=torch.float32)
        elif self.coding.scale_type == "f32":
            scales = self.block_scales
        else:
            scales = look_up(str(self.coding.scale_type), self.block_scales)
        return scales if self.global_scale is None else scales * self.global_scale.view(-1, 1, 1)

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        count, rows, columns = self.shape
        if self.device.type != "cpu" or count * rows * columns <= _CPU_PIECE:
            return self._decode().to(dtype)
        # In pieces, so that the temporaries stay in the cache.
        height = self.coding.block[0] if self.coding.block else 1
        step = max(_CPU_PIECE // columns // height, 1) * height
        decoded = torch.empty(self.shape, dtype=dtype, device=self.device)
        for index, top in product(range(count), range(0, rows, step)):
            piece = self.map(itemgetter(slice(index, index + 1))).rows(slice(top, top + step))
            decoded[index, top : top + step] = cast(QuantizedTensor, piece)._decode()[0]
        return decoded

    def _decode(self) -> Tensor:
        count, rows, columns = self.shape
        height, width = self.coding.block_of(rows, columns)
        values, scales = look_up(self.coding.element_type, self.codes), self.multipliers()
        if rows % height or columns % width:
            spread = scales.repeat_interleave(height, 1)[:, :rows].repeat_interleave(width, 2)
            return values.mul_(spread[..., :columns])
        values.view(count, rows // height, height, -1, width).mul_(scales[:, :, None, :, None])
        return values

    def rows(self, chosen: slice) -> "QuantizedTensor | None":
        """Some rows of each matrix, or None if that would cut through blocks."""
        if self.block_scales is None:
            return replace(self, codes=self.codes[:, chosen])
        height = self.coding.block[0]
        start, stop, step = chosen.indices(self.shape[1])
        if start % height or (step > 1 and height > 1):
            return None
        bands = slice(start // height, -(-stop // height), step)
        return replace(self, codes=self.codes[:, chosen], block_scales=self.block_scales[:, bands])

    def transposed(self) -> "QuantizedTensor | None":
        """None unless the blocks are square."""
        if self.coding.element.bits != 8 or len(set(self.coding.block)) > 1:
            return None
        scales = None if self.block_scales is None else self.block_scales.mT.contiguous()
        return replace(self, codes=self.codes.mT.contiguous(), block_scales=scales)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """The same change to every part, such as a move to a device or a choice of experts."""
        parts = {name: getattr(self, name) for name in ("codes", "block_scales", "global_scale")}
        changed: dict[str, Any] = {name: change(part) for name, part in parts.items() if part is not None}
        return replace(self, **changed)


Matrices = Tensor | QuantizedTensor


def dequantize(matrices: Matrices, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decoded to `dtype` if quantized, and otherwise as they are."""
    return matrices.decode(dtype) if isinstance(matrices, QuantizedTensor) else matrices


def some_matrices(matrices: Matrices, chosen: slice) -> Matrices:
    return matrices.map(itemgetter(chosen)) if isinstance(matrices, QuantizedTensor) else matrices[chosen]


def piece_size(matrices: Matrices) -> int:
    """How many matrices to work on at once. On a CPU, few enough for the temporaries to stay in the cache."""
    count, rows, columns = matrices.shape
    return max(_CPU_PIECE // (rows * columns), 1) if matrices.device.type == "cpu" else count
