"""Splits a plan into tasks, runs them on threads, and gathers what they measured."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from moeconv.families.structure import Mlps
from moeconv.pipeline.layer_reports import layer_report
from moeconv.pipeline.tasks import Outcome, Tasks
from moeconv.plan.work import Copy, Experts, Linears, Work
from moeconv.progress import Progress
from moeconv.report import LayerReport

T = TypeVar("T")
# By device: threads, and the bytes that one group of experts has as BF16.
_THREADS = {"cpu": 2, "cuda": 6}
_GROUP_BYTES = {"cpu": 128 * 2**20, "cuda": 320 * 2**20}


def run(tasks: Tasks, progress: Progress) -> list[LayerReport]:
    """Fill the stage's shards."""
    for shard in tasks.plan.shards.shards:
        with (tasks.stage / shard.name).open("wb") as file:
            file.write(shard.header)
            file.truncate(shard.nbytes)
    steps = [(work, *step) for work in tasks.plan.works for step in _steps(tasks, work)]
    progress.start(sum(size for _, _, size in steps))

    def do(step: Callable[[], Outcome | None], size: int) -> Outcome | None:
        outcome = step()
        progress.advance(size)
        return outcome

    outcomes: dict[int, list[Outcome]] = defaultdict(list)
    results = in_threads((partial(do, step, size) for _, step, size in steps), tasks.device)
    for (work, _, _), outcome in zip(steps, results, strict=True):
        if outcome:
            outcomes[id(work)].append(outcome)

    reports = []
    for work in tasks.plan.works:
        if isinstance(work, Experts | Linears) and outcomes[id(work)]:
            reports.append(report := layer_report(work, outcomes[id(work)]))
            if isinstance(work, Experts) and report.input_scale and report.down_input_scale:
                scales = report.input_scale, report.down_input_scale
                tasks.write(work.target.input_scale_pieces(*scales, tasks.plan.shards.tensors))
    return reports


def in_threads(steps: Iterable[Callable[[], T]], device: torch.device) -> list[T]:
    """The first error, in the steps' order, cancels those that have not begun."""
    pool = ThreadPoolExecutor(_THREADS[device.type])
    try:
        return [future.result() for future in [pool.submit(step) for step in steps]]
    finally:
        pool.shutdown(cancel_futures=True)


def groups(mlps: Mlps, device: torch.device, decoded: bool = False) -> list[range]:
    """Of one size where that is possible, since a kernel may compile anew for each. `decoded` is float32."""
    expert_bytes = (4 if decoded else 2) * len(mlps.projections) * mlps.hidden * mlps.intermediate
    most = max(_GROUP_BYTES[device.type] // expert_bytes, 1)
    size = next((size for size in range(most, most // 2, -1) if mlps.count % size == 0), most)
    return [range(start, min(start + size, mlps.count)) for start in range(0, mlps.count, size)]


def _steps(tasks: Tasks, work: Work) -> Iterator[tuple[Callable[[], Outcome | None], int]]:
    size = sum(tensor.nbytes for tensor in work.reads())
    if isinstance(work, Experts):
        mlps = work.source.mlps
        for chosen in groups(mlps, tasks.device, work.source.format is not None):
            yield partial(tasks.experts, work, chosen), size * len(chosen) // mlps.count
    elif isinstance(work, Linears):
        yield partial(tasks.linears, work), size
    else:
        yield partial(tasks.copy, work) if isinstance(work, Copy) else partial(tasks.stack, work), size
