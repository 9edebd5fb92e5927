"""Pairs a checkpoint with its source, and compares what quantizing should have left alone."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from moeconv.models.dialects.stored import KV_CACHE_SCALES, StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.models.rescaling import Rescaling, can_rescale, rescaled
from moeconv.models.stored_mlp import StoredMlp
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo
from moeconv.storage.tensors import read_stack, rows_of, span_of
from moeconv.storage.transfer import read_chunks
from moeconv.verification.checkpoint.findings import Findings

# Settings that saving may change without changing the answers.
_INCIDENTAL = re.compile(
    r"_?name_or_path|.*version|.*dtype|use_cache|.*token_id|.*nextn.*|.*mtp.*|.*implementation.*|max_position_embeddings|output_.*"
)
_SLICE = 2**22


class Pairing:
    def __init__(self, model: Model, source: Model, findings: Findings) -> None:
        self.source, self._model, self._findings = source, model, findings
        self._mlps = {(layer.is_mtp, layer.index, mlp.role): mlp for layer in source.layers for mlp in layer.mlps}
        self._rescalings = [Rescaling(each.checkpoint.files) for each in (model, source)]
        self._weights = {_key(name): weight for name, weight in source.weights.items()}

    def check_inventory(self) -> None:
        model, source = self._model, self.source
        drafts = tuple(f"{layer.name}." for layer in source.layers if layer.is_mtp)
        experts = {name for _, mlp in source.routed for name in mlp.all_weights()}
        present = set(map(_key, model.weights))
        tied = "lm_head.weight" if source.config.get("tie_word_embeddings") else None
        for name in source.weights.keys() - experts - {tied}:
            if _key(name) not in present and not name.endswith((*KV_CACHE_SCALES, "inv_freq")):
                is_draft = name.startswith(drafts) or name.startswith("mtp")
                self._findings.add("mtp-dropped" if is_draft else "tensor-missing", name, "The source has it.")
        for key, ours, theirs in _differences(model.checkpoint.config, source.checkpoint.config):
            self._findings.add(
                "config-changed", f"{CONFIG}: {key}", f"It is {ours!r:.60}, and the source's is {theirs!r:.60}."
            )
        self._findings.discard("routing-bias-narrowed")  # the comparison decides that

    def source_mlp(self, layer: Layer, mlp: MlpSpec) -> StoredMlp | None:
        theirs = self._mlps.get((layer.is_mtp, layer.index, mlp.role))
        if theirs and (theirs.count, theirs.hidden, theirs.intermediate) == (
            mlp.count,
            mlp.hidden,
            mlp.intermediate,
        ):
            return self.source.stored(theirs)
        self._findings.add("weights-differ", mlp.module, "The source has no such module, or one of another shape.")
        return None

    def as_quantized(self, mlp: MlpSpec, chosen: range, source: ExpertWeights[Tensor]) -> ExpertWeights[Tensor]:
        """The source's experts, after any rescaling that calibration recorded. Any record keeps their function."""
        ours, theirs = (record.steps(mlp) for record in self._rescalings)
        if ours is None or not can_rescale(source.activation):
            return source
        return rescaled(source, (ours.int() - (0 if theirs is None else theirs.int()))[chosen.start : chosen.stop])

    def weight(self, ours: StoredWeight) -> StoredWeight | None:
        theirs = self._weights.get(_key(ours.name))
        if theirs and theirs.shape == ours.shape:
            return theirs
        tied = ours.name.endswith("lm_head.weight") and self.source.config.get("tie_word_embeddings")
        if theirs or not (tied or ours.name.endswith(KV_CACHE_SCALES)):
            self._findings.add("tensor-changed", ours.name, "The source has no such tensor, or one of another shape.")
        return None

    def check_untouched(self, ours: TensorInfo, theirs: TensorInfo) -> None:
        folders = self._model.folder, self.source.folder
        if ours.dtype == theirs.dtype:
            chunks = zip(read_chunks(folders[0], span_of(ours)), read_chunks(folders[1], span_of(theirs)), strict=True)
            if any(bytes(mine) != bytes(original) for mine, original in chunks):
                self._findings.add("tensor-changed", ours.name, "Its bytes differ from the source's.")
            return
        detail, size = f"It is {ours.dtype}, and the source's is {theirs.dtype}.", math.prod(ours.shape)
        if not {ours.dtype, theirs.dtype} <= set(FLOAT_DTYPES):
            return self._findings.add("tensor-changed", ours.name, detail)
        for start in range(0, size, _SLICE):
            spans = (rows_of(each._replace(shape=(size,)), start, min(start + _SLICE, size)) for each in (ours, theirs))
            mine, original = (read_stack(folder, [span]) for folder, span in zip(folders, spans, strict=True))
            if not torch.equal(mine, original.to(mine.dtype)):
                self._findings.add("tensor-changed", ours.name, f"{detail} Its values differ too.")
            elif not torch.equal(mine.float(), original.float()):
                # The engines cast matrices to 16 bits themselves, but keep some vectors in F32.
                code = "tensor-cast" if ours.name.endswith(".weight") else "tensor-changed"
                self._findings.add(
                    "routing-bias-narrowed" if ours in self._model.routing_biases else code, ours.name, detail
                )


def _key(name: str) -> str:
    """Tools put `language_model` before or after `model`."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    found = []
    for key in ours.keys() & theirs.keys() - {"quantization_config", "auto_map", "architectures"}:
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            found += _differences(ours[key], theirs[key])
        elif (
            not _same(ours[key], theirs[key])
            and None not in (ours[key], theirs[key])
            and not _INCIDENTAL.fullmatch(key)
        ):
            found.append((key, ours[key], theirs[key]))
    return found


def _same(first: Any, second: Any) -> bool:
    """As JSON values, among which NaN equals NaN."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return bool(first == second)
