"""The header of a safetensors file."""

import math
from typing import Any, NamedTuple

from moeconv.errors import Malformed, MoeconvError
from moeconv.storage.files import Files, parse_json, refuse_lfs_pointer
from moeconv.storage.limits import MAX_DIMENSIONS, MAX_HEADER_BYTES

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("BF16", "F16", "U16", "I16"), 2),
    **dict.fromkeys(("F32", "U32", "I32"), 4),
    **dict.fromkeys(("F64", "U64", "I64", "C64"), 8),
}
FLOAT_DTYPES = ("BF16", "F16", "F32")


class TensorInfo(NamedTuple):
    """Where a tensor's bytes lie, or will lie."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def read_header(files: Files, shard: str) -> list[TensorInfo]:
    """The shard's tensors in file order. They must fill the file exactly, as the format demands."""
    where, size = files.show(shard), files.sizes[shard]
    start = files.read(shard, 0, min(size, 64))
    refuse_lfs_pointer(start, where)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(where, f"it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if size < 8 + length:
        raise _damaged(where, "it is truncated inside its header")
    entries = parse_json(files.read(shard, 8, length), f"The header of {where}")
    entries.pop("__metadata__", None)
    tensors = [_entry(name, entry, shard, 8 + length, where) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = 8 + length
    for tensor in tensors:
        if tensor.offset != end:
            raise _damaged(where, f"{tensor.name} overlaps the tensor before it, or leaves a gap")
        end += tensor.nbytes
    if end != size:
        state = "is truncated" if size < end else "is too long"
        raise _damaged(where, f"it {state}, at {size:,} bytes where its header describes {end:,}")
    return tensors


def _entry(name: str, entry: Any, shard: str, base: int, where: str) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if len(
            shape
        ) <= MAX_DIMENSIONS and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)):
            if dtype not in ITEM_BYTES:
                raise MoeconvError(f"{name} in {where} has the dtype {dtype[:20]!r}, which moeconv cannot read.")
            tensor = TensorInfo(name, dtype, tuple(shape), shard, base + begin)
            if tensor.nbytes == end - begin:
                return tensor
    raise _damaged(where, f"the entry for {name} is malformed")


def _damaged(where: str, cause: str) -> MoeconvError:
    return Malformed("file-damaged", where, f"{where} is damaged: {cause}. Download or save it again.")
