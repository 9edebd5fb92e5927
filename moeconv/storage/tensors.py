"""Reads and writes stacks of tensors whose places in the files are known."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.storage.header import TensorInfo, span_of
from moeconv.storage.spans import Span, Written
from moeconv.storage.transfer import read_bytes, write_bytes

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}
CPU = torch.device("cpu")


def read_stack(folder: Path, tensors: Sequence[TensorInfo], device: torch.device = CPU) -> Tensor:
    """Read tensors of one size and dtype. The result has the shape `[len(tensors), *tensors[0].shape]`."""
    first = tensors[0]
    if first.dtype not in TORCH_DTYPES:
        raise MoeconvError(f"{first.name} is {first.dtype}. Save the model in BF16, FP16 or FP32.")
    data = read_bytes(folder, _merged_spans(tensors), device)
    return data.view(TORCH_DTYPES[first.dtype]).view(len(tensors), *first.shape)


def write_stack(folder: Path, places: Sequence[TensorInfo], stack: Tensor) -> list[Written]:
    """Divide the stack's bytes, in order, among planned tensors of one size and dtype."""
    data = stack.contiguous().view(-1).view(torch.uint8)
    if len(data) != len(places) * places[0].nbytes or stack.dtype != TORCH_DTYPES[places[0].dtype]:
        raise AssertionError(f"{places[0]} was planned, but the tensor is {stack.dtype} {tuple(stack.shape)}")
    return write_bytes(folder, _merged_spans(places), data)


def _merged_spans(tensors: Sequence[TensorInfo]) -> list[Span]:
    """Return the spans of tensors of one size. Neighbours in a file make one span, and so one system call."""
    size = tensors[0].nbytes
    spans = [span_of(tensors[0])]
    for tensor in tensors[1:]:
        file, offset, length = spans[-1]
        if tensor.offset == offset + length and tensor.file == file:
            spans[-1] = Span(file, offset, length + size)
        else:
            spans.append(Span(tensor.file, tensor.offset, size))
    return spans
