"""Times a checkpoint's real MoE layer on each kernel that can run."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from moeconv.errors import MoeconvError, install_hint, listing
from moeconv.evaluation.bench.plot import draw
from moeconv.evaluation.bench.timing import Timing, time_kernel
from moeconv.evaluation.bench.workload import Workload, make_workload
from moeconv.kernels.archs import arch_of
from moeconv.kernels.choice import KernelChoice, KernelLimit
from moeconv.kernels.failures import KernelUnavailable
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.packed_model import open_any
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.devices import choose_device, explained
from moeconv.numerics.tensor import Matrices, dequantize
from moeconv.progress import Progress
from moeconv.storage.output import json_bytes
from moeconv.version import versions

BENCH_VERSION = 1
TIMINGS_FILE = "bench.json"
PLOT_FILE = "bench.png"
_MAX_TOKENS = 8192  # the most that the kernels are tuned for by default


@dataclass(frozen=True)
class BenchReport:
    """What `bench` measured. The fields are the keys of `bench.json`."""

    module: str
    gpu: str
    tokens: list[int]
    output: str
    versions: dict[str, str]
    timings: list[Timing] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)  # the tactics whose output is wrong, by their kernels' ids
    notes: list[str] = field(default_factory=list)  # why a kernel could not run or be tuned
    files: list[str] = field(default_factory=list)
    bench_version: int = BENCH_VERSION


@explained()
def bench(
    model: str | Path,
    output: str | Path | None = None,
    *,
    layer: int | None = None,
    tokens: str = "1,16,128,1024,4096",
    kernel: str | None = None,
    revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> BenchReport:
    """Time one layer on each kernel that can run, beside BF16, and save the results in the folder `output`.

    The arguments are the flags of `moeconv bench`. A wrong output is not raised, but listed in the report.
    """
    token_counts = _parse_token_counts(tokens)
    torch_device = choose_device(device)
    progress = progress or Progress()
    source, packed = open_any(model, revision, family)
    moe_layer, spec = _choose_layer(source, layer)
    stored = source.stored(spec)
    kernels = _kernels_to_time(stored, KernelChoice.parse(kernel, arch_of(torch_device)), torch_device)
    folder = _make_output_folder(output, source)
    cache_files = _tuning_cache_files(kernels)
    for name in cache_files:
        (folder / name).unlink(missing_ok=True)  # with an earlier cache, nothing would be tuned anew

    source.checkpoint.files.fetch(source.checkpoint.shards)
    mlp = packed.layers[spec.module] if packed else stored
    experts = mlp.load(source.folder, range(spec.count), torch_device)
    workload = make_workload(source, moe_layer, experts, token_counts)
    report = BenchReport(
        module=spec.module,
        gpu=torch.cuda.get_device_name(torch_device),
        tokens=token_counts,
        output=str(folder),
        versions=versions(),
    )
    for timed_kernel in kernels:
        timings, notes = _time_if_available(timed_kernel, experts, workload, folder, progress)
        report.timings.extend(timings)
        report.wrong.extend(f"{timed_kernel.id}'s {timing.tactic} tactic" for timing in timings if not timing.is_right)
        report.notes.extend(notes)
        for note in notes:
            progress.notice(note)
    if not report.timings:
        raise MoeconvError(f"No kernel ran. {' '.join(report.notes)}")
    _save(report, folder, cache_files, progress)
    return report


def _parse_token_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 0 < int(word) <= _MAX_TOKENS for word in words):
        raise MoeconvError(f"--tokens {text!r} is not a list of counts from 1 to {_MAX_TOKENS}, such as 1,128,4096.")
    return sorted({int(word) for word in words})


def _choose_layer(model: Model, index: int | None) -> tuple[Layer, MlpSpec]:
    """Return the layer and its routed experts. By default it is the first whose experts are quantized."""
    candidates = [(layer, spec) for layer, spec in model.routed if index is None or layer.index == index]
    if not candidates:
        indices = [layer.index for layer, _ in model.routed]
        raise MoeconvError(f"Layer {index} has no experts. Choose from: {listing(indices, 8)}.")
    for layer, spec in candidates:
        if model.stored(spec).format is not None:
            return layer, spec
    return candidates[0]


def _kernels_to_time(stored: StoredMlp, choice: KernelChoice, device: torch.device) -> list[Kernel]:
    """Return the kernels for the layer's format, and then the BF16 ones to compare them with."""
    kernels = choice.fitting(stored.format, stored.activation, stored.has_biases)
    reasons = [kernel.unavailable(device) for kernel in kernels]
    if all(reasons):
        raise MoeconvError(f"No kernel can run here: {reasons[0]}.")
    if stored.format is None:
        return kernels
    try:
        baselines = choice.fitting(None, stored.activation, stored.has_biases)
    except KernelLimit:  # --kernel rules out every BF16 kernel, so the preferred one stands in
        baselines = KernelChoice(arch=choice.arch).fitting(None, stored.activation, stored.has_biases)[:1]
    return kernels + baselines


def _make_output_folder(output: str | Path | None, source: Model) -> Path:
    folder = Path(output or f"{source.checkpoint.files.name}-bench")
    if folder.resolve().is_relative_to(source.folder):
        raise MoeconvError(
            f"The output {folder} lies in the model, which moeconv never changes. Choose another with -o."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _tuning_cache_files(kernels: list[Kernel]) -> list[str]:
    autotuners = [kernel.caller.autotuner for kernel in kernels]
    return sorted({autotuner.cache_file for autotuner in autotuners if autotuner is not None})


def _time_if_available(
    kernel: Kernel, experts: ExpertWeights[Matrices], workload: Workload, folder: Path, progress: Progress
) -> tuple[list[Timing], list[str]]:
    """Return the timings and the notes, as `time_kernel` does."""
    device = experts.up.device
    reason = kernel.unavailable(device)
    if reason:
        return [], [f"{kernel.name} cannot run: {reason}."]
    try:
        warning = kernel.first_call_warning(arch_of(device))
    except KernelUnavailable as cause:
        return [], [f"{cause}."]
    if warning:
        progress.notice(f"{kernel.name}: {warning}")
    if kernel.weights is None:
        experts = experts.map(lambda stack: dequantize(stack, torch.bfloat16))
    return time_kernel(kernel, experts, workload, folder)


def _save(report: BenchReport, folder: Path, cache_files: list[str], progress: Progress) -> None:
    try:
        draw(report.timings, report.tokens, f"{report.module} on {report.gpu}", folder / PLOT_FILE)
    except ImportError:
        progress.notice(f"The plot needs matplotlib: {install_hint('eval')}.")
    report.files.append(TIMINGS_FILE)
    report.files.extend(name for name in (PLOT_FILE, *cache_files) if (folder / name).exists())
    (folder / TIMINGS_FILE).write_bytes(json_bytes(asdict(report)))
