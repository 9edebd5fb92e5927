"""The processes that share a job. They exchange only results, and the weights go through the file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from moeconv.errors import MoeconvError

T = TypeVar("T")
_FAILURE_KEY = "moeconv/failure"
# A rank may wait hours for a slower one. A dead one is noticed at once, by its closed connection.
_LONGEST_WAIT = timedelta(days=2)


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a job. The default is a job of one process."""

    rank: int = 0
    size: int = 1
    store: Any = None  # the key-value store of torch.distributed, where a failed rank leaves its error

    @property
    def is_leader(self) -> bool:
        """The leader alone prepares the output folder and publishes it."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Wait until all ranks have come this far, and return every rank's value."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        with self._explaining_failure():
            distributed.all_gather_object(values, value)
        return values

    def from_leader(self, value: T) -> T:
        return self.gather(value)[0]

    def wait_for_all(self) -> None:
        self.gather(None)

    def stop_if_another_failed(self) -> None:
        if self.store is not None:
            with self._explaining_failure():
                if self.store.check([_FAILURE_KEY]):
                    raise RuntimeError

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = "Another rank stopped."
            with suppress(RuntimeError):
                if self.store.check([_FAILURE_KEY]):
                    cause = self.store.get(_FAILURE_KEY).decode()
            raise MoeconvError(f"{cause} Finished work is kept: run the same command again.") from error


def launched_as_ranks() -> bool:
    """Whether this process is one of several that torchrun started, or anything else that sets its variables."""
    return os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


def local_rank() -> int:
    """Return this process's number among the ranks on its host."""
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def join_ranks(is_shared: bool) -> Iterator[Ranks]:
    """Meet the other ranks if the job is shared, and tell them if this one fails."""
    if not is_shared:
        yield Ranks()
        return
    from torch import distributed

    store, rank, size = next(distributed.rendezvous("env://", timeout=timedelta(minutes=10)))
    store = distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_LONGEST_WAIT)
    try:
        yield Ranks(rank, size, store)
    except BaseException as error:
        with suppress(RuntimeError):
            store.compare_set(_FAILURE_KEY, "", f"Rank {rank} failed: {error or type(error).__name__}")
        raise
    finally:
        distributed.destroy_process_group()
