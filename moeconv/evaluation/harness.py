"""Runs lm-eval's tasks, and returns each sample's score."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

from moeconv.errors import MoeconvError, require_extra
from moeconv.evaluation.options import TaskOptions, TaskSpec

_PREFERRED_METRICS = ("exact_match", "acc", "acc_norm")


@dataclass(frozen=True)
class Scores:
    metric: str
    by_sample: dict[tuple[str, int], float]  # out of 100, by subtask and document


class Harness:
    """Finds all the tasks when it is made, so that an unknown one is refused before any model runs."""

    def __init__(self, options: TaskOptions) -> None:
        self._options = options
        self._lm_eval = require_extra("lm_eval", "eval")
        # Indexing lm-eval's own tasks takes seconds.
        needs_builtin_tasks = any(spec.definition is None for spec in options.specs)
        self._manager = require_extra("lm_eval.tasks", "eval").TaskManager(include_defaults=needs_builtin_tasks)
        self._tasks = {spec.name: self._resolve(spec) for spec in options.specs}

    def run(self, name: str, model: Any) -> Scores:
        """Put the task of this name to one of lm-eval's models."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                results = self._lm_eval.simple_evaluate(
                    model,
                    tasks=[self._tasks[name]],
                    limit=self._options.limit,
                    num_fewshot=self._options.num_fewshot,
                    task_manager=self._manager,
                    bootstrap_iters=0,
                    random_seed=None,
                    numpy_random_seed=None,
                    torch_random_seed=None,
                )
        except MoeconvError:
            raise
        except Exception as error:  # from the task's data set, its template or the server
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise MoeconvError(
                f"The task {name} could not run ({cause}). Check the task's data, and any server."
            ) from error
        return _scores(name, results["samples"])

    def _resolve(self, spec: TaskSpec) -> Any:
        """Return the task as lm-eval takes it: a YAML file's path, a name, or a table of settings."""
        if spec.definition:
            return str(spec.definition)
        if spec.name not in self._manager.all_tasks:
            raise MoeconvError(
                f"lm-eval has no task {spec.name!r}. `lm-eval ls tasks` lists them. "
                "For your own data, give TASK=FILE or a YAML file."
            )
        if not spec.data:
            return spec.name
        if spec.name not in self._manager.all_subtasks:
            raise MoeconvError(f"{spec.name} is a group of tasks. Name the one that {spec.data} belongs to.")
        load_yaml = require_extra("lm_eval.tasks.manager", "eval").load_yaml
        return load_yaml(self._manager.task_index[spec.name].yaml_path) | {
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {"test": str(spec.data)}},
            "test_split": "test",
            "fewshot_split": "test",
            "training_split": None,
            "validation_split": None,
        }


def _scores(task: str, samples_by_subtask: dict[str, list[dict[str, Any]]]) -> Scores:
    """lm-eval logs each sample once for each of the task's answer filters. Only the first filter counts."""
    first_sample = next((samples[0] for samples in samples_by_subtask.values() if samples), {})
    metric = _choose_metric(task, first_sample)
    answer_filter = first_sample["filter"]
    by_sample = {}
    for subtask, samples in samples_by_subtask.items():
        for sample in samples:
            if sample["filter"] == answer_filter:
                by_sample[subtask, sample["doc_id"]] = 100 * float(sample[metric])
    if answer_filter == "none":
        return Scores(metric, by_sample)
    return Scores(f"{metric}, {answer_filter}", by_sample)


def _choose_metric(task: str, sample: dict[str, Any]) -> str:
    for metric in (*_PREFERRED_METRICS, *sample.get("metrics", ())):
        if isinstance(sample.get(metric), int | float):
            return metric
    raise MoeconvError(f"The task {task} gives no score for each sample, so it cannot be tested. Choose another.")
