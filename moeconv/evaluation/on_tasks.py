"""Puts lm-eval's tasks to a model, and tests its score against a known one or against its source's."""

import gc
from typing import Any

from moeconv.evaluation import significance
from moeconv.evaluation.harness import Harness
from moeconv.evaluation.options import TaskOptions
from moeconv.evaluation.serving import ServedModel
from moeconv.progress import Progress
from moeconv.report import TaskResult


class TaskEvaluator:
    def __init__(self, options: TaskOptions, tokenizer: Any, progress: Progress) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._progress = progress
        self._harness = Harness(options)

    def evaluate(self, quantized: ServedModel, source: ServedModel | None) -> list[TaskResult]:
        """Return a result for each task. `source` is needed only for the tasks without a reference score."""
        results = []
        for spec in self._options.specs:
            if source is None or spec.name in self._options.reference_scores:
                results.append(self._against_reference_score(spec.name, quantized))
            else:
                results.append(self._against_source(spec.name, quantized, source))
        return results

    def _against_reference_score(self, task: str, quantized: ServedModel) -> TaskResult:
        reference = self._options.reference_scores[task]
        # Whether there are enough samples shows only afterwards, since a group's size is not known before it runs.
        significance.require_positive_reference(task, reference)
        scores = self._harness.run(task, self._model_under_test(quantized))
        return significance.unpaired(task, scores.metric, list(scores.by_sample.values()), reference)

    def _against_source(self, task: str, quantized: ServedModel, source: ServedModel) -> TaskResult:
        source_scores = self._harness.run(task, self._local_model(source)).by_sample
        references = list(source_scores.values())
        significance.require_pairable(task, references)  # a refusal should not wait for the second run
        scores = self._harness.run(task, self._model_under_test(quantized))
        paired_scores = [scores.by_sample[sample] for sample in source_scores]
        return significance.paired(task, scores.metric, paired_scores, references)

    def _model_under_test(self, quantized: ServedModel) -> Any:
        if not self._options.server:
            return self._local_model(quantized)
        from moeconv.evaluation.server_model import ServerModel

        return ServerModel(self._options.server, self._options.served_model, self._tokenizer)

    def _local_model(self, served: ServedModel) -> Any:
        from moeconv.evaluation.runner_model import RunnerModel

        self._progress.notice(f"Putting the task to {served.model.checkpoint.files.label}.")
        gc.collect()  # the last runner holds a model's weights, and its hooks refer back to it
        return RunnerModel(served.runner(resident=served.fits_in_memory()), self._tokenizer, self._progress)
