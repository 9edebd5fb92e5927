"""Does one step: a copy, some linears, or a group of one layer's experts."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from moeconv.conversion.execution.outcome import ESTIMATED, INHERITED, MEASURED, Outcome, errors_of
from moeconv.conversion.execution.zeros import ZeroCheck
from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.work import CopyWork, ExpertsWork, LinearsWork, StackWork, Work
from moeconv.errors import Malformed
from moeconv.models.experts import ExpertWeights
from moeconv.models.input_bounds import down_input_bound, estimated_scale, input_bound
from moeconv.models.matrices import Piece, load_matrices, load_scalars, matrix_pieces, scalar_pieces
from moeconv.numerics.formats import Format
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize
from moeconv.storage.tensors import CPU, is_finite, read_stack, span_of, write_stack
from moeconv.storage.transfer import Written, read_chunks, write_chunks
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.values import NamedMatrices, check_values
from moeconv.verification.checks.kernel_check import KernelCheck
from moeconv.verification.checks.weights import Describe, check_weights, require_finite

Done = tuple[Outcome | None, list[Written]]
_UPLOADS_AT_ONCE = 2


@dataclass(frozen=True)
class Worker:
    """With no quantizer, codes are moved or decoded, and nothing is rounded."""

    plan: Plan
    stage: Path
    device: torch.device = CPU
    quantizer: Quantizer | None = None
    gate: KernelCheck | None = None
    zeros: ZeroCheck | None = None  # None leaves the source's values unjudged
    # From calibration, headroom included: the largest input of each module. A layer's first expert stands for all.
    input_amax: dict[str, float] = field(default_factory=dict)
    # Threads overlap reading and writing. The arithmetic is parallel by itself, and takes turns.
    computing: threading.Lock = field(default_factory=threading.Lock)
    # A GPU's groups are read a few at a time. Side by side, all would arrive late and then queue.
    uploading: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_UPLOADS_AT_ONCE))

    def do(self, work: Work, chosen: range) -> Done:
        if isinstance(work, ExpertsWork):
            return self._experts(work, chosen)
        if isinstance(work, LinearsWork):
            return self._linears(work)
        return None, self._stack(work) if isinstance(work, StackWork) else self._copy(work)

    def finish(
        self, work: ExpertsWork, chosen: range, experts: ExpertWeights[Matrices], outcome: Outcome | None
    ) -> tuple[Outcome | None, list[Piece]]:
        """The kernel's check, and then the very same tensors as they are to be written."""
        if self.gate and work.needs_kernel:
            kernel, error = self.gate.check(experts, work.source.spec.module, chosen.start) or (None, None)
            outcome = replace(outcome or Outcome(), kernel=kernel, kernel_error=error)
        return outcome, list(work.target.pieces(experts, chosen, self.plan.shards.tensors))

    def require_decodable(self, stacks: Mapping[str, Matrices], describe: Describe) -> None:
        """Decoding hides a quantized source's faults from every later check, so they are looked for first."""
        findings = Findings()
        for key, stack in stacks.items():
            if self.zeros and isinstance(stack, QuantizedTensor):
                names = [describe(key, index) for index in range(stack.shape[0])]
                check_values(NamedMatrices(stack, names), False, findings)
        for finding in findings.judged_by([]):
            if finding.severity == "fault":
                raise Malformed(
                    finding.code,
                    finding.tensors,
                    f"{finding.tensor} would decode to wrong values ({finding.code}). "
                    f"{finding.detail} {finding.remedy}",
                )

    def write(self, pieces: Iterable[Piece]) -> list[Written]:
        return [each for places, tensor in pieces for each in write_stack(self.stage, places, tensor)]

    def _copy(self, work: CopyWork) -> list[Written]:
        tensor = work.tensor
        is_weight = tensor.name.endswith(".weight") or len(tensor.shape) == 3 or ".experts." in tensor.name

        def checked(chunk: memoryview) -> memoryview:
            if is_weight and self.quantizer and not is_finite(chunk, tensor.dtype):
                message = (
                    f"{tensor.name} holds a NaN or infinite weight. The source is damaged: download or export it again."
                )
                raise Malformed("not-finite", tensor.name, message)
            return chunk

        chunks = map(checked, read_chunks(self.plan.model.folder, span_of(tensor)))
        return write_chunks(self.stage, span_of(self.plan.shards.tensors[tensor.name]), chunks)

    def _stack(self, work: StackWork) -> list[Written]:
        return self.write(
            [([self.plan.shards.tensors[work.target.name]], read_stack(self.plan.model.folder, work.sources))]
        )

    def _linears(self, work: LinearsWork) -> Done:
        folder, placed, fmt = self.plan.model.folder, self.plan.shards.tensors, work.targets[0].format
        stacks = {weight.name: load_matrices(folder, [weight], self.device) for weight in work.sources}
        found = (load_scalars(folder, [weight], "input_scale", CPU) for weight in work.sources)
        input_scales = [scale for scale in found if scale is not None]
        outcome = None
        with self.computing:
            if self.quantizer or fmt is None:
                self.require_decodable(stacks, lambda name, _: name)
            if self.quantizer and fmt:
                values = {name: dequantize(stack) for name, stack in stacks.items()}
                quantized = self.quantizer.quantize(stacks, values, fmt)
                deviations = check_weights(values, quantized, self.quantizer.backend, lambda name, _: name)
                stacks, outcome = dict(quantized), Outcome(errors_of(deviations, stacks, quantized))
                if (amax := self.input_amax.get(work.sources[0].module)) is not None:
                    input_scales = [torch.tensor([estimated_scale(amax, fmt)])] * len(stacks)
                elif input_scales and work.targets[0].parts.get("input_scale"):
                    _require_usable(input_scales, work)
                    rescale = _largest(work.sources[0].format) / _largest(fmt)
                    input_scales = [torch.stack(input_scales).amax(0) * rescale] * len(stacks)
            elif fmt is None:
                stacks = {name: _decoded(stack, name) for name, stack in stacks.items()}
        pieces = [piece for target in work.targets for piece in matrix_pieces([target], stacks[target.name], placed)]
        for at, target in enumerate(work.targets):
            pieces += (
                scalar_pieces([target], "input_scale", input_scales[at], placed)
                if "input_scale" in target.parts
                else ()
            )
        return outcome, self.write(pieces)

    def _experts(self, work: ExpertsWork, chosen: range) -> Done:
        with self.uploading if self.device.type == "cuda" else nullcontext():
            experts, outcome = work.source.load(self.plan.model.folder, chosen, self.device), None
        with self.computing:
            if self.quantizer or work.target.format is None:
                self.require_decodable(experts.projections, describing(work, chosen))
            if self.quantizer and work.target.format:
                experts, outcome = self._quantize(work, chosen, experts, self.quantizer, work.target.format)
            elif work.target.format is None:
                experts = experts.map(lambda stack: _decoded(stack, work.source.spec.module))
            outcome, pieces = self.finish(work, chosen, experts, outcome)
        return outcome, self.write(pieces)

    def _quantize(
        self, work: ExpertsWork, chosen: range, source: ExpertWeights[Matrices], quantizer: Quantizer, fmt: Format
    ) -> tuple[ExpertWeights[Matrices], Outcome]:
        mlp, values = work.source.spec, source.map(dequantize)
        quantized = quantizer.quantize(source.projections, values.projections, fmt)
        deviations = check_weights(values.projections, quantized, quantizer.backend, describing(work, chosen))
        outcome = Outcome(errors_of(deviations, source.projections, quantized))
        if work.target.has_input_scales:
            if measured := self.measured_inputs(work):
                amax, origin = measured, MEASURED
            elif (
                source.input_scale is not None and source.down_input_scale is not None and work.source.has_input_scales
            ):
                scales = source.input_scale, source.down_input_scale
                amax, origin = [float(each.max()) * _largest(work.source.format) for each in scales], INHERITED
            else:
                bound = input_bound(self.plan.model, work.layer, mlp)
                amax, origin = [bound.amax, down_input_bound(values, bound)], ESTIMATED
            outcome = replace(outcome, input_amax=amax, input_origin=origin)
        return replace(source.with_projections(quantized), input_scale=None, down_input_scale=None), outcome

    def measured_inputs(self, work: ExpertsWork) -> list[float]:
        modules = (work.source.spec.modules(projection, range(1))[0] for projection in ("up", "down"))
        return [self.input_amax[module] for module in modules if module in self.input_amax]


def describing(work: ExpertsWork, chosen: range) -> Describe:
    def describe(projection: str, index: int) -> str:
        name = work.source.spec.weights(projection, chosen[index : index + 1])[0]
        return f"{name} (expert {chosen[index]}, {projection})" if work.source.spec.stacked else name

    return describe


def _require_usable(input_scales: list[Tensor], work: LinearsWork) -> None:
    for weight, scale in zip(work.sources, input_scales, strict=False):
        if not ((scale > 0) & scale.isfinite()).all():
            raise Malformed(
                "input-scale-invalid",
                weight.module,
                f"The input scale of {weight.module} is zero, negative or not finite. Pass --calibration.",
            )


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
