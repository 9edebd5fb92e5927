"""Does one piece of work: a copy, some linears, or a group of one layer's experts."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.experts import ExpertWeights
from moeconv.gate.kernel_gate import KernelGate
from moeconv.gate.weights import check_weights, require_finite
from moeconv.numerics.deviation import Deviation
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dense
from moeconv.pipeline.input_scales import down_input_bound, input_bound
from moeconv.pipeline.quantizer import Quantizer
from moeconv.plan.plan import Plan
from moeconv.plan.work import Copy, Experts, Linears, Stack
from moeconv.storage.tensors import CPU, is_finite, read_chunks, read_stack, write_chunks, write_stack
from moeconv.weights.matrices import Piece, load_matrices, load_scalars, matrix_pieces, scalar_pieces


@dataclass(frozen=True)
class Outcome:
    """What quantizing one group, or one set of linears, measured."""

    errors: dict[str, list[tuple[float, float]]]  # by projection: each matrix's squared error and squared source
    kernel_error: float | None = None
    input_amax: tuple[float, float] | None = None  # of FC1's input and of down's


@dataclass(frozen=True)
class Tasks:
    """With no quantizer, codes are moved or decoded, and nothing is rounded."""

    plan: Plan
    stage: Path
    device: torch.device = CPU
    quantizer: Quantizer | None = None
    gate: KernelGate | None = None
    # Threads overlap reading and writing. The arithmetic is parallel by itself, and takes turns.
    computing: threading.Lock = field(default_factory=threading.Lock)

    def copy(self, work: Copy) -> None:
        tensor = work.tensor
        is_weight = tensor.name.endswith(".weight") or len(tensor.shape) == 3 or ".experts." in tensor.name

        def checked(chunk: memoryview) -> memoryview:
            if is_weight and self.quantizer and not is_finite(chunk, tensor.dtype):
                raise MoeconvError(
                    f"{tensor.name} holds a NaN or infinite weight. The source is damaged: download or export it again."
                )
            return chunk

        chunks = map(checked, read_chunks(self.plan.model.folder, tensor))
        write_chunks(self.stage, self.plan.shards.tensors[tensor.name], chunks)

    def stack(self, work: Stack) -> None:
        self.write([([self.plan.shards.tensors[work.target.name]], read_stack(self.plan.model.folder, work.sources))])

    def linears(self, work: Linears) -> Outcome | None:
        folder, placed, fmt = self.plan.model.folder, self.plan.shards.tensors, work.targets[0].format
        stacks = {weight.name: load_matrices(folder, [weight], self.device) for weight in work.sources}
        found = (load_scalars(folder, [weight], "input_scale", CPU) for weight in work.sources)
        input_scales = [scale for scale in found if scale is not None]
        outcome = None
        with self.computing:
            if self.quantizer and fmt:
                values = {name: dense(stack) for name, stack in stacks.items()}
                quantized = self.quantizer.quantize(stacks, values, fmt)
                deviations = check_weights(values, quantized, self.quantizer.backend, lambda name, _: name)
                stacks, outcome = dict(quantized), Outcome(_errors(deviations, stacks, quantized))
                if input_scales:
                    rescale = _largest(work.sources[0].format) / _largest(fmt)
                    input_scales = [torch.stack(input_scales).amax(0) * rescale] * len(stacks)
            elif fmt is None:
                stacks = {name: _decoded(stack, name) for name, stack in stacks.items()}
        for target in work.targets:
            self.write(matrix_pieces([target], stacks[target.name], placed))
        for target, scale in zip(work.targets, input_scales, strict=False):
            self.write(scalar_pieces([target], "input_scale", scale, placed))
        return outcome

    def experts(self, work: Experts, chosen: range) -> Outcome | None:
        experts, outcome = work.source.load(self.plan.model.folder, chosen, self.device), None
        with self.computing:
            if self.quantizer and work.target.format:
                experts, outcome = self._quantize(work, chosen, experts, self.quantizer, work.target.format)
            elif work.target.format is None:
                experts = experts.map(lambda stack: _decoded(stack, work.source.mlps.module))
            if self.gate and work.needs_kernel:
                error = self.gate.check(experts, work.source.mlps.module, chosen.start)
                outcome = replace(outcome or Outcome({}), kernel_error=error)
            pieces = list(work.target.pieces(experts, chosen, self.plan.shards.tensors))
        self.write(pieces)
        return outcome

    def write(self, pieces: Iterable[Piece]) -> None:
        for places, tensor in pieces:
            write_stack(self.stage, places, tensor)

    def _quantize(
        self, work: Experts, chosen: range, source: ExpertWeights[Matrices], quantizer: Quantizer, fmt: Format
    ) -> tuple[ExpertWeights[Matrices], Outcome]:
        mlps, values = work.source.mlps, source.map(dense)

        def describe(projection: str, index: int) -> str:
            name = mlps.weights(projection, chosen[index : index + 1])[0]
            return f"{name} (expert {chosen[index]}, {projection})" if mlps.fused else name

        quantized = quantizer.quantize(source.projections, values.projections, fmt)
        deviations = check_weights(values.projections, quantized, quantizer.backend, describe)
        amax = None
        if work.target.has_input_scales and work.source.has_input_scales:
            assert source.input_scale is not None and source.down_input_scale is not None
            largest = _largest(work.source.format)
            amax = float(source.input_scale.max()) * largest, float(source.down_input_scale.max()) * largest
        elif work.target.has_input_scales:
            bound = input_bound(self.plan.model, work.layer, mlps)
            amax = bound.amax, down_input_bound(values, bound)
        result = replace(source.with_projections(quantized), input_scale=None, down_input_scale=None)
        return result, Outcome(_errors(deviations, source.projections, quantized), input_amax=amax)


def _errors(
    deviations: dict[str, Deviation], sources: Mapping[str, Matrices], results: Mapping[str, QuantizedTensor]
) -> dict[str, list[tuple[float, float]]]:
    errors = {}
    for name, each in deviations.items():
        # Codes that were kept have no error, whatever a fused multiply-add makes of their scales.
        kept = getattr(sources[name], "codes", None) is results[name].codes
        errors[name] = list(zip((each.squared_error * (not kept)).tolist(), each.squared_source.tolist(), strict=True))
    return errors


def _largest(fmt: Format | None) -> float:
    assert fmt is not None
    return fmt.coding.largest


def _decoded(stack: Matrices, name: str) -> Tensor:
    if not isinstance(stack, QuantizedTensor):
        return stack
    values = stack.decode(torch.bfloat16)
    if not torch.stack(values.aminmax()).isfinite().all():
        require_finite(values, name)
    return values
