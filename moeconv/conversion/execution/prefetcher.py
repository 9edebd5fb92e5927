"""Fetches a Hub model's shards while earlier ones convert, and drops those that are done with if asked to."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from moeconv.errors import MoeconvError
from moeconv.storage.files import Files

_AHEAD = 2  # shards that may wait on the disk unused, when they are not kept


class ShardPrefetcher:
    def __init__(self, files: Files, needs: Iterable[Iterable[str]], droppable: Iterable[str] = ()) -> None:
        """`needs` holds each step's shards, in the steps' order."""
        self._files, self._droppable = files, set(droppable)
        self._users = Counter(name for shards in needs for name in shards)
        self._absent = [name for name in self._users if not (files.folder / name).exists()]
        self._unused: set[str] = set()
        self._awaited: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        if self._absent:
            threading.Thread(target=self._fetch_all, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, cause: BaseException | None = None) -> None:
        with self._changed:
            self._failure = self._failure or cause or MoeconvError("The conversion was stopped.")
            self._changed.notify_all()

    @contextmanager
    def holding(self, shards: list[str]) -> Iterator[None]:
        with self._changed:
            self._awaited.update(shards)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or not any(name in self._absent for name in shards))
            if self._failure and any(name in self._absent for name in shards):
                raise self._failure
            self._unused -= set(shards)
            self._changed.notify_all()
        yield
        with self._changed:
            self._users.subtract(shards)
            for name in shards:
                if not self._users[name] and name in self._droppable:
                    self._files.drop(name)

    def _fetch_all(self) -> None:
        def may_go_on() -> bool:
            needed_now = any(self._awaited[name] for name in self._absent)
            return bool(self._failure or needed_now or not self._droppable or len(self._unused) < _AHEAD)

        while self._absent:
            with self._changed:
                self._changed.wait_for(may_go_on)
                if self._failure:
                    return
            try:
                self._files.fetch(self._absent[:1])
            except Exception as error:
                return self.stop(error)
            with self._changed:
                self._unused.add(self._absent.pop(0))
                self._changed.notify_all()
