"""Pairs a checkpoint's weights with its source's, and compares what quantizing should have left alone."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moeconv.errors import Malformed
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.kv_cache import stored_cache
from moeconv.models.matrices import load_weight
from moeconv.models.model import Model
from moeconv.models.rescaling import Rescaling, can_rescale, rescaled
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.tensor import Matrices, dequantize
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo, rows_of, span_of
from moeconv.storage.spans import read_chunks
from moeconv.storage.tensors import read_stack
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.folding import Counterparts, Folding, find_folding
from moeconv.verification.checkpoint.roles import heads, token_embeddings

_VALUES_PER_READ = 2**22


@dataclass(frozen=True)
class SourceMlp:
    """The source's counterpart of one MLP, or of one layer's routed experts."""

    stored: StoredMlp
    folder: Path
    rescaling_steps: Callable[[], Tensor | None]  # Reads how calibration has rescaled the experts since the source.

    def load(self, expert_range: range, device: torch.device) -> ExpertWeights[Matrices]:
        return self.stored.load(self.folder, expert_range, device)

    def expected_values(self, experts: ExpertWeights[Matrices], expert_range: range) -> ExpertWeights[Tensor]:
        """What the checkpoint should decode to: these loaded experts, after any rescaling that it records.

        The record need not be trusted, because no rescaling changes the function that the experts compute.
        """
        values = experts.map(dequantize)
        steps = self.rescaling_steps()
        if steps is None or not can_rescale(experts.activation):
            return values
        return rescaled(values, steps[expert_range.start : expert_range.stop])

    def matrices(self, projection: str, device: torch.device) -> Iterator[Tensor]:
        """Every expert's matrix for this projection, as `[1, out, in]`, read one at a time."""
        for expert in range(self.stored.spec.count):
            yield dequantize(self.load(range(expert, expert + 1), device).projections[projection])


class SourceComparison:
    """Finds each weight's counterpart in the source, and adds a finding where there is none or it differs."""

    def __init__(self, model: Model, source: Model, findings: Findings) -> None:
        self.source = source
        self.folding = Folding()
        self._model = model
        self._findings = findings
        self._rescaling = Rescaling(model.checkpoint.files)
        self._source_rescaling = Rescaling(source.checkpoint.files)
        self._source_weights = {without_prefix(name): weight for name, weight in source.weights.items()}
        self._cache_tensors = {item.tensor.name for item in stored_cache(model).tensors}
        self._source_mlps = {_mlp_key(layer, mlp): mlp for layer in source.layers for mlp in layer.mlps}
        # A tool may store the head that the source ties to its embeddings, and it must then equal those.
        tied_to = token_embeddings(source) if self._source_ties_its_head else []
        self._untied_heads = {head.name: table for head in heads(model) for table in tied_to}

    def check_names(self) -> None:
        """Finds the source's tensors that the checkpoint lacks."""
        self._check_no_tensor_is_lost()
        # The headers can only suspect this. `check_unchanged` finds it again if the source's bias is wider.
        self._findings.discard("routing-bias-narrowed")

    def follow_folding(self) -> None:
        """Finds the factors that AWQ or SmoothQuant have moved between tensors, to allow for them."""
        counterparts = Counterparts(self.source, self._counterpart, self._counterpart_mlp)
        try:
            self.folding = find_folding(self._model, counterparts, self._findings)
        except Malformed as error:
            self._findings.add_error(error)

    def source_mlp(self, layer: Layer, mlp: MlpSpec) -> SourceMlp | None:
        """The source's experts in the same place, or None, with a finding, if it has none of that shape."""
        if stored := self._counterpart_mlp(layer, mlp):
            return SourceMlp(stored, self.source.folder, partial(self._rescaling_steps, mlp))
        self._findings.add("weights-differ", mlp.module, "The source has no such module, or one of another shape.")
        return None

    def source_weight(self, weight: StoredWeight) -> StoredWeight | None:
        """The source's weight of the same name and shape. If there is none, that is a finding, unless it is usual."""
        if weight.name in self._cache_tensors:  # each dialect has its own names, so `compare_kv_scales` pairs these
            return None
        if source_weight := self._counterpart(weight):
            return source_weight
        if without_prefix(weight.name) in self._source_weights or not self._is_spare_bias(weight):
            self._findings.add("tensor-changed", weight.name, "The source has no such tensor, or one of another shape.")
        return None

    def check_unchanged(self, tensor: TensorInfo, source_tensor: TensorInfo) -> None:
        """Compares a tensor that is quantized neither in the checkpoint nor in the source."""
        if tensor.name in self.folding.settled:
            return
        if tensor.dtype == source_tensor.dtype:
            self._check_same_bytes(tensor, source_tensor)
        else:
            self._check_cast(tensor, source_tensor)

    def _counterpart(self, weight: StoredWeight) -> StoredWeight | None:
        source_weight = self._source_weights.get(without_prefix(weight.name)) or self._untied_heads.get(weight.name)
        return source_weight if source_weight and source_weight.shape == weight.shape else None

    def _counterpart_mlp(self, layer: Layer, mlp: MlpSpec) -> StoredMlp | None:
        source_mlp = self._source_mlps.get(_mlp_key(layer, mlp))
        if source_mlp and source_mlp.count == mlp.count and source_mlp.shape("up") == mlp.shape("up"):
            return self.source.stored(source_mlp)
        return None

    def _is_spare_bias(self, weight: StoredWeight) -> bool:
        """AutoGPTQ gives each linear that has no bias one of zeros."""
        if not weight.name.endswith(".bias") or weight.scheme or weight.parts["values"].dtype not in FLOAT_DTYPES:
            return False
        linear = self._model.weights.get(f"{weight.name.removesuffix('bias')}weight")
        return (
            linear is not None
            and weight.shape == linear.shape[:1]
            and not load_weight(self._model.folder, weight).any()
        )

    @property
    def _source_ties_its_head(self) -> bool:
        outline = self.source.family.outline
        return bool(self.source.config.get("tie_word_embeddings", outline and outline.ties_head_by_default))

    def _rescaling_steps(self, mlp: MlpSpec) -> Tensor | None:
        """The checkpoint's recorded steps, less those that the source already had."""
        steps = self._rescaling.steps(mlp)
        source_steps = self._source_rescaling.steps(mlp)
        if steps is None:
            return None
        if source_steps is None:
            return steps.int()
        return steps.int() - source_steps.int()

    def _check_no_tensor_is_lost(self) -> None:
        # Routed experts may be stored under other names, so `source_mlp` pairs those.
        exempt = {name for _, mlp in self.source.routed for name in mlp.all_weights()}
        exempt.update(item.tensor.name for item in stored_cache(self.source).tensors)
        if self._source_ties_its_head:
            exempt.add("lm_head.weight")
        mtp_prefixes = ("mtp", *(f"{layer.name}." for layer in self.source.layers if layer.is_mtp))
        present = {without_prefix(name) for name in self._model.weights}
        for name in self.source.weights.keys() - exempt:
            if without_prefix(name) in present or name.endswith("inv_freq"):
                continue
            code = "mtp-dropped" if name.startswith(mtp_prefixes) else "tensor-missing"
            self._findings.add(code, name, "The source has it.")

    def _check_same_bytes(self, tensor: TensorInfo, source_tensor: TensorInfo) -> None:
        chunks = read_chunks(self._model.folder, span_of(tensor))
        source_chunks = read_chunks(self.source.folder, span_of(source_tensor))
        for chunk, source_chunk in zip(chunks, source_chunks, strict=True):
            if bytes(chunk) != bytes(source_chunk):
                self._findings.add("tensor-changed", tensor.name, "Its bytes differ from the source's.")
                return

    def _check_cast(self, tensor: TensorInfo, source_tensor: TensorInfo) -> None:
        detail = f"It is {tensor.dtype}, and the source's is {source_tensor.dtype}."
        if tensor.dtype not in FLOAT_DTYPES or source_tensor.dtype not in FLOAT_DTYPES:
            self._findings.add("tensor-changed", tensor.name, detail)
            return
        for start in range(0, math.prod(tensor.shape), _VALUES_PER_READ):
            values = _read_flat(self._model.folder, tensor, start)
            source_values = _read_flat(self.source.folder, source_tensor, start)
            if not torch.equal(values, source_values.to(values.dtype)):
                self._findings.add("tensor-changed", tensor.name, f"{detail} Its values differ too.")
            elif not torch.equal(values.float(), source_values.float()):
                self._findings.add(self._code_for_lost_precision(tensor), tensor.name, detail)

    def _code_for_lost_precision(self, tensor: TensorInfo) -> str:
        """The engines cast weights to 16 bits themselves, but they keep some other vectors in F32."""
        if tensor in self._model.routing_biases:
            return "routing-bias-narrowed"
        if tensor.name.endswith(".weight"):
            return "tensor-cast"
        return "tensor-changed"


def _mlp_key(layer: Layer, mlp: MlpSpec) -> tuple[bool, int, str, int]:
    """Identifies an MLP without its name, which tools change."""
    with_this_role = [other.module for other in layer.mlps if other.role == mlp.role]
    return layer.is_mtp, layer.index, mlp.role, with_this_role.index(mlp.module)


def without_prefix(name: str) -> str:
    """Some tools put `language_model` before `model`, and some after it."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def _read_flat(folder: Path, tensor: TensorInfo, start: int) -> Tensor:
    size = math.prod(tensor.shape)
    flat = tensor._replace(shape=(size,))
    return read_stack(folder, [rows_of(flat, start, min(start + _VALUES_PER_READ, size))])
