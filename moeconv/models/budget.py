"""Turns a limit on memory into threads and a size for groups of experts."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch

from moeconv.errors import MoeconvError
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.units import parse_size, show_size

T = TypeVar("T")
_MOST_THREADS = 15
_INTERPRETER_BYTES = 500_000_000  # Python with torch, or a CUDA context


@dataclass(frozen=True)
class _DeviceDefaults:
    default_limit: str
    least_threads: int
    group_bytes: int  # larger gains nothing
    working_copies: float  # of the one group that is being computed on, beyond what its thread holds


# On a CPU, small groups reuse the allocator's pages. On a GPU, the gate's reference is float32.
_DEVICE_DEFAULTS = {
    "cpu": _DeviceDefaults("1.5GB", 3, 32 * 2**20, 2),
    "cuda": _DeviceDefaults("8GB", 6, 320 * 2**20, 6),
}


@dataclass(frozen=True)
class Budget:
    threads: int
    group_bytes: int  # as BF16

    @classmethod
    def of(cls, model: Model, device: torch.device, max_memory: int | str | None = None) -> "Budget":
        defaults, routed = _DEVICE_DEFAULTS[device.type], model.stored(model.routed[0][1])
        usable = parse_size(max_memory or defaults.default_limit) - _INTERPRETER_BYTES
        is_bf16 = not routed.format and routed.of("up", range(1))[0].parts["values"].dtype == "BF16"
        # A thread holds a group, or its result. Any source but BF16 is widened to float32 on the way.
        held, working = (1.1, defaults.working_copies) if is_bf16 else (2.1, defaults.working_copies + 2)
        expert = routed.spec.expert_bytes
        if max_memory and usable < (least := expert * (held + working)):
            enough = show_size(least + _INTERPRETER_BYTES + 1e7)
            raise MoeconvError(f"--max-memory {max_memory} cannot hold one expert. Give {enough} or more.")
        threads = min(max(defaults.least_threads, _usable_cores() - 1), _MOST_THREADS)
        group = max(min(defaults.group_bytes, int(usable / (threads * held + working))), expert)
        return cls(max(min(threads, int((usable / group - working) / held)), 1), group)

    def groups(self, mlp: MlpSpec) -> list[range]:
        return mlp.groups(self.group_bytes)

    def in_threads(self, steps: Iterable[Callable[[], T]], on_error: Callable[[], None] = lambda: None) -> list[T]:
        """The first error, in the steps' order, cancels those that have not begun."""
        pool = ThreadPoolExecutor(self.threads)
        try:
            return [future.result() for future in [pool.submit(step) for step in steps]]
        except BaseException:
            on_error()  # so that no running step waits for ever
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
