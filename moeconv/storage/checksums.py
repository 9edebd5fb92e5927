"""Checksums of finished files, put together from those that were taken while each part was written.

Hashing a file whole would mean reading the output again. Instead a file's checksum is the digest of its parts'
checksums, and the parts' lengths are stored beside it.
"""

import base64
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from moeconv.report import FileChecksum
from moeconv.storage.spans import Span, Written, checksum_of

_INTEGER = struct.Struct("<Q")
_MOST_PARTS = 2**22  # The report that lists a file's parts is untrusted, so their number is limited.


def file_checksums(folder: Path, names: Iterable[str], written: Iterable[Written]) -> dict[str, FileChecksum]:
    """Return each file's checksum. Only the bytes that `written` does not cover, such as headers, are read."""
    by_file: dict[str, list[Written]] = defaultdict(list)
    for part in written:
        by_file[part.span.file].append(part)
    checksums = {}
    for name in sorted(names):
        parts = list(_covering_parts(folder, name, by_file[name]))
        lengths = _packed(part.span.length for part in parts)
        checksums[name] = FileChecksum(
            digest=_digest(part.checksum for part in parts),
            part_lengths=base64.b64encode(zlib.compress(lengths)).decode(),
        )
    return checksums


def matches_checksum(folder: Path, name: str, expected: FileChecksum) -> bool:
    """Read the whole file, and return whether it has the expected checksum."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(expected.part_lengths), _MOST_PARTS * _INTEGER.size)
        lengths = [length for (length,) in _INTEGER.iter_unpack(data)]
    except (ValueError, struct.error, zlib.error):
        return False
    path = folder / name
    if not path.is_file() or path.stat().st_size != sum(lengths):
        return False
    checksums = []
    offset = 0
    for length in lengths:
        checksums.append(checksum_of(folder, Span(name, offset, length)))
        offset += length
    return _digest(checksums) == expected.digest


def _covering_parts(folder: Path, name: str, written: list[Written]) -> Iterator[Written]:
    """Yield parts that cover the file exactly once. A resumed run may have written some bytes twice."""

    def read_part(start: int, stop: int) -> Written:
        span = Span(name, start, stop - start)
        return Written(span, checksum_of(folder, span))

    end = 0
    for part in sorted(written):
        if part.span.offset < end:
            continue
        if part.span.offset > end:
            yield read_part(end, part.span.offset)
        yield part
        end = part.span.offset + part.span.length
    size = (folder / name).stat().st_size
    if end < size:
        yield read_part(end, size)


def _digest(checksums: Iterable[int]) -> str:
    return xxhash.xxh3_64_hexdigest(_packed(checksums))


def _packed(integers: Iterable[int]) -> bytes:
    return b"".join(map(_INTEGER.pack, integers))
