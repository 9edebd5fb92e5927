"""Decodes stored bytes through a table of what each byte means. No encoder uses these tables."""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor


class TabledType(Protocol):
    """An element or a scale type of 4 or 8 bits, which can list the value of each of its codes."""

    bits: int

    def code_values(self) -> list[float]: ...

    def __hash__(self) -> int: ...


@cache
def byte_table(number_type: TabledType, device: torch.device) -> Tensor:
    """Return the values in each byte as float32 `[256, codes per byte]`, with the low nibble's first."""
    values = number_type.code_values()
    if number_type.bits == 4:
        rows = [[values[byte % 16], values[byte // 16]] for byte in range(256)]
    else:
        rows = [[value] for value in values]
    return torch.tensor(rows, dtype=torch.float32, device=device)


def decode_bytes(number_type: TabledType, stored: Tensor) -> Tensor:
    """Return the float32 values of `stored`. With 4-bit codes, the last axis doubles in length."""
    # One index moves a byte's values as a single word, which is several times faster than moving a row.
    word_dtype = torch.int64 if number_type.bits == 4 else torch.int32
    words = byte_table(number_type, stored.device).view(word_dtype).flatten()
    indices = stored.view(torch.uint8).int().flatten()
    return words.index_select(0, indices).view(torch.float32).view(*stored.shape[:-1], -1)
