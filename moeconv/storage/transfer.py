"""Moves bytes between files and memory, on a CPU or a GPU. Nothing is memory-mapped, so resident memory stays small."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from moeconv.errors import MoeconvError

_CHUNK = 2 * 2**20
_PINNED_BYTES = 16 * 2**20  # pinning costs half a second per GB, so each thread reuses one small buffer
# For a GPU, several threads read the stack that was asked for first, so that its arithmetic starts early.
_READERS = ThreadPoolExecutor(8)


class Span(NamedTuple):
    file: str
    offset: int
    length: int


class Written(NamedTuple):
    span: Span
    checksum: int


_Parts = list[tuple[int, Span]]  # each with its start in a buffer


class _OpenFiles(ExitStack):
    def __init__(self, folder: Path, mode: str) -> None:
        super().__init__()
        self._folder, self._mode, self._open = folder, mode, dict[str, int]()

    def read(self, span: Span, into: memoryview) -> None:
        part, offset = into[: span.length], span.offset
        while part:
            if not (count := os.preadv(self._descriptor(span.file), [part], offset)):
                raise MoeconvError(
                    f"{self._folder / span.file} became shorter while it was read. Let its writer finish, then retry."
                )
            part, offset = part[count:], offset + count

    def write(self, span: Span, data: memoryview) -> Written:
        part, offset = data[: span.length], span.offset
        checksum = _checksum([part])
        while part:
            count = os.pwrite(self._descriptor(span.file), part, offset)
            part, offset = part[count:], offset + count
        return Written(span, checksum)

    def _descriptor(self, name: str) -> int:
        if name not in self._open:
            self._open[name] = self.enter_context((self._folder / name).open(self._mode, buffering=0)).fileno()
        return self._open[name]


def read_chunks(folder: Path, span: Span) -> Iterator[memoryview]:
    """Each chunk is valid until the next is asked for."""
    buffer = np.empty(min(span.length, _CHUNK), np.uint8).data
    with _OpenFiles(folder, "rb") as files:
        for _, ((_, part),) in _windows([span], _CHUNK):
            files.read(part, buffer)
            yield buffer[: part.length]


def write_chunks(folder: Path, span: Span, chunks: Iterable[memoryview]) -> list[Written]:
    written, offset = [], span.offset
    with _OpenFiles(folder, "r+b") as files:
        for chunk in chunks:
            written.append(files.write(Span(span.file, offset, len(chunk)), chunk))
            offset += len(chunk)
    return written


def checksum_of(folder: Path, span: Span) -> int:
    return _checksum(read_chunks(folder, span))


def is_intact(folder: Path, written: Written) -> bool:
    try:
        return checksum_of(folder, written.span) == written.checksum
    except (OSError, MoeconvError):
        return False


def read_bytes(folder: Path, spans: Sequence[Span], device: torch.device) -> Tensor:
    size = sum(span.length for span in spans)
    if device.type != "cuda" or size <= _CHUNK:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        for _, parts in _windows(spans, max(size, 1)):
            _read_parts(folder, parts, data.numpy().data)
        return data.to(device)

    def upload(window: slice, parts: _Parts) -> None:
        lane, target = _lane(data.device), data[window]
        _read_parts(folder, parts, lane.view)
        lane.copy(lane.buffer[: len(target)], target)

    data = torch.empty(size, dtype=torch.uint8, device=device)
    torch.cuda.current_stream(device).synchronize()  # a kernel may still be using this memory
    list(_READERS.map(upload, *zip(*_windows(spans, _PINNED_BYTES), strict=True)))
    return data


def write_bytes(folder: Path, spans: Sequence[Span], data: Tensor) -> list[Written]:
    with _OpenFiles(folder, "r+b") as files:
        if data.is_cpu or len(data) <= _CHUNK:
            view = data.cpu().numpy().data
            # In chunks, so that each is still in the cache when it is written after its checksum.
            return [
                files.write(part, view[window][start:])
                for window, parts in _windows(spans, _CHUNK)
                for start, part in parts
            ]
        lane, written = _lane(data.device), list[Written]()
        torch.cuda.current_stream(data.device).synchronize()
        for window, parts in _windows(spans, _PINNED_BYTES):
            lane.copy(data[window], lane.buffer[: window.stop - window.start])
            written += (files.write(part, lane.view[start:]) for start, part in parts)
        return written


def _read_parts(folder: Path, parts: _Parts, into: memoryview) -> None:
    with _OpenFiles(folder, "rb") as files:
        for start, part in parts:
            files.read(part, into[start:])


def _windows(spans: Sequence[Span], size: int) -> Iterator[tuple[slice, _Parts]]:
    """The spans' bytes, end to end, cut into windows: each one's range, and its parts."""
    parts: _Parts = []
    begin = filled = 0
    for file, offset, length in spans:
        while length:
            taken = min(length, size - filled)
            parts.append((filled, Span(file, offset, taken)))
            offset, length, filled = offset + taken, length - taken, filled + taken
            if filled == size:
                yield slice(begin, begin + size), parts
                parts, begin, filled = [], begin + size, 0
    if parts:
        yield slice(begin, begin + filled), parts


def _checksum(chunks: Iterable[memoryview]) -> int:
    state = xxhash.xxh3_64()
    for chunk in chunks:
        state.update(chunk)
    return state.intdigest()


class _Lane:
    """One thread's stream and pinned buffer, so that its copies overlap the others' and the arithmetic."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)
        self.buffer = torch.empty(_PINNED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.view = self.buffer.numpy().data

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Waits for the copy, which takes a twentieth of the time that its file does."""
        with self._stream:
            target.copy_(source)


_LANES = threading.local()


def _lane(device: torch.device) -> _Lane:
    if str(device) not in vars(_LANES):
        setattr(_LANES, str(device), _Lane(device))
    return getattr(_LANES, str(device))
