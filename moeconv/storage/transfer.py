"""Moves bytes between spans of files and a tensor, on a CPU or a GPU."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moeconv.storage.spans import CHUNK_BYTES, OpenFiles, Span, Written

_PINNED_BYTES = 16 * 2**20  # Pinning costs half a second per GB, so each thread reuses one small buffer.
# For a GPU, several threads read the stack that was asked for first, so that its arithmetic starts early.
_READERS = ThreadPoolExecutor(8)


class _Window(NamedTuple):
    """A range of a tensor's bytes, and where those bytes lie in the files."""

    in_tensor: slice
    parts: list[tuple[int, Span]]  # Each span comes with its start, counted from the start of the window.


def read_bytes(folder: Path, spans: Sequence[Span], device: torch.device) -> Tensor:
    """Return the bytes of the spans, end to end, as a flat uint8 tensor on the device."""
    size = sum(span.length for span in spans)
    if device.type != "cuda" or size <= CHUNK_BYTES:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        for window in _windows(spans, max(size, 1)):
            _read_window(folder, window, data.numpy().data)
        return data.to(device)

    data = torch.empty(size, dtype=torch.uint8, device=device)

    def upload(window: _Window) -> None:
        pinned = _pinned_buffer(data.device)
        target = data[window.in_tensor]
        _read_window(folder, window, pinned.view)
        pinned.copy(pinned.tensor[: len(target)], target)

    torch.cuda.current_stream(device).synchronize()  # A kernel may still be using this memory.
    list(_READERS.map(upload, _windows(spans, _PINNED_BYTES)))
    return data


def write_bytes(folder: Path, spans: Sequence[Span], data: Tensor) -> list[Written]:
    """Fill the spans in order from a flat uint8 tensor. A long span is written, and checksummed, in several parts."""
    written = []
    with OpenFiles(folder, "r+b") as files:
        if data.is_cpu or len(data) <= CHUNK_BYTES:
            view = data.cpu().numpy().data
            for window in _windows(spans, CHUNK_BYTES):
                written += _write_window(files, window, view[window.in_tensor])
        else:
            pinned = _pinned_buffer(data.device)
            torch.cuda.current_stream(data.device).synchronize()
            for window in _windows(spans, _PINNED_BYTES):
                source = data[window.in_tensor]
                pinned.copy(source, pinned.tensor[: len(source)])
                written += _write_window(files, window, pinned.view)
    return written


def _read_window(folder: Path, window: _Window, into: memoryview) -> None:
    with OpenFiles(folder, "rb") as files:
        for start, span in window.parts:
            files.read(span, into[start:])


def _write_window(files: OpenFiles, window: _Window, data: memoryview) -> list[Written]:
    return [files.write(span, data[start:]) for start, span in window.parts]


def _windows(spans: Sequence[Span], size: int) -> Iterator[_Window]:
    """Lay the spans end to end, and cut them into windows of `size` bytes. The last window may be shorter."""
    parts: list[tuple[int, Span]] = []
    begin = 0
    filled = 0
    for file, offset, length in spans:
        while length:
            taken = min(length, size - filled)
            parts.append((filled, Span(file, offset, taken)))
            offset += taken
            length -= taken
            filled += taken
            if filled == size:
                yield _Window(slice(begin, begin + size), parts)
                parts = []
                begin += size
                filled = 0
    if parts:
        yield _Window(slice(begin, begin + filled), parts)


class _PinnedBuffer:
    """One thread's pinned memory and GPU stream, which let its copies overlap other threads' and the arithmetic."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)
        self.tensor = torch.empty(_PINNED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.view = self.tensor.numpy().data

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copy, and wait for it. The wait is a twentieth of the time that the file's read or write takes."""
        with self._stream:
            target.copy_(source)


class _ThreadBuffers(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, _PinnedBuffer] = {}


_THREAD_BUFFERS = _ThreadBuffers()


def _pinned_buffer(device: torch.device) -> _PinnedBuffer:
    buffers = _THREAD_BUFFERS.by_device
    if device not in buffers:
        buffers[device] = _PinnedBuffer(device)
    return buffers[device]
