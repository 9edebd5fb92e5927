"""Reads every value of a checkpoint once, and hands it to each check."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from moeconv.errors import GateError
from moeconv.models.budget import Budget
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import MlpSpec
from moeconv.models.matrices import load_matrices, load_scalars
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.tensor import dequantize
from moeconv.progress import Progress
from moeconv.storage.tensors import CPU, is_finite, span_of
from moeconv.storage.transfer import read_chunks
from moeconv.verification.checkpoint.diagnosis import check_agreement
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.siblings import check_input_scales, check_sizes, discount_outliers
from moeconv.verification.checkpoint.source import Pairing
from moeconv.verification.checkpoint.values import NamedMatrices, check_shared_scale, check_values
from moeconv.verification.checks.kernel_check import KernelCheck

# With these, a kernel's output would say nothing new.
_UNRUNNABLE = ("not-finite", "scale-invalid", "global-scales-differ", "global-scale-inverted", "kernel-mismatch")


@dataclass(frozen=True)
class Sweep:
    model: Model
    findings: Findings
    device: torch.device
    gate: KernelCheck
    budget: Budget
    pairing: Pairing | None = None
    _rms: dict[str, dict[str, dict[int, Tensor]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(dict))
    )
    _computing: threading.Lock = field(default_factory=threading.Lock)

    def run(self, progress: Progress) -> None:
        steps = list(self._steps())
        progress.start(sum(size for _, size in steps))

        def do(step: Callable[[], None], size: int) -> None:
            step()
            progress.advance(size)

        self.budget.in_threads(partial(do, *step) for step in steps)
        sizes = {}
        for layer in self.model.layers:
            for mlp in layer.mlps:
                check_input_scales(self.model, layer, mlp, self.findings)
                by_projection = self._rms[mlp.module].items()
                sizes[mlp.module] = (
                    mlp,
                    {name: torch.cat([parts[at] for at in sorted(parts)]) for name, parts in by_projection},
                )
        discount_outliers(sizes, self.model)
        check_sizes(sizes, self.findings)

    @property
    def _power_of_two(self) -> bool:
        return bool(self.model.quantization and self.model.quantization.config.get("scale_fmt") == "ue8m0")

    def _steps(self) -> Iterator[tuple[Callable[[], None], int]]:
        rest = dict(self.model.weights)
        for layer in self.model.layers:
            for mlp in layer.mlps:
                size = sum(rest.pop(name).nbytes for name in mlp.all_weights())
                source = self.pairing.source_mlp(layer, mlp) if self.pairing else None
                for chosen in self.budget.groups(mlp):
                    yield partial(self._experts, mlp, source, chosen), size * len(chosen) // mlp.count
            for fused in layer.attention:
                weights = [rest.pop(name) for name in fused]
                yield partial(self._weights, weights), sum(weight.nbytes for weight in weights)
        for weight in rest.values():
            yield partial(self._weights, [weight]), weight.nbytes

    def _experts(self, mlp: MlpSpec, source: StoredMlp | None, chosen: range) -> None:
        experts = self.model.stored(mlp).load(self.model.folder, chosen, self.device)
        folder = self.pairing.source.folder if self.pairing else self.model.folder
        original = source.load(folder, chosen, self.device) if source else None
        stacks = {name: NamedMatrices(stack, mlp.modules(name, chosen)) for name, stack in experts.projections.items()}

        def siblings(projection: str) -> Iterator[Tensor]:
            for at in range(mlp.count if source else 0):
                assert source is not None
                yield dequantize(source.load(folder, range(at, at + 1), self.device).projections[projection])

        with self._computing:
            for name, stack in stacks.items():
                self._rms[mlp.module][name][chosen.start] = check_values(stack, self._power_of_two, self.findings)
            check_shared_scale({name: stack for name, stack in stacks.items() if name != "down"}, self.findings)
            if original and self.pairing:
                values = self.pairing.as_quantized(mlp, chosen, original.map(dequantize))
                looked = self.findings.has("weights-differ")  # searching a layer for each group would take too long
                check_agreement(stacks, values.projections, self.findings, (lambda _: iter(())) if looked else siblings)
            if mlp.role == "routed" and not self.findings.has(*_UNRUNNABLE):
                try:
                    if checked := self.gate.check(experts, mlp.module, chosen.start):
                        self.gate.count(checked[0], experts.count, checked[1])
                except GateError as error:
                    self.findings.add("kernel-mismatch", mlp.module, str(error))

    def _weights(self, fused: list[StoredWeight]) -> None:
        folder, stacks, originals = self.model.folder, {}, {}
        for weight in fused:
            theirs = self.pairing.weight(weight) if self.pairing else None
            if not weight.scheme and not (theirs and theirs.scheme):
                tensor = weight.parts["values"]
                if not all(is_finite(chunk, tensor.dtype) for chunk in read_chunks(folder, span_of(tensor))):
                    self.findings.add("not-finite", tensor.name, "It holds a NaN or an infinity.")
                if self.pairing and theirs:
                    self.pairing.check_untouched(tensor, theirs.parts["values"])
                continue
            rows = range(weight.shape[0]) if len(weight.shape) == 3 else None
            stack = NamedMatrices(
                load_matrices(folder, [weight], self.device, rows), [weight.module] * len(rows or [0])
            )
            stacks[weight.name] = stack
            scale = load_scalars(folder, [weight], "input_scale", CPU)
            if scale is not None and not ((scale > 0) & scale.isfinite()).all():
                self.findings.add(
                    "input-scale-invalid", weight.parts["input_scale"].name, "It is zero, negative or not finite."
                )
            with self._computing:
                check_values(stack, self._power_of_two, self.findings)
                if self.pairing and theirs:
                    stored = load_matrices(self.pairing.source.folder, [theirs], self.device, rows)
                    originals[weight.name] = dequantize(stored)
        if stacks:
            with self._computing:
                check_shared_scale(stacks, self.findings)
                paired = {name: stacks[name] for name in originals}
                check_agreement(paired, originals, self.findings, lambda _: iter(()))
