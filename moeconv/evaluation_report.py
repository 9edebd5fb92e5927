"""What an evaluation measured. It is stored as `moeconv-eval.json`; docs/reports.md describes the keys."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

EVALUATION_VERSION = 1
# With fewer predictions, a fault that spoils 3% of all tokens would go unseen in more than one run of twenty.
MIN_TOKENS = 100


def binomial_error(share: float, tokens: int) -> float:
    """The standard error of a share. Two more tokens on each side keep it above zero at 0% and at 100%."""
    tokens = max(tokens, 1)
    adjusted = (min(max(0.0, share), 1.0) * tokens + 2) / (tokens + 4)
    return math.sqrt(adjusted * (1 - adjusted) / tokens)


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
    text_digest: str | None = None  # the SHA-256 of the text's file; None for a data set
    calibration_text: bool | None = None  # whether the model was calibrated on it; None in older results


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
        known = asdict(self, dict_factory=lambda items: {key: value for key, value in items if value is not None})
        return {"evaluation_version": EVALUATION_VERSION, "passed": self.passed, **known}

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
            shares = _percent(text.top1_agreement, text.tokens), _percent(text.routing_changed, text.tokens)
            perplexities = text.perplexity.show(".4g"), text.source_perplexity.show(".4g")
            kl = text.kl.show(".4f"), f"{text.max_kl:g}"
            name = f"{text.text} (calibration text)" if text.calibration_text else text.text
            # An older release stored a pass on any number of tokens.
            verdict = "too few tokens" if text.passed and text.tokens < MIN_TOKENS else _verdict(text.passed)
            texts.append([name, f"{text.tokens:,}", text.activations, *kl, *shares, *perplexities, verdict])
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


def _percent(share: Estimate, tokens: int) -> str:
    """The error shown is never 0.0%, nor below the binomial's, as one that an older release stored may be."""
    error = max(binomial_error(share.value, tokens), share.standard_error, 0.001)
    return Estimate(share.value, error).show(".1%")


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"
