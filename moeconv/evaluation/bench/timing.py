"""Times one kernel with its default tactic and its tuned one, and checks what each computes."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moeconv.kernels.flashinfer.failures import KernelUnavailable, calling, failures_explained
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packing import Packing
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.block import route
from moeconv.models.reference.moe import expert_outputs, hidden_states
from moeconv.models.routing import Router
from moeconv.numerics.formats import all_formats
from moeconv.numerics.tensor import Matrices, dequantize

# The gate's tolerances are for inputs that need no rounding. These are rounded too.
_INPUT_ROUNDING = 1.5
_REPEATS = 25
_CACHE_FLUSH_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Timing:
    kernel: str
    tactic: str  # "default" or "tuned"
    microseconds: list[float]  # by token count
    error: float  # the worst relative L2 error, over the token counts
    limit: float


@dataclass(frozen=True)
class Workload:
    """Normal tokens under the layer's own norm, routed by its own router. Zeros would tune the wrong tile."""

    counts: list[int]
    tokens: Tensor
    ids: Tensor
    weights: Tensor
    expected: Tensor
    hidden_amax: float

    @classmethod
    def of(
        cls, model: Model, layer: Layer, router: Router, experts: ExpertWeights[Matrices], counts: list[int]
    ) -> "Workload":
        device = experts.up.device
        noise = torch.randn(max(counts), router.weight.shape[1], generator=torch.Generator().manual_seed(0)).to(device)
        gain = model.read(f"{layer.name}.{model.family.norm}.weight", device)
        tokens = noise if gain is None else noise * (gain + (model.family.norm_gain == "one-plus-weight"))
        ids, weights = route(router, tokens)
        for name in model.family.latent[:1]:
            if (latent := model.read(f"{layer.name}.{model.family.block}.{name}.weight", device)) is not None:
                tokens = tokens @ latent.T
        tokens, weights = tokens.bfloat16(), weights.bfloat16().float()
        expected, amax = torch.zeros_like(tokens, dtype=torch.float32), 0.0
        for expert in ids.unique().tolist():  # one at a time: a whole layer in float32 may not fit
            token, slot = torch.where(ids == expert)
            one = experts.map_tensors(lambda tensor: tensor[expert, None]).map(dequantize)  # noqa: B023
            expected.index_add_(0, token, expert_outputs(one, tokens[token][None])[0] * weights[token, slot, None])
            amax = max(amax, float(hidden_states(one, tokens[token][None]).abs().max()))
        return cls(counts, tokens, ids.int(), weights, expected, amax)

    def inputs(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.tokens[:count], self.ids[:count], self.weights[:count]


def time_kernel(
    kernel: Kernel, experts: ExpertWeights[Matrices], workload: Workload, cache: Path
) -> tuple[list[Timing], list[str]]:
    """The timings that succeeded, and notes on those that a known limit prevented. Any other failure is raised."""
    timings: list[Timing] = []
    try:
        with calling(kernel):
            from flashinfer import autotune
            from flashinfer.autotuner import AutoTuner

        with failures_explained(kernel):
            layer = _packed_for(workload, kernel, experts)
            AutoTuner.get().clear_cache()
            timings.append(_measure(layer, "default", workload))
            layer = replace(layer, runners={})  # a runner remembers its tactic
            buckets = tuple(workload.counts)
            with autotune(True, cache=str(cache), tuning_buckets=buckets):
                for count in workload.counts:
                    layer(*workload.inputs(count))
            if not AutoTuner.get().profiling_cache:  # it logs a tactic's failure, and goes on with the default
                raise KernelUnavailable("FlashInfer could time no tactic. FLASHINFER_LOGGING_LEVEL=debug shows why.")
            with autotune(False, tuning_buckets=buckets):
                timings.append(_measure(layer, "tuned", workload))
    except KernelUnavailable as cause:
        return timings, [f"{kernel.id} could not be tuned: {cause}" if timings else f"{cause}."]
    return timings, []


def _packed_for(workload: Workload, kernel: Kernel, experts: ExpertWeights[Matrices]) -> PackedLayer:
    packing = Packing.of(kernel.layout, experts)
    layer = PackedLayer(kernel, packing, packing.pack(experts), workload.ids.shape[1])
    if kernel.static_inputs:
        largest = all_formats()[kernel.inputs].coding.largest
        layer.tensors["fc1_input_scale"] = layer.per_expert(float(workload.tokens.abs().max()) / largest)
        layer.tensors["fc2_input_scale"] = layer.per_expert(max(workload.hidden_amax, 1e-6) * 1.25 / largest)
    return layer


def _measure(layer: PackedLayer, tactic: str, workload: Workload) -> Timing:
    times, errors = [], []
    for count in workload.counts:
        call, expected = partial(layer, *workload.inputs(count)), workload.expected[:count]
        errors.append(float(((call() - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(1e9, 1e9)))
        times.append(_microseconds(call, expected.device))
    return Timing(layer.kernel.label, tactic, times, max(errors), layer.kernel.tolerance * _INPUT_ROUNDING)


def _microseconds(call: Callable[[], Tensor], device: torch.device) -> float:
    """The median replay of a CUDA graph, as an engine runs it, with the weights out of the GPU's cache."""
    with torch.cuda.device(device):
        graph, flush = torch.cuda.CUDAGraph(), torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device=device)
        with torch.cuda.graph(graph):
            call()
        times = []
        for _ in range(_REPEATS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000)
    return statistics.median(times)
