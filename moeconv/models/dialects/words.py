"""Integer codes in int32 words, with the first code in the lowest bits. Each is stored as its value plus an offset.

The offset is half the range: 8 for 4 bits and 128 for 8.
"""

import torch
from torch import Tensor

# The outputs that the nibbles of an AWQ word hold, from the lowest up.
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
# The nibble that holds each of the eight outputs.
AWQ_PLACES = tuple(AWQ_ORDER.index(output) for output in range(8))


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned codes along the last axis, one to a byte. `words` may be bytes too."""
    data = words.contiguous().view(torch.uint8)
    if bits == 8:
        return data
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Undo `unpack`. The result is bytes, four of which make a word."""
    if bits == 8:
        return codes.contiguous()
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def reorder(codes: Tensor, order: tuple[int, ...], axis: int = -1) -> Tensor:
    """Permute each eight neighbours along an axis, so that place i gets what place `order[i]` held."""
    indices = torch.arange(codes.shape[axis], device=codes.device).view(-1, 8)[:, order]
    return codes.index_select(axis, indices.flatten())


def toggle_offset(data: Tensor, bits: int) -> Tensor:
    """Turn bytes of offset codes into two's complement, or back. Either way it flips each code's highest bit."""
    return data.contiguous().view(torch.uint8) ^ (0x88 if bits == 4 else 0x80)


def as_element_bytes(data: Tensor, bits: int) -> Tensor:
    """Turn offset codes into the bytes of our integer elements, or back. Only those of 8 bits have no offset."""
    return toggle_offset(data, bits) if bits == 8 else data.contiguous().view(torch.uint8)


def without_offset(codes: Tensor, bits: int) -> Tensor:
    """Return the values of unpacked codes, as float32."""
    return codes.float() - 2 ** (bits - 1)


def as_words(data: Tensor) -> Tensor:
    return data.view(torch.int32)
