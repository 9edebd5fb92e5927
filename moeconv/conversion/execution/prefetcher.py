"""Fetches a Hub model's shards while earlier ones convert, and drops those that are done with if asked to."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from moeconv.errors import MoeconvError
from moeconv.storage.files import Files

_MOST_SHARDS_AHEAD = 2  # that may wait unused on the disk, when shards are not kept


class ShardPrefetcher:
    """Downloads shards in a background thread, which runs for as long as this is entered as a context.

    `needs` holds the shards of each coming call of `holding`, in the order of the calls. A shard in `droppable` is
    deleted when the last call that needs it ends.
    """

    def __init__(self, files: Files, needs: Iterable[Iterable[str]], droppable: Iterable[str] = ()) -> None:
        self._files = files
        self._droppable = set(droppable)
        self._remaining_uses = Counter(name for shards in needs for name in shards)
        self._absent = [name for name in self._remaining_uses if not (files.folder / name).exists()]
        self._unused: set[str] = set()  # fetched, and not yet held
        self._requested: set[str] = set()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        if self._absent:
            threading.Thread(target=self._fetch_all, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, cause: BaseException | None = None) -> None:
        """Fetch no more shards, and raise `cause` in every thread that waits for one."""
        with self._changed:
            self._failure = self._failure or cause or MoeconvError("The conversion was stopped.")
            self._changed.notify_all()

    @contextmanager
    def holding(self, shards: list[str]) -> Iterator[None]:
        """Wait until these shards are on the disk, and keep them there until the block ends."""
        with self._changed:
            self._requested.update(shards)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or not self._any_absent(shards))
            if self._failure and self._any_absent(shards):
                raise self._failure
            self._unused -= set(shards)
            self._changed.notify_all()
        yield
        with self._changed:
            self._remaining_uses.subtract(shards)
            for name in shards:
                if not self._remaining_uses[name] and name in self._droppable:
                    self._files.drop(name)

    def _any_absent(self, shards: Iterable[str]) -> bool:
        return any(name in self._absent for name in shards)

    def _may_fetch(self) -> bool:
        if not self._droppable or len(self._unused) < _MOST_SHARDS_AHEAD:
            return True
        return not self._requested.isdisjoint(self._absent)

    def _fetch_all(self) -> None:
        while self._absent:
            with self._changed:
                self._changed.wait_for(lambda: self._failure or self._may_fetch())
                if self._failure:
                    return
            try:
                self._files.fetch(self._absent[:1])
            except Exception as error:
                self.stop(error)
                return
            with self._changed:
                self._unused.add(self._absent.pop(0))
                self._changed.notify_all()
