"""What a job did. Finished jobs store it as `moeconv-report.json`; docs/reports.md describes the keys."""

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
    """One engine on one generation of GPU."""

    engine: str
    version: str
    arch: str
    loads: bool
    tp: list[int]  # the tensor-parallel sizes that load
    kernels: list[str]  # FlashInfer's, that can take the experts on this generation
    note: str = ""


def compatibility_rows(table: list[Support]) -> tuple[list[list[str]], list[str]]:
    """Engine by generation, as cells of text; and the reasons behind each `no`."""
    kernels = {cell.arch: " ".join(cell.kernels) or "none" for cell in table}
    rows: dict[str, list[str]] = {}
    for cell in table:
        rows.setdefault(cell.engine, [f"{cell.engine} ({cell.version})"])
        rows[cell.engine].append(f"TP {','.join(map(str, cell.tp))}" if cell.loads else "no")
    notes = dict.fromkeys(f"{cell.engine}: {cell.note}" for cell in table if cell.note)
    return [["Engine", *kernels], *rows.values(), ["FlashInfer kernels", *kernels.values()]], list(notes)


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
