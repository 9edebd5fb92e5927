"""Reads and writes stacks of tensors at known places."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.storage.header import TensorInfo
from moeconv.storage.transfer import Span, Written, read_bytes, write_bytes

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
# A float is NaN or infinite when these bits are all set.
_EXPONENTS: dict[str, Any] = {"BF16": np.uint16(0x7F80), "F16": np.uint16(0x7C00), "F32": np.uint32(0x7F800000)}


def span_of(tensor: TensorInfo) -> Span:
    return Span(tensor.file, tensor.offset, tensor.nbytes)


def rows_of(tensor: TensorInfo, start: int, stop: int) -> TensorInfo:
    """A range of the first axis."""
    offset = tensor.offset + start * (tensor.nbytes // tensor.shape[0])
    return tensor._replace(shape=(stop - start, *tensor.shape[1:]), offset=offset)


def read_stack(folder: Path, tensors: Sequence[TensorInfo], device: torch.device = CPU) -> Tensor:
    """Tensors of one size and dtype, stacked on a new first axis in the shape of the first."""
    first = tensors[0]
    if first.dtype not in TORCH_DTYPES:
        raise MoeconvError(f"{first.name} is {first.dtype}. Save the model in BF16, FP16 or FP32.")
    return read_bytes(folder, _spans(tensors), device).view(TORCH_DTYPES[first.dtype]).view(len(tensors), *first.shape)


def write_stack(folder: Path, places: Sequence[TensorInfo], stack: Tensor) -> list[Written]:
    """Deal the stack's bytes out to places of one shape, in order."""
    data = stack.contiguous().view(-1).view(torch.uint8)
    if len(data) != len(places) * places[0].nbytes or stack.dtype != TORCH_DTYPES[places[0].dtype]:
        raise AssertionError(f"{places[0]} was planned, but {stack.dtype} {tuple(stack.shape)} came")
    return write_bytes(folder, _spans(places), data)


def is_finite(chunk: memoryview, dtype: str) -> bool:
    """Without making a tensor of it. Other dtypes than the usual floats count as finite."""
    exponent = _EXPONENTS.get(dtype)
    return exponent is None or bool((np.frombuffer(chunk, exponent.dtype) & exponent).max() != exponent)


def _spans(tensors: Sequence[TensorInfo]) -> list[Span]:
    """Neighbours in a file make one span, and so one system call."""
    spans, size = [span_of(tensors[0])], tensors[0].nbytes
    for tensor in tensors[1:]:
        file, offset, length = spans[-1]
        if tensor.offset == offset + length and tensor.file == file:
            spans[-1] = Span(file, offset, length + size)
        else:
            spans.append(Span(tensor.file, tensor.offset, size))
    return spans
