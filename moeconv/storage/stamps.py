"""Notices when a source's files are no longer the ones that a job began with."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from moeconv.errors import MoeconvError


class Stamp(NamedTuple):
    size: int
    modified: int
    # `cp -p`, `rsync -a` and `tar` restore the time of modification, but no program can restore this one.
    status_changed: int


class Stamps:
    """The state of a folder's files before any of them was read."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder = folder
        self._stamps = {name: self._read(name) for name in names}

    def identity(self, names: Iterable[str]) -> object:
        """A value that differs whenever one of these files does."""
        return [(name, *(self._stamps.get(name) or ())) for name in sorted(names)]

    def require_unchanged(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._stamps and self._read(name) != self._stamps[name]:
                raise MoeconvError(
                    f"{self._folder / name} changed during the run, so the output could mix two models. "
                    "Wait until nothing writes to the source, and then start again with --overwrite."
                )

    def _read(self, name: str) -> Stamp | None:
        try:
            status = (self._folder / name).stat()
        except FileNotFoundError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class PinnedRevision(Stamps):
    """A commit on the Hub cannot change, and its files come and go in the cache."""

    def __init__(self, folder: Path, revision: str | None) -> None:
        super().__init__(folder, ())
        self._revision = revision

    def identity(self, names: Iterable[str]) -> object:
        return self._revision
