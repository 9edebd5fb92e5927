"""Times one kernel with its default tactic and its tuned one, and checks what each computes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from moeconv.evaluation.bench.workload import Workload
from moeconv.kernels.failures import KernelUnavailable, calling, failures_explained
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.formats import all_formats
from moeconv.numerics.tensor import Matrices

Tactic = Literal["default", "tuned"]

# The kernel check's tolerances are for tokens that need no rounding. These are rounded too.
_INPUT_ROUNDING_FACTOR = 1.5
# The kernel's FC2 input may be a little larger than the reference's, and must not be clipped.
_HEADROOM = 1.25
# This stands for an error that is not finite, which JSON cannot hold.
_HUGE_ERROR = 1e9


@dataclass(frozen=True)
class Timing:
    """One tactic of one kernel. The fields are keys in `bench.json`."""

    kernel: str  # its label, which starts with its id
    tactic: Tactic
    microseconds: list[float]  # for each token count
    error: float  # the worst relative L2 error over the token counts
    limit: float
    name: str

    @property
    def is_right(self) -> bool:
        return self.error <= self.limit


def time_kernel(
    kernel: Kernel, experts: ExpertWeights[Matrices], workload: Workload, folder: Path
) -> tuple[list[Timing], list[str]]:
    """Return the timings that succeeded, and a note on any that a known limit prevented.

    Any other failure is raised. The kernel's autotuner saves its cache in `folder`.
    """
    autotuner = kernel.caller.autotuner
    timings = []
    try:
        if autotuner is not None:
            with calling(kernel):
                autotuner.reset()
        with failures_explained(kernel):
            layer = _packed_for(workload, kernel, experts)
            timings.append(_measure(layer, "default", workload))
            if autotuner is not None:
                layer = replace(layer, runners={})  # a runner remembers its tactic
                batches = {count: workload.batch(count) for count in workload.token_counts}
                with autotuner.tuned(layer, batches, folder / autotuner.cache_file):
                    timings.append(_measure(layer, "tuned", workload))
    except KernelUnavailable as cause:
        if timings:
            return timings, [f"{kernel.name} could not be tuned: {cause}"]
        return [], [f"{cause}."]
    return timings, []


def _packed_for(workload: Workload, kernel: Kernel, experts: ExpertWeights[Matrices]) -> PackedLayer:
    """Pack the experts, with input scales that suit the workload if the kernel needs any."""
    layer = PackedLayer.of(kernel, experts, top_k=workload.inputs.ids.shape[1])
    if kernel.static_inputs:
        largest = all_formats()[kernel.inputs].coding.largest
        layer.tensors["fc1_input_scale"] = layer.per_expert(float(workload.inputs.tokens.abs().max()) / largest)
        layer.tensors["fc2_input_scale"] = layer.per_expert(max(workload.hidden_amax, 1e-6) * _HEADROOM / largest)
    return layer


def _measure(layer: PackedLayer, tactic: Tactic, workload: Workload) -> Timing:
    times = []
    errors = []
    for count in workload.token_counts:
        call = partial(layer, *workload.batch(count))
        expected = workload.expected[:count]
        # This first call also compiles the kernel, which cannot happen while a graph is captured.
        error = (call() - expected).norm() / expected.norm().clamp(min=1e-30)
        errors.append(float(error.nan_to_num(nan=_HUGE_ERROR, posinf=_HUGE_ERROR)))
        times.append(_microseconds(call, expected.device))
    return Timing(
        kernel=layer.kernel.label,
        tactic=tactic,
        microseconds=times,
        error=max(errors),
        limit=layer.kernel.tolerance * _INPUT_ROUNDING_FACTOR,
        name=layer.kernel.name,
    )


def _microseconds(call: Callable[[], Tensor], device: torch.device) -> float:
    """Return the median time of the call as a CUDA graph, which is how an engine runs it.

    `do_bench` clears the GPU's cache before each replay, as the other layers of a model would.
    """
    from triton.testing import do_bench

    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        milliseconds = do_bench(graph.replay, return_mode="median")
    return float(milliseconds) * 1000
