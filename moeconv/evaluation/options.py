"""The options of an evaluation, as small records that validate themselves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moeconv.errors import MoeconvError
from moeconv.paths import typed_path


@dataclass(frozen=True)
class TextOptions:
    texts: list[str | Path]  # files and data sets
    samples: int
    sequence_length: int
    max_kl: float | None  # None stands for the format's own limit

    def __post_init__(self) -> None:
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise MoeconvError("--max-kl must be a number, 0 or more.")


@dataclass(frozen=True)
class TaskSpec:
    """One of lm-eval's tasks, or the user's own."""

    name: str
    definition: Path | None = None  # a YAML file; without one, it is lm-eval's task of that name
    data: Path | None = None  # JSON lines that replace the task's data set

    @classmethod
    def parse(cls, text: str) -> "TaskSpec":
        """Read a task's name, its YAML file, `gsm8k=FILE`, or a file that is named like `gsm8k-test.jsonl`."""
        path = Path(text)
        if path.suffix.lower() in (".yaml", ".yml"):
            return cls(path.stem, definition=_existing_file(text))
        name, equals_sign, data = text.partition("=")
        if equals_sign and "/" not in name:
            return cls(name.strip().lower(), data=_existing_file(data))
        if path.suffix.lower() in (".jsonl", ".json"):
            return cls(path.stem.partition("-")[0].lower(), data=_existing_file(text))
        return cls(text.lower())


@dataclass(frozen=True)
class TaskOptions:
    specs: list[TaskSpec]
    reference_scores: dict[str, float]  # by task, out of 100; the other tasks are put to the source too
    limit: int | None
    num_fewshot: int | None
    server: str | None
    served_model: str

    def __post_init__(self) -> None:
        if len({spec.name for spec in self.specs}) < len(self.specs):
            raise MoeconvError("Two of --tasks have one name. Give each a YAML file with a name of its own.")
        if self.server and not self.specs:
            raise MoeconvError("--server answers tasks only. Pass --tasks.")
        if self.limit is not None and self.limit < 1:
            raise MoeconvError("--limit must be 1 or more.")

    @property
    def needs_source(self) -> bool:
        return any(spec.name not in self.reference_scores for spec in self.specs)


def parse_tasks(tasks: str | Sequence[str]) -> list[TaskSpec]:
    """Read `--tasks`. A task that is given twice counts once."""
    return list(dict.fromkeys(TaskSpec.parse(item) for item in _comma_separated(tasks)))


def parse_reference_scores(references: str | Sequence[str], specs: list[TaskSpec]) -> dict[str, float]:
    """Read `--reference`, whose items are `TASK=SCORE`. With a single task, the score alone is enough."""
    lower_case_names = [spec.name.lower() for spec in specs]
    scores = {}
    for item in _comma_separated(references):
        name, _, score = item.rpartition("=")
        name = name.strip().lower()
        if not name and len(specs) == 1:
            name = lower_case_names[0]
        try:
            spec = specs[lower_case_names.index(name)]
            scores[spec.name] = float(score)
        except ValueError:
            raise MoeconvError(f"--reference {item} must be TASK=SCORE, for one of --tasks and out of 100.") from None
    return scores


def _comma_separated(values: str | Sequence[str]) -> list[str]:
    text = values if isinstance(values, str) else ",".join(values)
    return [item.strip() for item in text.split(",") if item.strip()]


def _existing_file(path: str) -> Path:
    file = typed_path(path.strip())
    if not file.is_file():
        raise MoeconvError(f"{path} is not a file. Check the path in --tasks.")
    return file.resolve()
