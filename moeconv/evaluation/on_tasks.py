"""Runs lm-eval's tasks, and returns each sample's score."""

import contextlib
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError, require_extra

_PREFERRED = ("exact_match", "acc", "acc_norm")


@dataclass(frozen=True)
class Scores:
    metric: str
    by_sample: dict[tuple[str, int], float]  # out of 100, by subtask and document


@dataclass(frozen=True)
class TaskSpec:
    name: str
    definition: Path | None = None  # a YAML file; otherwise lm-eval's own task of that name
    data: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "TaskSpec":
        """A task's name, its YAML file, or JSON lines for it: `gsm8k=FILE`, or a file such as `gsm8k-test.jsonl`."""
        name, is_named, data = text.partition("=")
        suffix = Path(text).suffix.lower()
        if suffix in (".yaml", ".yml"):
            return cls(Path(text).stem, definition=_existing(text))
        if is_named and "/" not in name:
            return cls(name.strip().lower(), data=_existing(data))
        if suffix in (".jsonl", ".json"):
            return cls(Path(text).stem.partition("-")[0].lower(), data=_existing(text))
        return cls(text.lower())


def server_model(url: str, name: str, tokenizer: Any) -> Any:
    """An OpenAI-compatible server's completions endpoint."""
    models = require_extra("lm_eval.models.openai_completions", "eval")
    base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    normalized = require_extra("lm_eval.models.utils", "eval").normalize_gen_kwargs

    class ServedModel(models.LocalCompletionsAPI):  # type: ignore[name-defined]
        def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
            """lm-eval's client reads only two of the four names that a task may give its limit of tokens."""
            requests = [
                replace(request, arguments=(request.args[0], normalized(request.args[1]))) for request in requests
            ]
            return super().generate_until(requests, disable_tqdm)

    served = ServedModel(
        model=name,
        base_url=f"{base}/v1/completions",
        tokenizer_backend=None,
        tokenized_requests=False,
        batch_size=1,
        max_length=2**20,
        max_retries=2,
    )
    # It would load a tokenizer of its own. This one's trust is settled.
    served.tokenizer, served.tokenizer_backend = tokenizer, "huggingface"
    return served


class TaskRunner:
    def __init__(self, specs: list[TaskSpec]) -> None:
        self._harness = require_extra("lm_eval", "eval")
        named = not all(spec.definition for spec in specs)  # indexing lm-eval's own tasks takes seconds
        self._manager = require_extra("lm_eval.tasks", "eval").TaskManager(include_defaults=named)
        self._specs = {spec.name: self._resolve(spec) for spec in specs}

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

    def _resolve(self, spec: TaskSpec) -> Any:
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
        manager = require_extra("lm_eval.tasks.manager", "eval")
        task = manager.load_yaml(self._manager.task_index[spec.name].yaml_path)
        files = {"data_files": {"test": str(spec.data)}}
        splits = {"test_split": "test", "fewshot_split": "test", "training_split": None, "validation_split": None}
        return task | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": files, **splits}


def _existing(path: str) -> Path:
    file = Path(os.path.expanduser(path.strip()))  # noqa: PTH111 (pathlib raises at an unknown user)
    if not file.is_file():
        raise MoeconvError(f"{path} is not a file. Check the path in --tasks.")
    return file.resolve()
