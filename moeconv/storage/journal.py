"""The record of the finished work in a staging folder, from which an interrupted conversion resumes.

Data always reaches the disk before the entry that records it.
"""

import json
import os
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from moeconv.storage.spans import Span, Written, is_intact

JOURNAL_VERSION = 2
_VERSION_WITHOUT_CHECKSUMS = 1
_PREFIX = ".journal-"
_SECONDS_BETWEEN_FLUSHES = 2.0


@dataclass(frozen=True)
class Entry:
    """One finished piece of work: the bytes that it wrote, and its result as a JSON value."""

    written: list[Written]
    result: Any

    def is_intact(self, staging: Path) -> bool:
        return all(is_intact(staging, part) for part in self.written)


def read_journals(staging: Path) -> tuple[dict[str, Any] | None, dict[str, Entry]]:
    """Return the identity of what earlier runs were making, or None if there were none, and their entries by key.

    A line that a kill cut short, or that fails its checksum, is passed over, and so its work is done again.
    """
    identity = None
    entries = {}
    for path in sorted(staging.glob(f"{_PREFIX}*"), key=lambda path: path.stat().st_mtime_ns):
        version = JOURNAL_VERSION
        for line in path.read_bytes().splitlines():
            try:
                record = json.loads(line)
                if "journal_version" in record:
                    identity = dict(record["identity"])
                    version = record["journal_version"]
                    if version not in (_VERSION_WITHOUT_CHECKSUMS, JOURNAL_VERSION):
                        identity["version"] = None  # No run has this identity, so nothing is resumed.
                elif _is_trusted(record, version):
                    written = [
                        Written(Span(Path(file).name, int(offset), int(length)), checksum)
                        for file, offset, length, checksum in record["written"]
                    ]
                    entries[record["key"]] = Entry(written, record["result"])
            except (ValueError, LookupError, TypeError):
                continue
    return identity, entries


def _is_trusted(record: dict[str, Any], version: int) -> bool:
    if "checksum" not in record:
        return version == _VERSION_WITHOUT_CHECKSUMS
    return bool(record["checksum"] == _checksum(record))


def _checksum(record: dict[str, Any]) -> str:
    """Hash an entry. Its result decides input scales and the report, so it is guarded like the written bytes."""
    return xxhash.xxh3_64_hexdigest(json.dumps([record["key"], record["written"], record["result"]]).encode())


def _line(key: str, entry: Entry) -> dict[str, Any]:
    record = {"key": key, "written": [[*part.span, part.checksum] for part in entry.written], "result": entry.result}
    return record | {"checksum": _checksum(record)}


class Journal:
    """One rank's journal. Entries are flushed together, in the background, so that syncing overlaps the work."""

    def __init__(self, staging: Path, identity: dict[str, str], rank: int) -> None:
        self._staging = staging
        self._path = staging / f"{_PREFIX}{rank}"
        self._header = {"journal_version": JOURNAL_VERSION, "identity": identity}
        self._pending: deque[tuple[str, Entry]] = deque()
        self._flushing = threading.Lock()
        self._closing = threading.Event()
        self._failure: OSError | None = None
        self._thread = threading.Thread(target=self._flush_now_and_then, daemon=True)

    def __enter__(self) -> Self:
        self._append([self._header])
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        try:
            self.flush()
        except OSError:
            if kind is None:
                raise

    def record(self, key: str, entry: Entry) -> None:
        """Queue an entry for the next flush. Any thread may call this."""
        if self._failure:
            raise self._failure
        self._pending.append((key, entry))

    def flush(self) -> None:
        """Sync the files that the queued entries wrote, and then store the entries."""
        with self._flushing:
            if self._failure:  # A failed sync may have dropped data, and the next one would not say so.
                raise self._failure
            # Other threads may append meanwhile, so entries are taken one by one.
            batch = [self._pending.popleft() for _ in range(len(self._pending))]
            try:
                for name in {part.span.file for _, entry in batch for part in entry.written}:
                    sync(self._staging / name)
                self._append([_line(key, entry) for key, entry in batch])
            except OSError as error:
                self._failure = error
                raise

    def _flush_now_and_then(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_FLUSHES):
            try:
                self.flush()
            except OSError:
                return  # The next call of `record` raises it.

    def _append(self, records: list[dict[str, Any]]) -> None:
        if records:
            with self._path.open("a", encoding="utf-8") as file:
                file.write("".join(f"\n{json.dumps(record)}" for record in records))
            sync(self._path)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
