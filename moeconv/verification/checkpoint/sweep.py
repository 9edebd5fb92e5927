"""Reads every value of a checkpoint once, and hands it to each check."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moeconv.errors import GateError, Malformed
from moeconv.models.budget import Budget
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.matrices import load_matrices
from moeconv.models.model import Model
from moeconv.numerics.tensor import Matrices, dequantize
from moeconv.progress import Progress
from moeconv.storage.header import span_of
from moeconv.storage.spans import is_finite, read_chunks
from moeconv.verification.checkpoint.dead_tensors import is_zero, report_zeros
from moeconv.verification.checkpoint.diagnosis import check_agreement
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.folding import with_inner_factors
from moeconv.verification.checkpoint.input_scales import (
    check_down_input_scales,
    check_input_scales,
    check_linear_input_scales,
)
from moeconv.verification.checkpoint.joined_scales import check_joined_scales
from moeconv.verification.checkpoint.kv_scales import check_kv_scales
from moeconv.verification.checkpoint.siblings import MlpSizes, check_expert_sizes
from moeconv.verification.checkpoint.source import SourceComparison, SourceMlp
from moeconv.verification.checkpoint.values import NamedMatrices, check_shared_scale, check_values
from moeconv.verification.checks.kernel_check import KernelCheck

# After one of these findings, a kernel's output would say nothing new.
_ENDS_THE_KERNEL_CHECK = (
    "not-finite",
    "scale-invalid",
    "global-scales-differ",
    "global-scale-inverted",
    "kernel-mismatch",
    "zero-points-off-by-one",
    "group-index-invalid",
)


@dataclass(frozen=True)
class _Batch:
    """The weights that one thread reads and checks together."""

    check: Callable[[], None]
    nbytes: int

    def run(self, progress: Progress) -> None:
        self.check()
        progress.advance(self.nbytes)


class Sweep:
    """One pass over a checkpoint's values, which adds what is wrong with them to `findings`.

    Several threads read at once, but only one computes at a time, because the budget allows for one set of
    temporaries. With a `comparison`, every weight is also compared with the source's.
    """

    def __init__(
        self,
        model: Model,
        findings: Findings,
        device: torch.device,
        kernel_check: KernelCheck,
        budget: Budget,
        comparison: SourceComparison | None = None,
    ) -> None:
        self._model = model
        self._findings = findings
        self._device = device
        self._kernel_check = kernel_check
        self._budget = budget
        self._comparison = comparison
        self._promises_powers_of_two = model.quantization is not None and model.quantization.power_of_two
        self._computing = threading.Lock()
        # By module and projection, and then by a group's first expert: each expert's root mean square.
        self._group_rms: dict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)
        self._zero_weights: list[str] = []

    def run(self, progress: Progress) -> None:
        batches = list(self._batches())
        progress.start(sum(batch.nbytes for batch in batches))
        self._budget.in_threads(partial(batch.run, progress) for batch in batches)

        sizes = []
        for layer in self._model.layers:
            for mlp in layer.mlps:
                check_input_scales(self._model, layer, mlp, self._findings)
                sizes.append(self._measured_sizes(mlp))
                check_down_input_scales(self._model, layer, sizes[-1], self._findings, self._device)
                if mlp.role == "dense":
                    self._zero_weights += [mlp.weights(key)[0] for key, rms in sizes[-1].rms.items() if rms == 0]
        check_expert_sizes(sizes, self._model, self._findings)
        check_linear_input_scales(self._model, self._findings)
        check_joined_scales(self._model, self._findings)
        check_kv_scales(self._model, self._findings)
        report_zeros(self._model, self._zero_weights, self._comparison is not None, self._findings)

    def _batches(self) -> Iterator[_Batch]:
        remaining = dict(self._model.weights)
        for layer in self._model.layers:
            for mlp in layer.mlps:
                mlp_bytes = sum(remaining.pop(name).nbytes for name in mlp.all_weights())
                source_mlp = self._comparison.source_mlp(layer, mlp) if self._comparison else None
                for expert_range in self._budget.groups(mlp):
                    check = partial(self._check_experts, mlp, source_mlp, expert_range)
                    yield _Batch(check, mlp_bytes * len(expert_range) // mlp.count)
            for fused_names in layer.attention:
                weights = [remaining.pop(name) for name in fused_names]
                yield _Batch(partial(self._check_fused_weights, weights), sum(weight.nbytes for weight in weights))
        for weight in remaining.values():
            yield _Batch(partial(self._check_fused_weights, [weight]), weight.nbytes)

    def _measured_sizes(self, mlp: MlpSpec) -> MlpSizes:
        rms = {}
        for projection in mlp.projections:
            groups = self._group_rms[mlp.module, projection]
            rms[projection] = torch.cat([groups[first_expert] for first_expert in sorted(groups)])
        return MlpSizes(mlp, rms)

    def _check_experts(self, mlp: MlpSpec, source_mlp: SourceMlp | None, expert_range: range) -> None:
        try:
            experts = self._model.stored(mlp).load(self._model.folder, expert_range, self._device)
        except Malformed as error:
            self._findings.add_error(error)
            for projection in mlp.projections:
                unknown_rms = torch.full((len(expert_range),), torch.nan, dtype=torch.float64)
                self._group_rms[mlp.module, projection][expert_range.start] = unknown_rms
            return
        stacks = {
            projection: NamedMatrices(matrices, mlp.modules(projection, expert_range))
            for projection, matrices in experts.projections.items()
        }
        source_experts = source_mlp.load(expert_range, self._device) if source_mlp else None

        with self._computing:
            for projection, stack in stacks.items():
                rms = check_values(stack, self._promises_powers_of_two, self._findings, source_mlp is not None)
                self._group_rms[mlp.module, projection][expert_range.start] = rms
            gate_and_up = [stack for projection, stack in stacks.items() if projection != "down"]
            check_shared_scale(gate_and_up, self._findings)
            if self._comparison and source_mlp and source_experts:
                recorded = source_mlp.expected_values(source_experts, expert_range)
                expected = self._comparison.folding.expected_experts(mlp, recorded)
                refit = partial(with_inner_factors, experts, expected, stacks["up"].names, self._findings)
                check_agreement(stacks, expected.projections, self._findings, source_mlp.matrices, refit)
            if mlp.role == "routed" and not self._findings.has(*_ENDS_THE_KERNEL_CHECK):
                self._check_on_kernel(experts, mlp, expert_range)

    def _check_on_kernel(self, experts: ExpertWeights[Matrices], mlp: MlpSpec, expert_range: range) -> None:
        try:
            checked = self._kernel_check.check(experts, mlp.module, expert_range.start)
        except GateError as error:
            self._findings.add("kernel-mismatch", mlp.module, str(error))
            return
        if checked:
            kernel_id, worst_error = checked
            self._kernel_check.count(kernel_id, experts.count, worst_error)

    def _check_fused_weights(self, weights: list[StoredWeight]) -> None:
        """Checks weights outside the MLPs: a single one, or those that the engines fuse, such as q, k and v."""
        stacks: dict[str, NamedMatrices] = {}
        sources: dict[str, Tensor] = {}
        for weight in weights:
            source_weight = self._comparison.source_weight(weight) if self._comparison else None
            source_is_quantized = source_weight is not None and source_weight.scheme is not None
            if weight.scheme is None and not source_is_quantized:
                self._check_unquantized(weight, source_weight)
                continue
            if weight.is_table or (source_weight and source_weight.is_table):
                self._check_table(weight, source_weight)
                continue

            try:
                matrices = self._load(self._model, weight)
            except Malformed as error:
                self._findings.add_error(error)
                continue
            stacks[weight.name] = NamedMatrices(matrices, [weight.module] * matrices.shape[0])
            with self._computing:
                rms = check_values(
                    stacks[weight.name], self._promises_powers_of_two, self._findings, bool(source_weight)
                )
                if (rms == 0).all():
                    self._zero_weights.append(weight.name)
                if self._comparison and source_weight:
                    source = dequantize(self._load(self._comparison.source, source_weight))
                    sources[weight.name] = self._comparison.folding.expected(weight.name, source)

        if sources:
            with self._computing:
                check_agreement({name: stacks[name] for name in sources}, sources, self._findings)

    def _check_table(self, weight: StoredWeight, source_weight: StoredWeight | None) -> None:
        """Reads a band of rows at a time, because a lookup table can be larger than the memory."""
        for band in weight.bands():
            stack = NamedMatrices(self._load(self._model, weight.rows(band)), [weight.module])
            with self._computing:
                check_values(stack, False, self._findings)
                if self._comparison and source_weight:
                    source = dequantize(self._load(self._comparison.source, source_weight.rows(band)))
                    check_agreement({weight.name: stack}, {weight.name: source}, self._findings)

    def _check_unquantized(self, weight: StoredWeight, source_weight: StoredWeight | None) -> None:
        """Streams the tensor's bytes, because the embeddings can be larger than the budget."""
        tensor = weight.parts["values"]
        is_all_zero = tensor.nbytes > 0
        for chunk in read_chunks(self._model.folder, span_of(tensor)):
            is_all_zero = is_all_zero and is_zero(chunk, tensor.dtype)
            if not is_finite(chunk, tensor.dtype):
                self._findings.add("not-finite", tensor.name, "It holds a NaN or an infinity.")
                break
        if is_all_zero:
            self._zero_weights.append(weight.name)
        if self._comparison and source_weight:
            self._comparison.check_unchanged(tensor, source_weight.parts["values"])

    def _load(self, model: Model, weight: StoredWeight) -> Matrices:
        """A 2-D weight as a stack of one matrix, or all the matrices of a 3-D weight."""
        matrix_range = range(weight.shape[0]) if len(weight.shape) == 3 else None
        return load_matrices(model.folder, [weight], self._device, matrix_range)
