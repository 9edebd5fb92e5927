"""What an evaluation measured. It is stored as `moeconv-eval.json`; docs/reports.md describes the keys."""

from dataclasses import asdict, dataclass, field
from typing import Any

EVALUATION_VERSION = 1


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float

    def show(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.standard_error:{spec}}"


@dataclass(frozen=True)
class TextResult:
    text: str
    tokens: int
    activations: str  # "simulated", "unquantized", or the kernel that ran
    kl: Estimate  # nats per token, from the source
    top1_agreement: Estimate
    routing_changed: Estimate  # the share of tokens whose set of experts differs, averaged over layers
    perplexity: Estimate
    source_perplexity: Estimate
    max_kl: float
    passed: bool


@dataclass(frozen=True)
class TaskResult:
    """Scores are out of 100."""

    task: str
    metric: str
    samples: int
    score: float
    reference: float
    test: str  # "paired" or "unpaired"
    threshold: float  # a score below this fails
    detectable_drop: float
    passed: bool


@dataclass(frozen=True)
class Evaluation:
    texts: list[TextResult] = field(default_factory=list)
    tasks: list[TaskResult] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.texts) and all(each.passed for each in self.tasks)

    def to_dict(self) -> dict[str, Any]:
        return {"evaluation_version": EVALUATION_VERSION, "passed": self.passed, **asdict(self)}

    def tables(self) -> list[list[list[str]]]:
        texts = [
            [
                "Text",
                "Tokens",
                "Activations",
                "KL",
                "Limit",
                "Top-1 agrees",
                "Routing changed",
                "Perplexity",
                "Source's",
                "Verdict",
            ]
        ]
        for text in self.texts:
            shares = text.top1_agreement.show(".1%"), text.routing_changed.show(".1%")
            perplexities = text.perplexity.show(".4g"), text.source_perplexity.show(".4g")
            kl = text.kl.show(".4f"), f"{text.max_kl:g}"
            texts.append(
                [text.text, f"{text.tokens:,}", text.activations, *kl, *shares, *perplexities, _verdict(text.passed)]
            )
        tasks = [
            [
                "Task",
                "Metric",
                "Samples",
                "Score",
                "Reference",
                "Test",
                "Threshold",
                "Smallest drop it could detect",
                "Verdict",
            ]
        ]
        for task in self.tasks:
            score, reference, *limits = (
                f"{each:.3f}" for each in (task.score, task.reference, task.threshold, task.detectable_drop)
            )
            tasks.append(
                [
                    task.task,
                    task.metric,
                    f"{task.samples:,}",
                    score,
                    reference,
                    task.test,
                    *limits,
                    _verdict(task.passed),
                ]
            )
        return [rows for rows in (texts, tasks) if len(rows) > 1]


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"
