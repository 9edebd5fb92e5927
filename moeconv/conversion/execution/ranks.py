"""The processes that share a job. They exchange results, never weights: those go through the file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from moeconv.errors import MoeconvError

T = TypeVar("T")
_FAILURE = "moeconv/failure"
# A rank may wait hours for a slower one. A dead one is noticed at once, by its closed connection.
_PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    store: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, once all have come this far."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        with self._watching():
            distributed.all_gather_object(values, value)
        return values

    def check(self) -> None:
        """Stop if another rank has."""
        if self.store is not None:
            with self._watching():
                if self.store.check([_FAILURE]):
                    raise RuntimeError

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = "Another rank stopped."
            with suppress(RuntimeError):
                cause = self.store.get(_FAILURE).decode() if self.store.check([_FAILURE]) else cause
            raise MoeconvError(f"{cause} Finished work is kept: run the same command again.") from error


def launched_as_ranks() -> bool:
    """By torchrun, or anything else that sets its variables."""
    return os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def joined(distributed_job: bool) -> Iterator[Ranks]:
    if not (distributed_job and launched_as_ranks()):
        yield Ranks()
        return
    from torch import distributed

    store, rank, size = next(distributed.rendezvous("env://", timeout=timedelta(minutes=10)))
    store = distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    try:
        yield Ranks(rank, size, store)
    except BaseException as error:
        with suppress(RuntimeError):
            store.compare_set(_FAILURE, "", f"Rank {rank} failed: {error or type(error).__name__}")
        raise
    finally:
        distributed.destroy_process_group()
