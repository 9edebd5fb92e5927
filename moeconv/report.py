"""The records of what a conversion did and of how its result measured. docs/reports.md describes the stored files."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

REPORT_VERSION = 1
EVALUATION_VERSION = 1
MIN_TOKENS = 100  # A comparison on fewer tokens gives no verdict.


@dataclass(frozen=True)
class Check:
    """One kind of check, and whether it ran.

    Attributes:
        name: What it checks, such as "weights" or "kernel".
        ran: False if it was skipped, in which case nothing is known about what it checks.
        detail: What it covered, or why it did not run.
    """

    name: str
    ran: bool
    detail: str


@dataclass(frozen=True)
class Source:
    """The checkpoint that a conversion read.

    Attributes:
        model: The folder or Hub id, as the user wrote it.
        revision: The commit of a Hub model.
        family: The name of its model family.
        formats: Its quantized formats. This is empty if it is unquantized.
        dialect: The dialect of a quantized source.
        bytes: The size of its shards.
        routing_bias_dtype: The dtype of the routers' bias, if the family has one.
    """

    model: str
    revision: str | None
    family: str
    formats: list[str]
    dialect: str | None
    bytes: int
    routing_bias_dtype: str | None = None


@dataclass(frozen=True)
class Change:
    """Weights of one kind that become one format.

    Attributes:
        weights: The kind, such as "routed experts".
        format: Their new format.
        matrices: How many matrices they are.
        bytes_before: Their size in the source.
        bytes_after: Their size in the output.
    """

    weights: str
    format: str
    matrices: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class LayerReport:
    """The measurements of one module. All errors are relative L2.

    Attributes:
        module: The module's name.
        format: The format that it was written in.
        fidelity: "rounded once", "rounded twice" or "exact".
        errors: The error against the source, by projection.
        expert_errors: The error of each expert's worst projection.
        kernel_error: The fused kernel's error on the worst expert, if a kernel ran.
        input_scale: The input scale of gate and up, if the format has one.
        down_input_scale: The input scale of down.
        input_scale_origin: "estimated", "measured" or "from the source".
    """

    module: str
    format: str
    fidelity: str
    errors: dict[str, float]
    expert_errors: list[float]
    kernel_error: float | None = None
    input_scale: float | None = None
    down_input_scale: float | None = None
    input_scale_origin: str | None = None


@dataclass(frozen=True)
class Coverage:
    """What calibration saw.

    Attributes:
        text: The name of the text's file, or the data set.
        tokens: How many tokens of it were used.
        generated_tokens: How many more the model wrote itself.
        headroom: The factor by which the input scales' range exceeds the largest input seen.
        expert_tokens: By module, how many tokens each expert received.
        text_digest: The SHA-256 of the text's file, or None for a data set.
    """

    text: str
    tokens: int
    generated_tokens: int
    headroom: float
    expert_tokens: dict[str, list[int]]
    text_digest: str | None = None


@dataclass(frozen=True)
class FileChecksum:
    """The checksum of one output file.

    Attributes:
        digest: The XXH3 of the XXH3 checksums of the file's parts.
        part_lengths: The parts' lengths as little-endian 64-bit integers, compressed with zlib, in base64.
    """

    digest: str
    part_lengths: str


@dataclass(frozen=True)
class Support:
    """Whether one engine loads a checkpoint on one generation of GPU.

    Attributes:
        engine: The engine's name, as `--engine` takes it.
        version: The version of the engine whose rules moeconv holds.
        arch: The generation, such as "sm90".
        loads: Whether the engine is known to load the checkpoint.
        tp: The tensor-parallel sizes that load.
        kernels: The ids of FlashInfer's kernels that can take the experts on this generation.
        note: Why it does not load, or what it needs.
        known: False if moeconv has no rule for this case. `loads` is then False too, which does not mean "no".
        kernel_names: The readable names of `kernels`.
        flags: What the engine's command line needs on this generation.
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
    flags: list[str] = field(default_factory=list)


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
    """What a conversion wrote, or would write. A finished one stores this as `moeconv-report.json`.

    Attributes:
        command: The command line that repeats the conversion.
        source: The checkpoint that was read.
        output: The output folder.
        output_bytes: The output's size.
        format: The output's format.
        dialect: The output's dialect, or None if it has none.
        changes: Which weights became which format.
        versions: The versions of moeconv, Python and the packages that can affect the output.
        dry_run: Whether nothing was written.
        free_bytes: The free space on the output's disk. Only a dry run sets it.
        recipe: The recipe's settings that differ from the defaults.
        rounding: The rounding method.
        backend: The back end that quantized.
        device: The device that it ran on.
        input_scales: Where the layers' input scales came from, in words.
        calibration: What calibration saw, if there was any.
        sensitivity: By module, the KL divergence from the source when it alone is quantized.
        fingerprint: A digest of all that decides the output's bytes.
        layers: The measurements of each converted module.
        checks: The checks that ran, and those that did not.
        warnings: What the user should know before serving the output.
        serve: By engine, the command that serves the output.
        compatibility: Which engines would load the output on which GPUs. Only a dry run sets it.
        pushed: The URL of the commit on the Hub. It is never stored, since the push comes afterwards.
        files: The output's files.
        checksums: The checksums of those files, by name.
        faults: The source's own faults, which `verify` will find in the output too.
        kv_cache: The kind of quantized KV cache that the output declares, such as "fp8".
        kv_cache_scales: "measured" or "from the source". It is None if the output stores no such scales.
    """

    command: str
    source: Source
    output: str
    output_bytes: int
    format: str
    dialect: str | None
    changes: list[Change]
    versions: dict[str, str]
    dry_run: bool = False
    free_bytes: int | None = None
    recipe: dict[str, Any] | None = None
    rounding: str | None = None
    backend: str | None = None
    device: str | None = None
    input_scales: str | None = None
    calibration: Coverage | None = None
    sensitivity: dict[str, float] | None = None
    fingerprint: str | None = None
    layers: list[LayerReport] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    serve: dict[str, str] = field(default_factory=dict)
    compatibility: list[Support] = field(default_factory=list)
    pushed: str | None = None
    files: list[str] = field(default_factory=list)
    checksums: dict[str, FileChecksum] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    kv_cache: str | None = None
    kv_cache_scales: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON values, as it is stored and as `--json` prints it."""
        return {"report_version": REPORT_VERSION, **asdict(self)}


def describe_kv_cache(kind: str, scales: str | None) -> str:
    """Say which cache is declared, and where its scales came from."""
    if scales is None:
        return f"declared as {kind}, with no measured scales: the engines use 1"
    return f"declared as {kind}; its scales are {scales}"


def binomial_error(share: float, tokens: int) -> float:
    """Return the standard error of a share. Two more tokens on each side keep it above zero at 0% and at 100%."""
    tokens = max(tokens, 1)
    adjusted = (min(max(0.0, share), 1.0) * tokens + 2) / (tokens + 4)
    return math.sqrt(adjusted * (1 - adjusted) / tokens)


@dataclass(frozen=True)
class Estimate:
    """A measured `value` with its `standard_error`."""

    value: float
    standard_error: float

    def show(self, spec: str) -> str:
        """Return "value ± error", with both numbers in the format `spec`, such as ".4f"."""
        return f"{self.value:{spec}} ± {self.standard_error:{spec}}"


@dataclass(frozen=True)
class TextResult:
    """How a model's predictions on one text compare with its source's.

    Attributes:
        text: The text's file, or the data set.
        tokens: How many tokens were predicted.
        activations: "simulated", "unquantized", or the kernel that ran.
        kl: The KL divergence from the source, in nats per token.
        top1_agreement: The share of tokens for which both models predict the same one.
        routing_changed: The share of tokens whose set of experts differs, averaged over the layers. It is None
            if the routing could not be observed.
        perplexity: The model's perplexity. It is None for a token classifier, whose predictions are labels.
        source_perplexity: The source's perplexity.
        max_kl: The limit on `kl`.
        passed: Whether `kl` is within the limit.
        text_digest: The SHA-256 of the text's file, or None for a data set.
        calibration_text: Whether the model was calibrated on this text. It is None in older results.
        kv_cache: How a quantized KV cache was treated, such as "fp8, simulated". It is None if none is declared.
    """

    text: str
    tokens: int
    activations: str
    kl: Estimate
    top1_agreement: Estimate
    routing_changed: Estimate | None
    perplexity: Estimate | None
    source_perplexity: Estimate | None
    max_kl: float
    passed: bool
    text_digest: str | None = None
    calibration_text: bool | None = None
    kv_cache: str | None = None


@dataclass(frozen=True)
class TaskResult:
    """A model's score on one lm-eval task. Scores are out of 100.

    Attributes:
        task: The task's name.
        metric: The metric that was compared.
        samples: How many samples were scored.
        score: The model's score.
        reference: The source's score, or the one that the user supplied.
        test: "paired" or "unpaired".
        threshold: A score below this fails.
        detectable_drop: The smallest drop that this many samples could detect.
        passed: Whether the score reaches the threshold.
    """

    task: str
    metric: str
    samples: int
    score: float
    reference: float
    test: str
    threshold: float
    detectable_drop: float
    passed: bool


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. In moeconv's own output it is stored as `moeconv-eval.json`.

    Attributes:
        texts: A result for each text and treatment of activations.
        tasks: A result for each task.
    """

    texts: list[TextResult] = field(default_factory=list)
    tasks: list[TaskResult] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether every text and every task passed."""
        return all(text.passed for text in self.texts) and all(task.passed for task in self.tasks)

    def to_dict(self) -> dict[str, Any]:
        """Return the evaluation as JSON values, without the optional keys whose value is None."""
        required = ("routing_changed", "perplexity", "source_perplexity")

        def without_optional(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in items if value is not None or key in required}

        known = asdict(self, dict_factory=without_optional)
        return {"evaluation_version": EVALUATION_VERSION, "passed": self.passed, **known}

    def tables(self) -> list[list[list[str]]]:
        """Return a table of the texts and one of the tasks, each as rows under a heading. An empty one is left out."""
        tables = []
        shows_cache = any(text.kv_cache for text in self.texts)
        for rows in ([_text_row(text, shows_cache) for text in self.texts], [_task_row(task) for task in self.tasks]):
            if rows:
                heading = list(rows[0])
                tables.append([heading, *(list(row.values()) for row in rows)])
        return tables


def is_inconclusive(result: TextResult) -> bool:
    """Return whether this is a pass on too few tokens to mean anything. The first release stored such passes."""
    return result.passed and result.tokens < MIN_TOKENS


def _text_row(result: TextResult, shows_cache: bool) -> dict[str, str]:
    return {
        "Text": f"{result.text} (calibration text)" if result.calibration_text else result.text,
        "Tokens": f"{result.tokens:,}",
        "Activations": result.activations,
        **({"KV cache": result.kv_cache or "unquantized"} if shows_cache else {}),
        "KL": result.kl.show(".4f"),
        "Limit": f"{result.max_kl:g}",
        "Top-1 agrees": _percent(result.top1_agreement, result.tokens),
        "Routing changed": _percent(result.routing_changed, result.tokens) if result.routing_changed else "unknown",
        "Perplexity": result.perplexity.show(".4g") if result.perplexity else "none",
        "Source's": result.source_perplexity.show(".4g") if result.source_perplexity else "none",
        "Verdict": "too few tokens" if is_inconclusive(result) else _verdict(result.passed),
    }


def _task_row(result: TaskResult) -> dict[str, str]:
    return {
        "Task": result.task,
        "Metric": result.metric,
        "Samples": f"{result.samples:,}",
        "Score": f"{result.score:.3f}",
        "Reference": f"{result.reference:.3f}",
        "Test": result.test,
        "Threshold": f"{result.threshold:.3f}",
        "Smallest drop it could detect": f"{result.detectable_drop:.3f}",
        "Verdict": _verdict(result.passed),
    }


def _percent(share: Estimate, tokens: int) -> str:
    """The error shown is never 0.0%, nor below the binomial's, as one that an older release stored may be."""
    error = max(binomial_error(share.value, tokens), share.standard_error, 0.001)
    return Estimate(share.value, error).show(".1%")


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"
