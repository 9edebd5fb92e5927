"""What a job did. Finished jobs store it as `moeconv-report.json`; docs/reports.md describes the keys."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

REPORT_VERSION = 1


@dataclass(frozen=True)
class Check:
    name: str
    ran: bool
    detail: str


@dataclass(frozen=True)
class Source:
    model: str
    revision: str | None
    family: str
    formats: list[str]  # empty when unquantized
    dialect: str | None
    bytes: int
    routing_bias_dtype: str | None = None


@dataclass(frozen=True)
class Change:
    """Weights of one kind that become one format."""

    weights: str  # such as "routed experts"
    format: str
    matrices: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class LayerReport:
    """Errors are relative L2."""

    module: str
    format: str
    fidelity: str  # "rounded once", "rounded twice" or "exact"
    errors: dict[str, float]  # by projection
    expert_errors: list[float]  # each expert's worst projection
    kernel_error: float | None = None  # of the worst expert
    input_scale: float | None = None
    down_input_scale: float | None = None
    input_scale_origin: str | None = None  # "estimated", "measured" or "from the source"


@dataclass(frozen=True)
class Coverage:
    """What calibration saw."""

    text: str
    tokens: int
    generated_tokens: int
    headroom: float  # of the input scales, over the largest input
    expert_tokens: dict[str, list[int]]  # by module
    text_digest: str | None = None  # the SHA-256 of the text's file; None for a data set


@dataclass(frozen=True)
class FileChecksum:
    digest: str  # XXH3 of the XXH3 checksums of the file's parts
    part_lengths: str  # little-endian 64-bit integers, compressed with zlib, in base64


@dataclass(frozen=True)
class Support:
    """Whether one engine loads a checkpoint on one generation of GPU.

    Attributes:
        engine: The engine's name, such as "vllm".
        version: The version of the engine whose rules moeconv holds.
        arch: The generation, such as "sm90".
        loads: Whether the engine is known to load the checkpoint.
        tp: The tensor-parallel sizes that load.
        kernels: The ids of FlashInfer's kernels that can take the experts on this generation.
        note: Why it does not load, or what it needs.
        known: False if moeconv has no rule for this case. `loads` is then False too, which does not mean "no".
        kernel_names: The readable names of `kernels`.
    """

    engine: str
    version: str
    arch: str
    loads: bool
    tp: list[int]
    kernels: list[str]
    note: str = ""
    known: bool = True
    kernel_names: list[str] = field(default_factory=list)


def compatibility_rows(table: list[Support]) -> tuple[list[list[str]], list[str]]:
    """Return the table as text, with a row per engine and a column per generation, and the lines to show below it.

    Those lines give the engines' notes, and then each generation's kernels.
    """
    kernels_by_arch = {cell.arch: cell.kernel_names or cell.kernels for cell in table}
    rows: dict[str, list[str]] = {}
    for cell in table:
        row = rows.setdefault(cell.engine, [f"{cell.engine} ({cell.version})"])
        row.append(_support_text(cell))
    lines = list(dict.fromkeys(f"{cell.engine}: {cell.note}" for cell in table if cell.note))
    for arch, kernels in kernels_by_arch.items():
        lines.append(f"FlashInfer kernels on {arch}: {', '.join(kernels) or 'none'}")
    return [["Engine", *kernels_by_arch], *rows.values()], lines


def _support_text(cell: Support) -> str:
    if not cell.known:
        return "unknown"
    if not cell.loads:
        return "no"
    return f"TP {','.join(map(str, cell.tp))}"


@dataclass(frozen=True)
class Report:
    command: str
    source: Source
    output: str
    output_bytes: int
    format: str
    dialect: str | None
    changes: list[Change]
    versions: dict[str, str]
    dry_run: bool = False
    free_bytes: int | None = None  # on the output's disk; dry runs only
    recipe: dict[str, Any] | None = None
    rounding: str | None = None
    backend: str | None = None
    device: str | None = None
    input_scales: str | None = None  # the layers' origins, in words
    calibration: Coverage | None = None
    sensitivity: dict[str, float] | None = None  # by module: the KL when it alone is quantized
    fingerprint: str | None = None  # of all that decides the bytes
    layers: list[LayerReport] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    serve: dict[str, str] = field(default_factory=dict)  # by engine
    compatibility: list[Support] = field(default_factory=list)  # dry runs only
    pushed: str | None = None  # the commit's URL; never stored, since it comes afterwards
    files: list[str] = field(default_factory=list)
    checksums: dict[str, FileChecksum] = field(default_factory=dict)  # by file
    faults: list[str] = field(default_factory=list)  # the source's own, which `verify` will find in the output too

    def to_dict(self) -> dict[str, Any]:
        return {"report_version": REPORT_VERSION, **asdict(self)}


EVALUATION_VERSION = 1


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
