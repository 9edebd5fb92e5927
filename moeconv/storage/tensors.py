"""Moves tensors' bytes between files and memory. Nothing is memory-mapped, so resident memory stays small."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.storage.header import TensorInfo

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
CPU = torch.device("cpu")
_COPY_CHUNK = 2 * 2**20
# A float is NaN or infinite when these bits are all set.
_EXPONENTS: dict[str, Any] = {"BF16": np.uint16(0x7F80), "F16": np.uint16(0x7C00), "F32": np.uint32(0x7F800000)}


def rows_of(tensor: TensorInfo, start: int, stop: int) -> TensorInfo:
    """A range of the first axis."""
    offset = tensor.offset + start * (tensor.nbytes // tensor.shape[0])
    return tensor._replace(shape=(stop - start, *tensor.shape[1:]), offset=offset)


def read_stack(folder: Path, tensors: Sequence[TensorInfo], device: torch.device = CPU) -> Tensor:
    """Tensors of one shape and dtype, stacked on a new first axis."""
    first = tensors[0]
    if first.dtype not in TORCH_DTYPES:
        raise MoeconvError(f"{first.name} is {first.dtype}. Save the model in BF16, FP16 or FP32.")
    size = len(tensors) * first.nbytes
    buffer = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=device.type == "cuda")
    for path, offset, part in _spans(folder, tensors, buffer):
        with path.open("rb", buffering=0) as file:
            _read_into(file.fileno(), part, offset, path)
    return buffer.to(device, non_blocking=True).view(TORCH_DTYPES[first.dtype]).view(len(tensors), *first.shape)


def write_stack(folder: Path, places: Sequence[TensorInfo], stack: Tensor) -> None:
    """Deal the stack's bytes out to their places, in order."""
    data = stack.contiguous().view(-1).view(torch.uint8)
    if len(data) != sum(place.nbytes for place in places) or stack.dtype != TORCH_DTYPES[places[0].dtype]:
        raise AssertionError(f"{places[0]} was planned, but {stack.dtype} {tuple(stack.shape)} came")
    if data.is_cuda:
        data = torch.empty(len(data), dtype=torch.uint8, device=CPU, pin_memory=True).copy_(data)
    for path, offset, part in _spans(folder, places, data):
        with path.open("r+b", buffering=0) as file:
            _write_from(file.fileno(), part, offset)


def read_chunks(folder: Path, tensor: TensorInfo) -> Iterator[memoryview]:
    """Each chunk is valid until the next is asked for."""
    buffer, path = np.empty(min(tensor.nbytes, _COPY_CHUNK), np.uint8).data, folder / tensor.file
    with path.open("rb", buffering=0) as file:
        for done in range(0, tensor.nbytes, _COPY_CHUNK):
            _read_into(file.fileno(), part := buffer[: tensor.nbytes - done], tensor.offset + done, path)
            yield part


def write_chunks(folder: Path, place: TensorInfo, chunks: Iterable[memoryview]) -> None:
    offset = place.offset
    with (folder / place.file).open("r+b", buffering=0) as file:
        for chunk in chunks:
            _write_from(file.fileno(), chunk, offset)
            offset += len(chunk)


def is_finite(chunk: memoryview, dtype: str) -> bool:
    """Without making a tensor of it. Other dtypes than the usual floats count as finite."""
    exponent = _EXPONENTS.get(dtype)
    return exponent is None or bool((np.frombuffer(chunk, exponent.dtype) & exponent).max() != exponent)


def _spans(folder: Path, tensors: Sequence[TensorInfo], data: Tensor) -> Iterator[tuple[Path, int, memoryview]]:
    """Neighbours in a file make one span, and so one system call."""
    view, first, length = data.numpy().data, tensors[0], 0
    for tensor in tensors:
        if (tensor.file, tensor.offset) != (first.file, first.offset + length):
            yield folder / first.file, first.offset, view[:length]
            view, first, length = view[length:], tensor, 0
        length += tensor.nbytes
    yield folder / first.file, first.offset, view[:length]


def _read_into(descriptor: int, part: memoryview, offset: int, path: Path) -> None:
    while part:
        if not (count := os.preadv(descriptor, [part], offset)):
            raise MoeconvError(f"{path} became shorter while it was read. Let its writer finish, then retry.")
        part, offset = part[count:], offset + count


def _write_from(descriptor: int, part: memoryview, offset: int) -> None:
    while part:
        count = os.pwrite(descriptor, part, offset)
        part, offset = part[count:], offset + count
