"""Does the reading, arithmetic, checking and writing of one work item."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from moeconv.conversion.execution.groups import FittedGroup, SourceGroup
from moeconv.conversion.execution.output_checks import OutputChecks
from moeconv.conversion.outcome import ESTIMATED, INHERITED, MEASURED, Outcome, SquaredNorms
from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, WorkItem
from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.input_bounds import down_input_bound, estimated_scale, input_bound
from moeconv.models.matrices import Piece, load_matrices, load_scalars, matrix_pieces, scalar_pieces
from moeconv.numerics.deviation import Deviation
from moeconv.numerics.formats import Format
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize
from moeconv.storage.header import TensorInfo, rows_of, span_of
from moeconv.storage.spans import Written, is_finite, read_chunks, write_chunks
from moeconv.storage.tensors import CPU, read_stack, write_stack
from moeconv.verification.checks.kernel_check import KernelCheck
from moeconv.verification.checks.weights import Describe, check_fitted_weights, check_weights, require_finite

_UPLOADS_AT_ONCE = 2


@dataclass(frozen=True)
class ItemResult:
    written: list[Written]
    outcome: Outcome | None = None  # None if nothing was measured


@dataclass(frozen=True)
class Worker:
    """One worker serves all threads. Without a quantizer it moves or decodes codes, and rounds nothing."""

    plan: Plan
    staging_folder: Path
    device: torch.device
    checks: OutputChecks
    quantizer: Quantizer | None = None
    kernel_check: KernelCheck | None = None
    # What calibration has measured so far: each module's largest input, with headroom.
    input_amax: dict[str, float] = field(default_factory=dict)
    # Threads overlap reading and writing. The arithmetic is parallel by itself, so they take turns at it.
    _computing: threading.Lock = field(default_factory=threading.Lock)
    # Groups go to a GPU a few at a time. If all went side by side, all would arrive late and then queue.
    _uploading: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_UPLOADS_AT_ONCE))

    def run(self, item: WorkItem) -> ItemResult:
        return item.work.run(self, item.expert_range)

    def write(self, pieces: Iterable[Piece]) -> list[Written]:
        return [part for places, tensor in pieces for part in write_stack(self.staging_folder, places, tensor)]

    def copy(self, tensor: TensorInfo) -> ItemResult:
        chunks: Iterable[memoryview] = read_chunks(self.plan.model.folder, span_of(tensor))
        is_weight = tensor.name.endswith(".weight") or len(tensor.shape) == 3 or ".experts." in tensor.name
        if is_weight and self.quantizer:
            chunks = (_require_finite_chunk(chunk, tensor) for chunk in chunks)
        target = self.plan.shards.tensors[tensor.name]
        return ItemResult(write_chunks(self.staging_folder, span_of(target), chunks))

    def stack(self, sources: Sequence[TensorInfo], target: TensorInfo) -> ItemResult:
        stacked = read_stack(self.plan.model.folder, sources)
        place = self.plan.shards.tensors[target.name]
        return ItemResult(write_stack(self.staging_folder, [place], stacked))

    def copy_to(self, source: TensorInfo, targets: Sequence[TensorInfo]) -> ItemResult:
        """Copy one small tensor's bytes to tensors of other names."""
        written = []
        for target in targets:
            chunks = read_chunks(self.plan.model.folder, span_of(source))
            written += write_chunks(self.staging_folder, span_of(self.plan.shards.tensors[target.name]), chunks)
        return ItemResult(written)

    def write_scalars(self, values: Mapping[TensorInfo, float]) -> ItemResult:
        placed = self.plan.shards.tensors
        pieces = (([placed[target.name]], torch.tensor(value, dtype=torch.float32)) for target, value in values.items())
        return ItemResult(self.write(pieces))

    def convert_linears(self, work: LinearsWork) -> ItemResult:
        folder = self.plan.model.folder
        stacks = {weight.name: load_matrices(folder, [weight], self.device) for weight in work.sources}
        stored_scales = [load_scalars(folder, [weight], "input_scale", CPU) for weight in work.sources]
        input_scales = [scale for scale in stored_scales if scale is not None]
        outcome = None
        with self._computing:
            if work.format is None:
                self.checks.require_decodable(stacks, _describe_linear)
                stacks = {name: _decode_to_bf16(stack, name) for name, stack in stacks.items()}
            elif self.quantizer:
                self.checks.require_decodable(stacks, _describe_linear)
                values = {name: dequantize(stack) for name, stack in stacks.items()}
                quantized = self.quantizer.quantize(stacks, values, work.format)
                deviations = check_weights(values, quantized, self.quantizer.backend, _describe_linear)
                outcome = Outcome(_squared_norms(deviations, stacks, quantized))
                stacks = dict(quantized)
                if work.stores_input_scales:
                    input_scales = [self._linears_input_scale(work, work.format, input_scales)] * len(stacks)

        placed = self.plan.shards.tensors
        pieces = [piece for target in work.targets for piece in matrix_pieces([target], stacks[target.name], placed)]
        for index, target in enumerate(work.targets):
            if "input_scale" in target.parts:
                pieces += scalar_pieces([target], "input_scale", input_scales[index], placed)
        return ItemResult(self.write(pieces), outcome)

    def decode_rows(self, table: StoredWeight, band: range) -> ItemResult:
        rows = load_matrices(self.plan.model.folder, [table.rows(band)], self.device)
        with self._computing:
            self.checks.require_decodable({table.name: rows}, _describe_linear)
            values = _decode_to_bf16(rows, table.name)
        place = rows_of(self.plan.shards.tensors[table.name], band.start, band.stop)
        return ItemResult(self.write([([place], values)]))

    def convert_experts(self, work: ExpertsWork, expert_range: range) -> ItemResult:
        with self._uploading if self.device.type == "cuda" else nullcontext():
            experts = work.source.load(self.plan.model.folder, expert_range, self.device)
        describe = _expert_describer(work.spec, expert_range)
        outcome = None
        with self._computing:
            if work.format is None:
                self.checks.require_decodable(experts.projections, describe)
                experts = experts.map(lambda stack: _decode_to_bf16(stack, work.module))
            elif self.quantizer:
                self.checks.require_decodable(experts.projections, describe)
                experts, outcome = self._quantize_experts(work, experts, self.quantizer, work.format, describe)
            outcome = self._check_with_kernel(work, expert_range, experts, outcome)
            pieces = list(work.written_as.pieces(experts, expert_range, self.plan.shards.tensors))
        return ItemResult(self.write(pieces), outcome)

    def load_for_fitting(self, work: ExpertsWork, expert_range: range) -> SourceGroup:
        """Read experts for calibration, and refuse them now if they are damaged, since a fit would hide the cause."""
        experts = work.source.load(self.plan.model.folder, expert_range, self.device)
        describe = _expert_describer(work.spec, expert_range)
        self.checks.require_decodable(experts.projections, describe)
        for projection, stack in experts.projections.items():
            for index, matrix in enumerate(dequantize(stack)):
                require_finite(matrix, describe(projection, index))
        return SourceGroup(expert_range, experts)

    def write_fitted(self, work: ExpertsWork, group: FittedGroup) -> ItemResult:
        """Check experts that calibration has quantized, and write them."""
        assert self.quantizer is not None, "only `quantize` calibrates"
        expert_range = group.source.expert_range
        experts = _without_input_scales(group.quantized)
        with self._computing:
            original = group.source.original().projections
            describe = _expert_describer(work.spec, expert_range)
            deviations = check_fitted_weights(original, experts.projections, self.quantizer.backend, describe)
            measured = Outcome(_squared_norms(deviations, original, experts.projections))
            del original  # the kernel check needs the room
            if work.stores_input_scales:
                measured = replace(measured, input_amax=self._measured_input_amax(work.spec), input_origin=MEASURED)
            outcome = self._check_with_kernel(work, expert_range, experts, measured)
            pieces = list(work.written_as.pieces(experts, expert_range, self.plan.shards.tensors))
        return ItemResult(self.write(pieces), outcome)

    def _quantize_experts(
        self, work: ExpertsWork, source: ExpertWeights[Matrices], quantizer: Quantizer, fmt: Format, describe: Describe
    ) -> tuple[ExpertWeights[Matrices], Outcome]:
        """Return the quantized experts, which have passed the weight check, and what that check measured."""
        values = source.map(dequantize)
        quantized = quantizer.quantize(source.projections, values.projections, fmt)
        deviations = check_weights(values.projections, quantized, quantizer.backend, describe)
        outcome = Outcome(_squared_norms(deviations, source.projections, quantized))
        if work.stores_input_scales:
            input_amax, origin = self._experts_input_amax(work, source, values)
            outcome = replace(outcome, input_amax=input_amax, input_origin=origin)
        return _without_input_scales(source.with_projections(quantized)), outcome

    def _check_with_kernel(
        self, work: ExpertsWork, expert_range: range, experts: ExpertWeights[Matrices], outcome: Outcome | None
    ) -> Outcome | None:
        """Run the kernel check on the very tensors that will be written, and add its result to the outcome."""
        if self.kernel_check is None or not work.needs_kernel:
            return outcome
        kernel, error = self.kernel_check.check(experts, work.module, expert_range.start) or (None, None)
        return replace(outcome or Outcome(), kernel=kernel, kernel_error=error)

    def _experts_input_amax(
        self, work: ExpertsWork, source: ExpertWeights[Matrices], values: ExpertWeights[Tensor]
    ) -> tuple[list[float], str]:
        """Return the largest inputs of gate and up and of down, and where those two figures come from."""
        measured = self._measured_input_amax(work.spec)
        if measured:
            return measured, MEASURED
        scheme = self.plan.model.stored(work.spec).scheme
        scales = [scale for scale in (source.input_scale, source.down_input_scale) if scale is not None]
        if scheme and len(scales) == 2 and work.source.has_input_scales:
            return [float(scale.max()) * scheme.largest_input for scale in scales], INHERITED
        bound = input_bound(self.plan.model, work.layer, work.spec)
        return [bound.amax, down_input_bound(values, bound)], ESTIMATED

    def _measured_input_amax(self, mlp: MlpSpec) -> list[float]:
        modules = [input_amax_key(mlp, projection) for projection in ("up", "down")]
        return [self.input_amax[module] for module in modules if module in self.input_amax]

    def _linears_input_scale(self, work: LinearsWork, fmt: Format, source_scales: list[Tensor]) -> Tensor:
        """Return the one input scale of linears that an engine fuses. It is measured, or else the source's largest."""
        if work.module in self.input_amax:
            return torch.tensor([estimated_scale(self.input_amax[work.module], fmt)])
        scheme = work.sources[0].scheme
        if scheme is None or len(source_scales) < len(work.sources):
            raise MoeconvError(
                f"{work.module} needs an input scale, but the text never reached it, and the source has none. "
                "Give it a format that needs no input scales."
            )
        for weight, scale in zip(work.sources, source_scales, strict=True):
            if not ((scale > 0) & scale.isfinite()).all():
                raise Malformed(
                    "input-scale-invalid",
                    weight.module,
                    f"The input scale of {weight.module} is zero, negative or not finite. Pass --calibration.",
                )
        return torch.stack(source_scales).amax(0) * (scheme.largest_input / fmt.coding.largest)


def input_amax_key(mlp: MlpSpec, projection: str) -> str:
    """Name the module under which the largest input of a layer's experts is kept. The first expert stands for all."""
    return mlp.modules(projection, range(1))[0]


def _describe_linear(name: str, index: int) -> str:
    return name


def _expert_describer(mlp: MlpSpec, expert_range: range) -> Describe:
    def describe(projection: str, index: int) -> str:
        name = mlp.weights(projection, expert_range[index : index + 1])[0]
        return f"{name} (expert {expert_range[index]}, {projection})" if mlp.stacked else name

    return describe


def _squared_norms(
    deviations: Mapping[str, Deviation], sources: Mapping[str, Matrices], results: Mapping[str, Matrices]
) -> dict[str, list[SquaredNorms]]:
    norms = {}
    for name, deviation in deviations.items():
        squared_error = deviation.squared_error
        # Codes that were kept have no error, whatever a fused multiply-add makes of their scales.
        if _codes_were_kept(sources[name], results[name]):
            squared_error = torch.zeros_like(squared_error)
        pairs = zip(squared_error.tolist(), deviation.squared_source.tolist(), strict=True)
        norms[name] = [SquaredNorms(error, source) for error, source in pairs]
    return norms


def _codes_were_kept(source: Matrices, result: Matrices) -> bool:
    return isinstance(source, QuantizedTensor) and isinstance(result, QuantizedTensor) and source.codes is result.codes


def _without_input_scales(experts: ExpertWeights[Matrices]) -> ExpertWeights[Matrices]:
    """The source's input scales do not go with new codes. The layer's own are written after its last group."""
    return replace(experts, input_scale=None, down_input_scale=None)


def _require_finite_chunk(chunk: memoryview, tensor: TensorInfo) -> memoryview:
    if not is_finite(chunk, tensor.dtype):
        message = f"{tensor.name} holds a NaN or infinite weight. The source is damaged: download or export it again."
        raise Malformed("not-finite", tensor.name, message)
    return chunk


def _decode_to_bf16(stack: Matrices, name: str) -> Tensor:
    if not isinstance(stack, QuantizedTensor):
        return stack
    values = stack.decode(torch.bfloat16)
    if not torch.stack(values.aminmax()).isfinite().all():  # far quicker than testing every value
        require_finite(values, name)
    return values
