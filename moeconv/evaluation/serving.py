"""Runs a checkpoint as an engine would: with its activations quantized too, or on the real fused kernel."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.evaluation.kv_cache import CacheRounder, CacheTreatment
from moeconv.evaluation.predictor import RunnerPredictor
from moeconv.kernels.archs import arch_of
from moeconv.kernels.choice import KernelChoice
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packing import Packing
from moeconv.models.families.structure import MlpSpec
from moeconv.models.matrices import load_scalars
from moeconv.models.model import Model
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.routed import Routed
from moeconv.models.runner.runner import Runner
from moeconv.numerics.activations import round_activations
from moeconv.progress import Progress

_KERNEL_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class ServedModel:
    """A checkpoint, and how to run it. It holds no weights: each of its runners does."""

    model: Model
    device: torch.device
    round_activations: bool = False  # whether to simulate the rounding that the formats ask for
    kernel: KernelChoice | None = None  # runs the quantized routed experts; without one, torch does

    def runner(self, resident: bool = False) -> Runner:
        """Return a new runner. A model on the Hub is downloaded first."""
        checkpoint = self.model.checkpoint
        checkpoint.files.fetch(checkpoint.shards)
        rounder = _ActivationRounder(self.model, self.device)
        expert_input = rounder.expert_input if self.round_activations else None
        linear_input = rounder.linear_input if self.round_activations else None
        streamed = StreamedExperts(self.model, self.device, round_inputs=expert_input, resident=resident)
        kernels = self._kernels

        def compute_experts(routed: Routed) -> Tensor:
            if routed.spec.module in kernels:
                return self._run_kernel(kernels[routed.spec.module], routed)
            return streamed(routed)

        cache_input = CacheRounder(self.model, self.device) if self.cache and self.cache.is_simulated else None
        return Runner(self.model, self.device, compute_experts, linear_input, resident, cache_input)

    def predictor(self, progress: Progress) -> RunnerPredictor:
        return RunnerPredictor(
            self.runner(), self._describe_activations(), progress, self.cache.label if self.cache else None
        )

    @cached_property
    def cache(self) -> CacheTreatment | None:
        """What becomes of a quantized KV cache. It is None if the model declares none."""
        return CacheTreatment.of(self.model, self.round_activations)

    def fits_in_memory(self) -> bool:
        """Whether all the weights fit on the device in float32, with room to spare."""
        if self.device.type == "cuda":
            available_bytes, _ = torch.cuda.mem_get_info(self.device)
        else:
            available_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        weight_count = sum(math.prod(weight.shape) for weight in self.model.weights.values())
        return weight_count * torch.float32.itemsize < available_bytes / 3

    def _describe_activations(self) -> str:
        if self._kernels:
            return ", ".join(dict.fromkeys(f"kernel {kernel.label}" for kernel in self._kernels.values()))
        schemes = {weight.scheme for weight in self.model.weights.values() if weight.scheme}
        if self.round_activations and any(scheme.served_format.activations != "unquantized" for scheme in schemes):
            return "simulated"
        return "unquantized"

    @cached_property
    def _kernels(self) -> dict[str, Kernel]:
        """The kernel for each quantized layer, by its experts' module."""
        if self.kernel is None:
            return {}
        choice = KernelChoice(self.kernel.kernel, arch_of(self.device))
        return {
            spec.module: self._choose_kernel(spec, choice)
            for _, spec in self.model.routed
            if self.model.stored(spec).format
        }

    def _choose_kernel(self, spec: MlpSpec, choice: KernelChoice) -> Kernel:
        stored = self.model.stored(spec)
        fitting = choice.fitting(stored.format, stored.activation, stored.has_biases)
        usable = [kernel for kernel in fitting if stored.has_input_scales or not kernel.static_inputs]
        for kernel in usable:
            if not kernel.unavailable(self.device):
                return kernel
        if usable:
            reason = usable[0].unavailable(self.device)
        else:
            reason = f"{fitting[0].name} needs input scales, and the model has none"
        raise MoeconvError(f"--kernel was given, and none can run: {reason}.")

    def _run_kernel(self, kernel: Kernel, routed: Routed) -> Tensor:
        spec = routed.spec
        experts = self.model.stored(spec).load(self.model.folder, range(spec.count), self.device)
        packing = Packing.of(kernel.layout, experts)
        top_k = routed.ids.shape[1]
        layer = PackedLayer(kernel, packing, packing.pack(experts), top_k)
        outputs = []
        for start in range(0, len(routed.tokens), _KERNEL_BATCH_TOKENS):
            batch = routed.part(slice(start, start + _KERNEL_BATCH_TOKENS))
            outputs.append(layer(batch.tokens, batch.ids, batch.weights).float())
        return torch.cat(outputs)


class _ActivationRounder:
    """Rounds each quantized weight's input, as an engine does."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._roundings: dict[tuple[str, ...], Callable[[Tensor], Tensor]] = {}  # by the weights that share one

    def linear_input(self, name: str, values: Tensor) -> Tensor:
        return self._round((name,), values)

    def expert_input(self, spec: MlpSpec, for_down: bool, values: Tensor) -> Tensor:
        projection = "down" if for_down else "up"
        return self._round(tuple(spec.weights(projection)), values)

    def _round(self, names: tuple[str, ...], values: Tensor) -> Tensor:
        if names not in self._roundings:
            self._roundings[names] = self._make_rounding(names)
        return self._roundings[names](values)

    def _make_rounding(self, names: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        weights = [self._model.weights[name] for name in names]
        if weights[0].scheme is None:
            return lambda values: values
        fmt = weights[0].scheme.served_format
        if fmt.activations != "static":
            return partial(round_activations, fmt, static_scale=None)
        scales = load_scalars(self._model.folder, weights, "input_scale", self._device)
        if scales is None:
            raise MoeconvError(
                f"{weights[0].module} or a sibling has no input scale. Run `moeconv verify`, or pass --weights-only."
            )
        # The engines use the largest of a layer's input scales for all its experts.
        return partial(round_activations, fmt, static_scale=scales.amax(0, keepdim=True))
