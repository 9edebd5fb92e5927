"""Reads, writes and checksums ranges of bytes in files. Nothing is memory-mapped, so resident memory stays small."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from moeconv.errors import MoeconvError

CHUNK_BYTES = 2 * 2**20  # This much stays in the CPU's cache between its checksum and its write.
# The bytes of an element, and its exponent's bits. A float is NaN or infinite when those bits are all set.
_EXPONENT_MASKS = {"BF16": (2, 0x7F80), "F16": (2, 0x7C00), "F32": (4, 0x7F800000)}


class Span(NamedTuple):
    """A range of bytes in a file. The file's name is relative to the checkpoint's folder."""

    file: str
    offset: int
    length: int


class Written(NamedTuple):
    """A span that was written, with the XXH3 checksum of its bytes."""

    span: Span
    checksum: int


class OpenFiles(ExitStack):
    """Opens each file of a folder on first use, and closes them all at the end of the `with` block."""

    def __init__(self, folder: Path, mode: Literal["rb", "r+b"]) -> None:
        super().__init__()
        self._folder = folder
        self._mode = mode
        self._descriptors: dict[str, int] = {}

    def read(self, span: Span, into: memoryview) -> None:
        """Fill the start of `into` with the span's bytes."""
        remaining = into[: span.length]
        offset = span.offset
        while remaining:
            count = os.preadv(self._descriptor(span.file), [remaining], offset)
            if count == 0:
                raise MoeconvError(
                    f"{self._folder / span.file} became shorter while it was read. Let its writer finish, then retry."
                )
            remaining = remaining[count:]
            offset += count

    def write(self, span: Span, data: memoryview) -> Written:
        """Fill the span with the start of `data`."""
        remaining = data[: span.length]
        checksum = xxhash.xxh3_64_intdigest(remaining)
        offset = span.offset
        while remaining:
            count = os.pwrite(self._descriptor(span.file), remaining, offset)
            remaining = remaining[count:]
            offset += count
        return Written(span, checksum)

    def _descriptor(self, name: str) -> int:
        if name not in self._descriptors:
            file = self.enter_context((self._folder / name).open(self._mode, buffering=0))
            self._descriptors[name] = file.fileno()
        return self._descriptors[name]


def read_chunks(folder: Path, span: Span) -> Iterator[memoryview]:
    """Yield the span's bytes in chunks. They share a buffer, so each is valid only until the next is asked for."""
    import numpy as np  # Unlike a bytearray, its buffer is not zeroed first.

    buffer = np.empty(min(span.length, CHUNK_BYTES), np.uint8).data
    with OpenFiles(folder, "rb") as files:
        for start in range(0, span.length, CHUNK_BYTES):
            length = min(span.length - start, CHUNK_BYTES)
            files.read(Span(span.file, span.offset + start, length), buffer)
            yield buffer[:length]


def write_chunks(folder: Path, span: Span, chunks: Iterable[memoryview]) -> list[Written]:
    """Write the chunks one after another from the start of the span, in a file that already exists."""
    written = []
    offset = span.offset
    with OpenFiles(folder, "r+b") as files:
        for chunk in chunks:
            written.append(files.write(Span(span.file, offset, len(chunk)), chunk))
            offset += len(chunk)
    return written


def checksum_of(folder: Path, span: Span) -> int:
    state = xxhash.xxh3_64()
    for chunk in read_chunks(folder, span):
        state.update(chunk)
    return state.intdigest()


def is_intact(folder: Path, written: Written) -> bool:
    """Return whether the span can still be read, and holds what was written to it."""
    try:
        return checksum_of(folder, written.span) == written.checksum
    except (OSError, MoeconvError):
        return False


def is_finite(chunk: memoryview, dtype: str) -> bool:
    """Return whether a chunk of BF16, F16 or F32 values has no NaN or infinity. Other dtypes count as finite."""
    import numpy as np

    if dtype not in _EXPONENT_MASKS:
        return True
    item_bytes, mask = _EXPONENT_MASKS[dtype]
    exponents = np.frombuffer(chunk, f"u{item_bytes}") & mask
    return bool(exponents.max() != mask)
