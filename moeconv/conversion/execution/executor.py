"""Fills a stage's shards: keeps what an earlier run finished, does the rest, and gathers what was measured."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from moeconv.conversion.execution.outcome import Outcome, layer_report
from moeconv.conversion.execution.prefetcher import ShardPrefetcher
from moeconv.conversion.execution.ranks import Ranks
from moeconv.conversion.execution.schedule import WorkItem, in_working_order, shares, steps_of
from moeconv.conversion.execution.worker import Worker
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork
from moeconv.errors import MoeconvError
from moeconv.models.budget import Budget
from moeconv.progress import Progress
from moeconv.report import LayerReport
from moeconv.storage.journal import Entry, Journal
from moeconv.units import show_size


@dataclass(frozen=True)
class Executor:
    worker: Worker
    budget: Budget
    ranks: Ranks
    journal: Journal
    earlier: dict[str, Entry]
    progress: Progress
    droppable: set[str]  # source shards to delete once they are done with

    def fill(self, fitted: dict[str, list[tuple[int, Outcome]]]) -> tuple[list[LayerReport], dict[str, list[Outcome]]]:
        """Returns the layers' reports, and the outcomes behind them by module.

        `fitted` holds, by module, the groups that calibration has written already: their sizes and outcomes.
        """
        steps = steps_of(self.worker.plan, self.budget)
        steps = [
            step
            for step in steps
            if not (isinstance(step.work, ExpertsWork) and step.work.source.spec.module in fitted)
        ]
        divided = shares(steps, self.ranks.size)
        others = {
            name
            for rank, share in enumerate(divided)
            if rank != self.ranks.rank
            for step in share
            for name in step.shards
        }
        entries = self._take(divided[self.ranks.rank], self.droppable - others)
        self.journal.flush()
        results = {
            key: result
            for each in self.ranks.gather({key: entry.result for key, entry in entries.items()})
            for key, result in each.items()
        }
        if self.ranks.size > 1:
            self._confirm(entries)

        groups: dict[int, list[tuple[int, Outcome]]] = defaultdict(list)
        for step in steps:
            if outcome := Outcome.restored(results[step.key]):
                groups[id(step.work)].append((len(step.chosen), outcome))
        reports, outcomes = [], {}
        for work in self.worker.plan.works:
            done = groups[id(work)] or (fitted.get(work.source.spec.module) if isinstance(work, ExpertsWork) else None)
            if done and isinstance(work, ExpertsWork | LinearsWork):
                reports.append(report := layer_report(work, [outcome for _, outcome in done]))
                outcomes[report.module] = [outcome for _, outcome in done]
                for count, outcome in done:
                    if self.worker.gate and outcome.kernel:
                        self.worker.gate.count(outcome.kernel, count, outcome.kernel_error or 0.0)
                if (
                    self.ranks.leads
                    and isinstance(work, ExpertsWork)
                    and report.input_scale
                    and report.down_input_scale
                ):
                    scales = report.input_scale, report.down_input_scale
                    self.worker.write(work.target.input_scale_pieces(*scales, self.worker.plan.shards.tensors))
        return reports, outcomes

    def _take(self, steps: list[WorkItem], droppable: set[str]) -> dict[str, Entry]:
        stage, files = self.worker.stage, self.worker.plan.model.checkpoint.files
        candidates = [step for step in steps if step.key in self.earlier]
        intact = self.budget.in_threads(partial(self.earlier[step.key].is_intact, stage) for step in candidates)
        entries = {step.key: self.earlier[step.key] for step, sound in zip(candidates, intact, strict=True) if sound}
        if candidates:
            kept = show_size(sum(step.size for step in candidates if step.key in entries))
            damaged = f" {len(candidates) - len(entries)} steps failed their checksum, and are done again." * (
                not all(intact)
            )
            self.progress.notice(f"Resuming: {kept} of the source is converted already.{damaged}")

        left = [step for step in steps if step.key not in entries]
        downloading = not all((files.folder / name).exists() for name in self.worker.plan.model.checkpoint.shards)
        left = in_working_order(left, downloading)
        self.progress.start(sum(step.size for step in left))
        with ShardPrefetcher(files, (step.shards for step in left), droppable) as prefetcher:

            def take(step: WorkItem) -> None:
                self.ranks.check()
                with prefetcher.holding(step.shards):
                    if self.worker.zeros:
                        self.worker.zeros.check(step.shards)
                    outcome, written = self.worker.do(step.work, step.chosen)
                files.stamps.require_unchanged(step.shards)
                entries[step.key] = Entry(written, outcome and vars(outcome))
                self.journal.record(step.key, entries[step.key])
                self.progress.advance(step.size)

            self.budget.in_threads((partial(take, step) for step in left), on_error=prefetcher.stop)
        return entries

    def _confirm(self, entries: dict[str, Entry]) -> None:
        """Hosts that write to one file may overwrite each other's bytes where they meet, on some file systems."""
        mine = {each.span.file for entry in entries.values() for each in entry.written}
        shared = mine & {
            name for rank, names in enumerate(self.ranks.gather(mine)) if rank != self.ranks.rank for name in names
        }
        for key, entry in entries.items():
            if any(each.span.file in shared for each in entry.written) and not entry.is_intact(self.worker.stage):
                raise MoeconvError(
                    f"{key} does not read back as it was written. Run the same command again to mend it."
                )
        self.ranks.gather(None)


def create_shards(worker: Worker) -> None:
    for shard in worker.plan.shards.shards:
        (path := worker.stage / shard.name).touch()
        with path.open("r+b") as file:
            file.write(shard.header)
            file.truncate(shard.nbytes)
