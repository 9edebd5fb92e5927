"""Times a checkpoint's real MoE layer on each kernel that can run."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from moeconv.errors import MoeconvError, install_hint, listing
from moeconv.evaluation.bench.plot import draw
from moeconv.evaluation.bench.timing import Timing, Workload, time_kernel
from moeconv.kernels.choice import KernelChoice, KernelLimit, arch_of
from moeconv.kernels.flashinfer.failures import KernelUnavailable
from moeconv.kernels.layer import first_call_warning, unavailable
from moeconv.kernels.packed_model import open_any
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.loading import load_router
from moeconv.numerics.devices import choose_device, explained
from moeconv.numerics.tensor import dequantize
from moeconv.progress import Progress
from moeconv.storage.output import json_bytes
from moeconv.version import versions

BENCH_VERSION = 1
TIMINGS, PLOT, CACHE = "bench.json", "bench.png", "flashinfer-tuning.json"
_MOST_TOKENS = 8192  # FlashInfer's default ceiling


@dataclass(frozen=True)
class BenchReport:
    module: str
    gpu: str
    tokens: list[int]
    output: str
    versions: dict[str, str]
    timings: list[Timing] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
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
    counts, where, progress = _token_counts(tokens), choose_device(device), progress or Progress()
    source, packed = open_any(model, revision, family)
    checkpoint = source.checkpoint
    chosen = _choose_layer(source, layer)
    assert chosen.routed is not None
    stored = source.stored(chosen.routed)
    choice = KernelChoice.parse(kernel, arch_of(where))
    kernels = choice.fitting(stored.format, source.activation, stored.has_biases)
    if all(reasons := [unavailable(each, where) for each in kernels]):
        raise MoeconvError(f"No kernel can run here: {reasons[0]}.")
    if stored.format:
        try:
            kernels += choice.fitting(None, source.activation, stored.has_biases)
        except KernelLimit:
            kernels += KernelChoice(None, choice.arch).fitting(None, source.activation, stored.has_biases)[:1]
    folder = Path(output or f"{checkpoint.files.name}-bench")
    if folder.resolve().is_relative_to(source.folder):
        raise MoeconvError(
            f"The output {folder} lies in the model, which moeconv never changes. Choose another with -o."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CACHE).unlink(missing_ok=True)  # with it, nothing would be tuned anew

    checkpoint.files.fetch(checkpoint.shards)
    module = chosen.routed.module
    experts = (packed.layers[module] if packed else stored).load(source.folder, range(chosen.routed.count), where)
    workload = Workload.of(source, chosen, load_router(source, chosen, where), experts, counts)
    report = BenchReport(module, torch.cuda.get_device_name(where), counts, str(folder), versions())
    for each in kernels:
        try:
            if reason := unavailable(each, where):
                raise KernelUnavailable(f"{each.id} cannot run: {reason}")
            if warning := first_call_warning(each, choice.arch or 0):
                progress.notice(f"{each.id}: {warning}")
        except KernelUnavailable as cause:
            notes = [f"{cause}."]
        else:
            weights = experts if each.weights else experts.map(lambda stack: dequantize(stack, torch.bfloat16))
            timings, notes = time_kernel(each, weights, workload, folder / CACHE)
            report.timings.extend(timings)
            report.wrong.extend(f"{each.id}'s {one.tactic} tactic" for one in timings if not one.error <= one.limit)
        report.notes.extend(notes)
        for note in notes:
            progress.notice(note)
    if not report.timings:
        raise MoeconvError(f"No kernel ran. {' '.join(report.notes)}")
    try:
        draw(report.timings, counts, f"{module} on {report.gpu}", folder / PLOT)
    except ImportError:
        progress.notice(f"The plot needs matplotlib: {install_hint('eval')}.")
    report.files.extend([TIMINGS, *(name for name in (PLOT, CACHE) if (folder / name).exists())])
    (folder / TIMINGS).write_bytes(json_bytes(asdict(report)))
    return report


def _token_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 0 < int(word) <= _MOST_TOKENS for word in words):
        raise MoeconvError(f"--tokens {text!r} is not a list of counts from 1 to {_MOST_TOKENS}, such as 1,128,4096.")
    return sorted(set(map(int, words)))


def _choose_layer(model: Model, index: int | None) -> Layer:
    by_preference = sorted(model.routed, key=lambda pair: model.stored(pair[1]).format is None)
    for layer, _ in by_preference:
        if index in (None, layer.index):
            return layer
    raise MoeconvError(
        f"Layer {index} has no experts. Choose from: {listing((each.index for each, _ in model.routed), 8)}."
    )
