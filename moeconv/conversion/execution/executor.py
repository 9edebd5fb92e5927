"""Fills the output's shards: keeps what an earlier run finished, does the rest, and gathers what was measured."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from moeconv.conversion.execution.groups import FittedGroup
from moeconv.conversion.execution.prefetcher import ShardPrefetcher
from moeconv.conversion.execution.ranks import Ranks
from moeconv.conversion.execution.schedule import divide, in_working_order
from moeconv.conversion.execution.worker import Worker
from moeconv.conversion.outcome import GroupOutcome, Outcome
from moeconv.conversion.planning.work import ExpertsWork, Work, WorkItem
from moeconv.errors import MoeconvError
from moeconv.models.budget import Budget
from moeconv.progress import Progress
from moeconv.report import LayerReport
from moeconv.storage.journal import Entry, Journal
from moeconv.storage.spans import Written
from moeconv.units import show_size


@dataclass(frozen=True)
class Results:
    """What all ranks together have measured and written."""

    layers: list[LayerReport] = field(default_factory=list)
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)  # by module
    written: list[Written] = field(default_factory=list)


@dataclass
class Executor:
    """Runs a plan's work items on one rank, within the memory budget, and journals each one that is done.

    `run` does the whole job. With calibration, `LayerFeed` calls its parts a layer at a time.
    """

    worker: Worker
    budget: Budget
    ranks: Ranks
    journal: Journal
    earlier: dict[str, Entry]  # the journals of interrupted runs, by key
    progress: Progress
    droppable: set[str]  # the source's shards to delete once they are done with
    _items: list[WorkItem] = field(default_factory=list, init=False)  # of all ranks
    _entries: dict[str, Entry] = field(default_factory=dict, init=False)  # this rank's finished items, by key

    def run(self) -> Results:
        items = self.in_working_order(self.claim_items())
        self.progress.start(sum(item.size for item in items))
        with self.prefetcher(item.shards for item in items) as prefetcher:
            self.convert(items, prefetcher)
        return self.gather_results()

    def claim_items(self, fitted_works: Collection[Work] = ()) -> list[WorkItem]:
        """Return this rank's share of the work items, less those that an earlier run finished.

        Calibration quantizes `fitted_works` in groups of its own, so they get no items.
        """
        plan = self.worker.plan
        fitted = {id(work) for work in fitted_works}
        for work in plan.works:
            if id(work) not in fitted:
                self._items += work.items(plan.model, self.budget)
        shares = divide(self._items, self.ranks.size)
        own_share = shares.pop(self.ranks.rank)
        needed_by_others = {shard for share in shares for item in share for shard in item.shards}
        self.droppable = self.droppable - needed_by_others
        self._keep_finished(own_share)
        return [item for item in own_share if item.key not in self._entries]

    def in_working_order(self, items: list[WorkItem]) -> list[WorkItem]:
        model = self.worker.plan.model
        downloading = not all((model.folder / shard).exists() for shard in model.checkpoint.shards)
        return in_working_order(items, downloading)

    def prefetcher(self, needs: Iterable[Iterable[str]]) -> ShardPrefetcher:
        """`needs` holds the shards of each coming call of `reading`, in the order of the calls."""
        return ShardPrefetcher(self.worker.plan.model.checkpoint.files, needs, self.droppable)

    @contextmanager
    def reading(self, shards: list[str], prefetcher: ShardPrefetcher) -> Iterator[None]:
        """Keep these shards of the source on the disk, and check that they are whole and do not change."""
        self.ranks.stop_if_another_failed()
        with prefetcher.holding(shards):
            self.worker.checks.check_source_shards(shards)
            yield
        self.worker.plan.model.checkpoint.files.stamps.require_unchanged(shards)

    def convert(self, items: list[WorkItem], prefetcher: ShardPrefetcher) -> None:
        def convert_item(item: WorkItem) -> None:
            with self.reading(item.shards, prefetcher):
                result = self.worker.run(item)
            entry = Entry(result.written, result.outcome.to_journal() if result.outcome else None)
            self._entries[item.key] = entry
            self.journal.record(item.key, entry)
            self.progress.advance(item.size)

        self.budget.in_threads((partial(convert_item, item) for item in items), on_error=prefetcher.stop)

    def write_fitted(self, work: ExpertsWork, groups: list[FittedGroup]) -> tuple[list[GroupOutcome], list[Written]]:
        """Check and write experts that calibration has quantized, in parts that fit the memory budget.

        Returns the parts' outcomes, in the order of the experts, and the bytes that were written.
        """
        most_experts = len(self.budget.groups(work.spec)[0])
        parts = [part for group in groups for part in group.split(most_experts)]
        results = self.budget.in_threads(partial(self.worker.write_fitted, work, part) for part in parts)
        outcomes = [
            GroupOutcome(len(part.source.expert_range), result.outcome)
            for part, result in zip(parts, results, strict=True)
            if result.outcome
        ]
        return outcomes, [written for result in results for written in result.written]

    def gather_results(self, fitted: Iterable[tuple[Work, list[GroupOutcome]]] = ()) -> Results:
        """Wait for all ranks, report on every work, and write what had to wait for a work's last item.

        `fitted` pairs each work that calibration quantized with the outcomes of its groups.
        """
        self.journal.flush()
        entries_by_rank = self.ranks.gather(self._entries)
        if self.ranks.size > 1:
            self._confirm_shared_files(entries_by_rank)
        entries = {key: entry for rank_entries in entries_by_rank for key, entry in rank_entries.items()}

        groups_by_work: dict[int, list[GroupOutcome]] = defaultdict(list)
        for item in self._items:
            stored = entries[item.key].result
            if stored is not None:
                groups_by_work[id(item.work)].append(GroupOutcome(len(item.expert_range), Outcome.from_journal(stored)))
        for work, groups in fitted:
            groups_by_work[id(work)] += groups

        results = Results(written=[written for entry in entries.values() for written in entry.written])
        for work in self.worker.plan.works:
            if groups_by_work.get(id(work)):
                self._finish_work(work, groups_by_work[id(work)], results)
        return results

    def _finish_work(self, work: Work, groups: list[GroupOutcome], results: Results) -> None:
        outcomes = [group.outcome for group in groups]
        report = work.report(outcomes)
        if report is None:
            return
        results.layers.append(report)
        results.outcomes[report.module] = outcomes
        for expert_count, outcome in groups:
            if self.worker.kernel_check and outcome.kernel:
                self.worker.kernel_check.count(outcome.kernel, expert_count, outcome.kernel_error or 0.0)
        if self.ranks.is_leader:
            self.worker.write(work.final_pieces(report, self.worker.plan.shards.tensors))

    def _keep_finished(self, items: list[WorkItem]) -> None:
        """Take over the journal's entries for those items whose bytes still match their checksums."""
        candidates = [item for item in items if item.key in self.earlier]
        if not candidates:
            return
        checks = (partial(self.earlier[item.key].is_intact, self.worker.staging_folder) for item in candidates)
        kept = [item for item, intact in zip(candidates, self.budget.in_threads(checks), strict=True) if intact]
        for item in kept:
            self._entries[item.key] = self.earlier[item.key]

        message = f"Resuming: {show_size(sum(item.size for item in kept))} of the source is converted already."
        damaged_count = len(candidates) - len(kept)
        if damaged_count:
            message += f" {damaged_count} of the finished parts failed their checksum and will be redone."
        self.progress.notice(message)

    def _confirm_shared_files(self, entries_by_rank: list[dict[str, Entry]]) -> None:
        """On some file systems, hosts that write to one file can overwrite each other's bytes where they meet."""
        files_of_others: set[str] = set()
        for rank, entries in enumerate(entries_by_rank):
            if rank != self.ranks.rank:
                files_of_others |= _files_written(entries)
        for key, entry in self._entries.items():
            is_shared = any(written.span.file in files_of_others for written in entry.written)
            if is_shared and not entry.is_intact(self.worker.staging_folder):
                raise MoeconvError(
                    f"{key} does not read back as it was written. Run the same command again to mend it."
                )
        self.ranks.wait_for_all()


def _files_written(entries: Mapping[str, Entry]) -> set[str]:
    return {written.span.file for entry in entries.values() for written in entry.written}
