"""Reads the header of a safetensors file, and accepts exactly the files that the safetensors library does.

The library cannot do this for us: it needs the whole file on the disk, and it does not tell where a tensor's bytes lie.
"""

import math
from typing import Any, NamedTuple

from moeconv.errors import Malformed, MoeconvError
from moeconv.storage.files import Files, has_too_many_values, refuse_lfs_pointer
from moeconv.storage.header_json import JsonObject, check_value, parse_header_json
from moeconv.storage.limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_JSON_VALUES
from moeconv.storage.spans import Span

_ITEM_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("BF16", "F16", "U16", "I16"), 16),
    **dict.fromkeys(("F32", "U32", "I32"), 32),
    **dict.fromkeys(("F64", "U64", "I64", "C64"), 64),
}
ITEM_BYTES = {dtype: math.ceil(bits / 8) for dtype, bits in _ITEM_BITS.items()}  # rounded up, for alignment
_LENGTH_BYTES = 8  # A file begins with the length of its header.
_METADATA = "__metadata__"
_FIELDS = ("dtype", "shape", "data_offsets")
FLOAT_DTYPES = ("BF16", "F16", "F32")


class TensorInfo(NamedTuple):
    """A tensor's place in a shard. `dtype` is the safetensors name, and `offset` counts from the start of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BITS[self.dtype] // 8


def span_of(tensor: TensorInfo) -> Span:
    return Span(tensor.file, tensor.offset, tensor.nbytes)


def rows_of(tensor: TensorInfo, start: int, stop: int) -> TensorInfo:
    """Return the part of the tensor that is `tensor[start:stop]`."""
    row_bytes = tensor.nbytes // tensor.shape[0]
    return tensor._replace(shape=(stop - start, *tensor.shape[1:]), offset=tensor.offset + start * row_bytes)


class _Entry(NamedTuple):
    dtype: str
    shape: list[int]
    begin: int
    end: int


def read_header(files: Files, shard: str) -> list[TensorInfo]:
    """Return the shard's tensors in file order. They must fill the file exactly, as the format demands."""
    where = files.show(shard)
    size = files.sizes[shard]
    start = files.read(shard, 0, min(size, 64))
    refuse_lfs_pointer(start, where)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(where, f"it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    data_start = _LENGTH_BYTES + length
    if size < data_start:
        raise _damaged(where, "it is truncated inside its header")
    entries = _entries(files.read(shard, _LENGTH_BYTES, length), where)
    tensors = [_tensor(name, entry, shard, data_start, where) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = data_start
    for tensor in tensors:
        if tensor.offset != end:
            raise _damaged(where, f"{tensor.name} overlaps the tensor before it, or leaves a gap")
        end += tensor.nbytes
    if end != size:
        state = "is truncated" if size < end else "is too long"
        raise _damaged(where, f"it {state}, at {size:,} bytes where its header describes {end:,}")
    return tensors


def _entries(data: bytes, where: str) -> dict[str, _Entry]:
    """As in the library, the last entry of a repeated name counts, and all of them must be well formed."""
    if has_too_many_values(data):
        raise Malformed(
            "over-limit", where, f"The header of {where} holds over {MAX_JSON_VALUES:,} values, which is the limit."
        )
    try:
        header = parse_header_json(data)
        if not isinstance(header, JsonObject):
            raise _damaged(where, "its header is not a JSON object")
        _check_metadata([value for name, value in header.members if name == _METADATA], where)
        return {name: _entry(name, value, where) for name, value in header.members if name != _METADATA}
    except (ValueError, RecursionError) as error:
        raise _damaged(where, f"its header is not valid JSON in UTF-8 ({error})") from error


def _check_metadata(found: list[Any], where: str) -> None:
    match found:
        case [] | [None]:
            pass
        case [JsonObject(members)] if all(isinstance(value, str) for _, value in members):
            check_value(found[0], depth=1)
        case _:
            raise _damaged(where, f"its {_METADATA} is not one object whose values are all strings")


def _entry(name: str, value: Any, where: str) -> _Entry:
    check_value(name, depth=1)
    fields = value  # the library also takes the three fields as an array
    if isinstance(value, JsonObject):
        fields = [field for wanted in _FIELDS for key, field in value.members if key == wanted]
        if len(value.members) > len(_FIELDS):
            check_value(value, depth=1)
        if len({key for key, _ in value.members if key in _FIELDS}) < len(_FIELDS):
            fields = None
    match fields:
        case [str(dtype) | JsonObject([(str(dtype), None)]), list(shape), [begin, end]]:
            if dtype not in _ITEM_BITS:
                raise MoeconvError(f"{name} in {where} has the dtype {dtype[:20]!r}, which moeconv cannot read.")
            if all(type(number) is int and 0 <= number < 2**64 for number in (*shape, begin, end)):
                return _Entry(dtype, shape, begin, end)
    raise _damaged(where, f"the entry for {name} is malformed")


def _tensor(name: str, entry: _Entry, shard: str, data_start: int, where: str) -> TensorInfo:
    if len(entry.shape) > MAX_DIMENSIONS:
        raise Malformed(
            "over-limit", name, f"{name} in {where} has over {MAX_DIMENSIONS} dimensions, which is the limit."
        )
    # An empty tensor's other dimensions must still fit torch's 64-bit strides.
    fits = math.prod(filter(None, entry.shape)) < 2**63
    if not fits or math.prod(entry.shape) * _ITEM_BITS[entry.dtype] != 8 * (entry.end - entry.begin):
        raise _damaged(where, f"the entry for {name} is malformed")
    return TensorInfo(name, entry.dtype, tuple(entry.shape), shard, data_start + entry.begin)


def _damaged(where: str, cause: str) -> MoeconvError:
    return Malformed("file-damaged", where, f"{where} is damaged: {cause}. Download or save it again.")
