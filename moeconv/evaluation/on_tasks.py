"""Runs lm-eval's tasks, and returns each sample's score."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError, require_extra

_PREFERRED = ("exact_match", "acc", "acc_norm")


@dataclass(frozen=True)
class Scores:
    metric: str
    by_sample: dict[tuple[str, int], float]  # out of 100, by subtask and document


def task_name(spec: str) -> str:
    return (
        spec.partition("=")[0].strip().lower()
        if "=" in spec or not spec.lower().endswith((".yaml", ".yml"))
        else Path(spec).stem
    )


def server_model(url: str, name: str, tokenizer: Any) -> Any:
    """An OpenAI-compatible server's completions endpoint."""
    models = require_extra("lm_eval.models.openai_completions", "eval")
    base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    served = models.LocalCompletionsAPI(
        model=name,
        base_url=f"{base}/v1/completions",
        tokenizer_backend=None,
        tokenized_requests=False,
        batch_size=1,
        max_length=2**20,
        max_retries=2,
    )
    served.tokenizer, served.tokenizer_backend = (
        tokenizer,
        "huggingface",
    )  # the one that is loaded, with its trust settled
    return served


class Tasks:
    def __init__(self, specs: list[str]) -> None:
        """A spec is a task's name, a task's YAML file, or `name=FILE` for that task on local JSON lines."""
        self._harness = require_extra("lm_eval", "eval")
        named = any(task_name(spec) != Path(spec).stem or not Path(spec).is_file() for spec in specs)
        self._manager = require_extra("lm_eval.tasks", "eval").TaskManager(include_defaults=named)
        self._specs = {task_name(spec): self._resolve(spec) for spec in specs}

    @property
    def names(self) -> list[str]:
        return list(self._specs)

    def run(self, name: str, model: Any, limit: int | None, shots: int | None) -> Scores:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                results = self._harness.simple_evaluate(
                    model, tasks=[self._specs[name]], limit=limit, num_fewshot=shots, task_manager=self._manager,
                    bootstrap_iters=0, random_seed=None, numpy_random_seed=None, torch_random_seed=None,
                )  # fmt: skip
        except MoeconvError:
            raise
        except Exception as error:  # from its data set, its template or the server
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise MoeconvError(
                f"The task {name} could not run ({cause}). Check the task's data, and any server."
            ) from error
        samples = [(task, sample) for task, each in results["samples"].items() for sample in each]
        first = samples[0][1] if samples else {}
        if not (
            metric := next(
                (each for each in (*_PREFERRED, *first.get("metrics", ())) if isinstance(first.get(each), int | float)),
                None,
            )
        ):
            raise MoeconvError(
                f"The task {name} gives no score for each sample, so it cannot be tested. Choose another."
            )
        scores = {
            (task, each["doc_id"]): 100 * float(each[metric])
            for task, each in samples
            if each["filter"] == first["filter"]
        }
        return Scores(metric if first["filter"] == "none" else f"{metric}, {first['filter']}", scores)

    def _resolve(self, spec: str) -> Any:
        name, (_, has_data, data) = task_name(spec), spec.partition("=")
        if not has_data and spec.lower().endswith((".yaml", ".yml")):
            return str(_existing(spec))
        if name not in self._manager.all_tasks:
            raise MoeconvError(f"lm-eval has no task {name!r}. `lm-eval ls tasks` lists them; a YAML file works too.")
        if not has_data:
            return name
        files = {"data_files": {"test": str(_existing(data))}}
        splits = {"test_split": "test", "fewshot_split": "test", "training_split": None, "validation_split": None}
        return {"task": name, "dataset_path": "json", "dataset_name": None, "dataset_kwargs": files, **splits}


def _existing(path: str) -> Path:
    if not (file := Path(path.strip()).expanduser()).is_file():
        raise MoeconvError(f"{path} is not a file. Check the path in --tasks.")
    return file.resolve()
