"""The way by which calibration feeds the executor, a layer at a time.

A layer's shards are fetched as the text reaches it. When the text has passed it, its input scales are known, so the
rest of its work is done at once, and its shards can be dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from moeconv.conversion.execution.executor import Executor, Results
from moeconv.conversion.execution.groups import FittedGroup, SourceGroup
from moeconv.conversion.execution.layer_journal import LayerJournal, LayerRecord, SavedOutput
from moeconv.conversion.planning.work import ExpertsWork, WorkItem
from moeconv.models.families.structure import Layer

_OUTSIDE_LAYERS = ""  # stands for a layer's name where a tensor is in no layer


class LayerFeed:
    """Takes over calibration's quantized experts and its measurements, and has the executor do all the rest.

    `fitted_works` holds, by module, the experts that calibration will quantize itself.
    """

    def __init__(self, executor: Executor, fitted_works: dict[str, ExpertsWork]) -> None:
        self._executor = executor
        self._worker = executor.worker
        self._fitted_works = fitted_works
        self._model = executor.worker.plan.model
        self._journal = LayerJournal(executor.journal, executor.earlier, executor.worker.staging_folder)
        self._layer_names = {layer.name for layer in self._model.layers}
        self._layer_bytes = self._model.checkpoint.nbytes // len(self._model.layers)
        self._prefetcher = executor.prefetcher([])
        # Both are by the name of a layer.
        self._waiting_items: dict[str, list[WorkItem]] = {}
        self._shards = self._shards_by_layer()
        self.records: list[LayerRecord] = []  # of the finished layers, in order

    def generated_samples(self, generate: Callable[[], Tensor]) -> Tensor:
        """Return the samples that an earlier run generated. Without any, fetch the whole model and call `generate`."""
        token_ids = self._journal.saved_samples()
        if token_ids is None:
            checkpoint = self._model.checkpoint
            checkpoint.files.fetch(checkpoint.shards)
            self._worker.checks.check_source_shards(checkpoint.shards)
            token_ids = generate()
            self._journal.save_samples(token_ids)
        return token_ids

    def resume(self, can_resume_after: Callable[[int], bool]) -> SavedOutput | None:
        """Fill `records` with the layers that an earlier run finished, and return the last one's output."""
        records, output = self._journal.saved_layers()
        if records and not can_resume_after(len(records) - 1):
            self._executor.progress.notice(
                "This model's layers use more of earlier ones than their output, so the calibration starts again."
            )
            return None
        self.records = records
        for record in self.records:
            self._worker.input_amax.update(record.input_amax)
        if self.records:
            self._executor.progress.notice(f"Resuming the calibration after layer {len(self.records) - 1}.")
        return output

    @contextmanager
    def running(self, visits: list[Layer]) -> Iterator[None]:
        """Enclose the pass of the text through the model. `visits` has a layer for each time that one runs."""
        executor = self._executor
        layers = list({layer.index: layer for layer in visits}.values())
        items = executor.claim_items(self._fitted_works.values())
        items_by_layer = defaultdict(list)
        for item in executor.in_working_order(items):
            items_by_layer[self._layer_of(item.key)].append(item)

        finished_layers = layers[: len(self.records)]
        coming_layers = layers[len(self.records) :]
        first_items = [item for layer in finished_layers for item in items_by_layer.pop(layer.name, [])]
        self._waiting_items = {layer.name: items_by_layer.pop(layer.name, []) for layer in coming_layers}
        last_items = [item for leftover in items_by_layer.values() for item in leftover]

        needs = [item.shards for item in first_items]
        needs.append(self._shards[_OUTSIDE_LAYERS])
        waiting = dict(self._waiting_items)
        for layer in visits:
            if layer.name in self._waiting_items:
                needs.append(self._shards[layer.name])
                needs += [item.shards for item in waiting.pop(layer.name, [])]
        needs += [item.shards for item in last_items]

        executor.progress.start(len(coming_layers) * self._layer_bytes + sum(item.size for item in items))
        with executor.prefetcher(needs) as self._prefetcher:
            executor.convert(first_items, self._prefetcher)
            with executor.reading(self._shards[_OUTSIDE_LAYERS], self._prefetcher):
                yield
            executor.convert(last_items, self._prefetcher)

    def reading(self, layer: Layer) -> AbstractContextManager[None]:
        """Keep a layer's shards on the disk while it runs."""
        return self._executor.reading(self._shards[layer.name], self._prefetcher)

    def load_group(self, work: ExpertsWork, expert_range: range) -> SourceGroup:
        return self._worker.load_for_fitting(work, expert_range)

    def write_fitted(self, work: ExpertsWork, groups: list[FittedGroup], record: LayerRecord) -> None:
        """Have fitted experts checked and written, and enter them in `record`, which must hold their input maxima."""
        self._worker.input_amax.update(record.input_amax)
        outcomes, written = self._executor.write_fitted(work, groups)
        record.outcomes[work.module] = outcomes
        record.written += written

    def finish_layer(self, layer: Layer, record: LayerRecord, output: SavedOutput) -> None:
        """Journal a layer with its output, and then do the work items that waited for its measurements."""
        self._journal.save_layer(layer.index, record, output)
        self.records.append(record)
        self._worker.input_amax.update(record.input_amax)
        self._executor.progress.advance(self._layer_bytes)
        self._executor.convert(self._waiting_items.pop(layer.name), self._prefetcher)

    def results(self) -> Results:
        fitted = [
            (self._fitted_works[module], outcomes)
            for record in self.records
            for module, outcomes in record.outcomes.items()
        ]
        results = self._executor.gather_results(fitted)
        for record in self.records:
            results.written.extend(record.written)
        return results

    def _shards_by_layer(self) -> dict[str, list[str]]:
        shards: dict[str, set[str]] = {name: set() for name in (*self._layer_names, _OUTSIDE_LAYERS)}
        for name, tensor in self._model.checkpoint.tensors.items():
            shards[self._layer_of(name)].add(tensor.file)
        return {layer_name: sorted(names) for layer_name, names in shards.items()}

    def _layer_of(self, name: str) -> str:
        while name and name not in self._layer_names:
            name = name.rpartition(".")[0]
        return name or _OUTSIDE_LAYERS
