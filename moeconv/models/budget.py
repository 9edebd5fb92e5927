"""Turns a limit on memory into a number of threads and a size for groups of experts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from moeconv.errors import MoeconvError
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.units import parse_size, show_size

Result = TypeVar("Result")
_MOST_THREADS = 15
_INTERPRETER_BYTES = 500_000_000  # What Python with torch takes, or a CUDA context.
_ROUNDING_MARGIN = 10_000_000  # Keeps a suggested limit large enough after it is rounded for display.


@dataclass(frozen=True)
class _DeviceDefaults:
    max_memory: str
    least_threads: int
    group_bytes: int  # A larger group is no faster.
    working_copies: float  # The temporaries of the one group that is being computed on, in units of its size.


_DEVICE_DEFAULTS = {
    # Small groups reuse the allocator's pages.
    "cpu": _DeviceDefaults(max_memory="1.5GB", least_threads=3, group_bytes=32 * 2**20, working_copies=2),
    # The kernel check computes its reference in float32.
    "cuda": _DeviceDefaults(max_memory="8GB", least_threads=6, group_bytes=320 * 2**20, working_copies=6),
}


@dataclass(frozen=True)
class Budget:
    """How much work may be in memory at once. Each thread holds one group of experts, and one at a time computes."""

    threads: int
    group_bytes: int  # A group's size in BF16.

    @classmethod
    def of(cls, model: Model, device_type: str, max_memory: int | str | None = None) -> Budget:
        """Fits the work into `max_memory`, such as "4GB", or else into the device's default.

        Groups shrink first, down to one expert, and then the threads become fewer. Raises `MoeconvError` if
        `max_memory` is too small for one expert. The default limit is exceeded instead.
        """
        defaults = _DEVICE_DEFAULTS[device_type]
        usable_bytes = parse_size(max_memory or defaults.max_memory) - _INTERPRETER_BYTES
        _, routed = model.routed[0]
        if _is_bf16(model, routed):
            copies_per_thread = 1.1
            working_copies = defaults.working_copies
        else:
            # Any other source is widened to float32 on the way.
            copies_per_thread = 2.1
            working_copies = defaults.working_copies + 2

        least_bytes = routed.expert_bytes * (copies_per_thread + working_copies)
        if max_memory and usable_bytes < least_bytes:
            enough = show_size(least_bytes + _INTERPRETER_BYTES + _ROUNDING_MARGIN)
            raise MoeconvError(f"--max-memory {max_memory} cannot hold one expert. Give {enough} or more.")

        wanted_threads = min(max(defaults.least_threads, _usable_cores() - 1), _MOST_THREADS)
        affordable_group = int(usable_bytes / (wanted_threads * copies_per_thread + working_copies))
        group_bytes = max(min(defaults.group_bytes, affordable_group), routed.expert_bytes)
        affordable_threads = int((usable_bytes / group_bytes - working_copies) / copies_per_thread)
        return cls(threads=max(min(wanted_threads, affordable_threads), 1), group_bytes=group_bytes)

    def groups(self, mlp: MlpSpec) -> list[range]:
        """Divides a layer's experts into ranges that fit the budget."""
        return mlp.groups(self.group_bytes)

    def in_threads(
        self, calls: Iterable[Callable[[], Result]], on_error: Callable[[], None] | None = None
    ) -> list[Result]:
        """Runs the calls on the budget's threads, and returns their results in order.

        The first error, in the calls' order, cancels those that have not begun and is raised once the others end.
        `on_error` is called before that wait, to release any call that would otherwise block for ever.
        """
        pool = ThreadPoolExecutor(self.threads)
        try:
            futures = [pool.submit(call) for call in calls]
            return [future.result() for future in futures]
        except BaseException:
            if on_error is not None:
                on_error()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _is_bf16(model: Model, mlp: MlpSpec) -> bool:
    weight = model.stored(mlp).of("up", range(1))[0]
    return weight.format is None and weight.parts["values"].dtype == "BF16"


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
