"""Compares decoded weights with a source, and names the mistake behind a mismatch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from moeconv.numerics.elements import Integer
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize, some_matrices
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.values import NamedMatrices
from moeconv.verification.checks import mistakes
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.integer_signs import is_one_step_from
from moeconv.verification.checks.outliers import explain_flush, sharing_a_scale
from moeconv.verification.checks.runs import true_indices

# From a projection and a device to that projection's source matrices in the whole layer, one by one.
Siblings = Callable[[str, torch.device], Iterator[Tensor]]

_ROWS_TO_MATCH = 256  # This many rows are enough to show a reordering.
_MOST_ERROR_IF_ALIKE = 0.45


@dataclass(frozen=True)
class _Diagnosis:
    code: str
    detail: str


@dataclass(frozen=True)
class _StorageMistake:
    code: str
    description: str
    undo: Callable[[QuantizedTensor], QuantizedTensor | None]  # It returns None if the format cannot have the mistake.


_PACKED_PARTS = (("codes",), ("codes", "zero_points"), ("zero_points",))
_STORAGE_MISTAKES = (
    _StorageMistake("nibbles-exchanged", mistakes.NIBBLES, mistakes.exchange_nibbles),
    _StorageMistake("global-scale-inverted", mistakes.RECIPROCAL, mistakes.invert_global_scale),
    _StorageMistake("scales-swizzled", mistakes.SWIZZLED, partial(mistakes.swizzle_scales, undo=True)),
    *(
        _StorageMistake("offset-twice", mistakes.OFFSET, partial(mistakes.toggle_offsets, parts=parts))
        for parts in _PACKED_PARTS
    ),
    *(
        _StorageMistake("awq-order", mistakes.AWQ_NIBBLES, partial(mistakes.reorder_rows, order=order, parts=parts))
        for order in mistakes.AWQ_ORDERS
        for parts in _PACKED_PARTS
    ),
    *(
        _StorageMistake("awq-order", mistakes.AWQ_NIBBLES, partial(mistakes.reorder_columns, order=order))
        for order in mistakes.AWQ_ORDERS
    ),
)


def check_agreement(
    stacks: Mapping[str, NamedMatrices],
    sources: Mapping[str, Tensor],
    findings: Findings,
    siblings: Siblings | None = None,
    refit: Callable[[], Mapping[str, Tensor]] | None = None,
) -> None:
    """Adds a finding for the matrices that are further from their source than rounding explains.

    `stacks` and `sources` have the same keys: the projections of some experts, or the names of fused weights. Only the
    first wrong matrix of a stack is diagnosed. With `siblings`, it is also looked for among the layer's other experts.
    After a mismatch, `refit` may give other sources that compute the same.
    """
    mismatches = {key: _disagreeing(stack.matrices, sources[key]) for key, stack in stacks.items()}
    if refit and any(mask.any() for mask in mismatches.values()):
        sources = refit()
        mismatches = {key: _disagreeing(stack.matrices, sources[key]) for key, stack in stacks.items()}
    for key, stack in stacks.items():
        shifted = _has_shifted_zero_points(stack.matrices, sources[key])
        findings.add(
            "zero-points-off-by-one", stack.names_where(shifted), "Its weights are one step from the source's."
        )
        wrong = true_indices(mismatches[key] & ~shifted)
        if not wrong:
            continue
        first = wrong[0]
        mismatch = _Mismatch(
            key,
            matrix=some_matrices(stack.matrices, slice(first, first + 1)),
            sources={other: source[first : first + 1] for other, source in sources.items()},
            # The search takes long, so it is made only for the mismatch that the user will read about.
            siblings=siblings if findings.would_lead("weights-differ", stack.names[first]) else None,
        )
        diagnosis = _flushed_by_outlier(stacks, sources, key, first) or mismatch.diagnose()
        findings.add(diagnosis.code, (stack.names[index] for index in wrong), diagnosis.detail)


def _in_order_of_codes(matrices: Matrices, source: Tensor) -> tuple[Matrices, Tensor]:
    """Both with their columns sorted by group, if the groups are reordered. Errors are judged group by group."""
    if not isinstance(matrices, QuantizedTensor) or matrices.column_places is None:
        return matrices, source
    order = matrices.column_places.argsort()[:, None].expand_as(source)
    return replace(matrices, column_places=None), source.gather(2, order)


def _disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    return disagreeing(*_in_order_of_codes(matrices, source))


def _has_shifted_zero_points(matrices: Matrices, source: Tensor) -> Tensor:
    """Symmetric codes can have this too, if they were made for another zero point than the middle."""
    matrices, source = _in_order_of_codes(matrices, source)
    if isinstance(matrices, QuantizedTensor) and isinstance(matrices.coding.element, Integer):
        return is_one_step_from(matrices, source).cpu()
    return torch.zeros(len(source), dtype=torch.bool)


def _flushed_by_outlier(
    stacks: Mapping[str, NamedMatrices], sources: Mapping[str, Tensor], key: str, index: int
) -> _Diagnosis | None:
    matrix = some_matrices(stacks[key].matrices, slice(index, index + 1))
    if not isinstance(matrix, QuantizedTensor):
        return None
    sharing_keys = sharing_a_scale({other: stack.matrices for other, stack in stacks.items()}, key, index)
    sharing = {stacks[other].names[index]: sources[other][index] for other in sharing_keys}
    cause = explain_flush(matrix, sources[key][index : index + 1], sharing)
    return _Diagnosis("weights-differ", f"The source's {cause}") if cause else None


class _Mismatch:
    """One matrix that disagrees with its source. It and each of `sources` are `[1, out, in]`."""

    def __init__(self, key: str, matrix: Matrices, sources: Mapping[str, Tensor], siblings: Siblings | None) -> None:
        self._key = key
        self._matrix = matrix
        self._sources = sources
        self._siblings = siblings

    def diagnose(self) -> _Diagnosis:
        """Tries the known mistakes in turn. If none fits, it says where the worst weight is."""
        return (
            self._gate_and_up_confused()
            or self._storage_mistake()
            or self._transposed()
            or self._wrong_scale()
            or self._rows_reordered()
            or self._another_expert()
            or self._worst_weight()
        )

    @cached_property
    def _source(self) -> Tensor:
        return self._sources[self._key].float()

    @cached_property
    def _decoded(self) -> Tensor:
        return dequantize(self._matrix).float()

    def _gate_and_up_confused(self) -> _Diagnosis | None:
        if self._key not in ("gate", "up") or "gate" not in self._sources:
            return None
        gate = self._sources["gate"]
        up = self._sources["up"]
        partner = up if self._key == "gate" else gate
        if _agrees(self._matrix, partner):
            return _Diagnosis("halves-exchanged", f"It holds its partner's weights: {mistakes.HALVES}.")

        alternating_cut_in_half = torch.stack([gate, up], 2).flatten(1, 2).chunk(2, 1)
        halves_read_alternately = torch.cat([gate, up], 1).unflatten(1, (-1, 2)).unbind(2)
        if any(_agrees(self._matrix, misread) for misread in (*alternating_cut_in_half, *halves_read_alternately)):
            detail = "Gate and up were split wrongly: as halves where they alternate, or the reverse."
            return _Diagnosis("weights-differ", detail)
        return None

    def _storage_mistake(self) -> _Diagnosis | None:
        if not isinstance(self._matrix, QuantizedTensor):
            return None
        for mistake in _STORAGE_MISTAKES:
            undone = mistake.undo(self._matrix)
            if undone is not None and _agrees(undone, self._source):
                detail = f"It agrees with the source once this is undone: {mistake.description}."
                return _Diagnosis(mistake.code, detail)
        return None

    def _transposed(self) -> _Diagnosis | None:
        transposed = self._source.mT
        if _agrees(self._matrix, transposed) or _agrees(self._matrix, transposed.reshape(self._source.shape)):
            return _Diagnosis("weights-differ", "It is the source's transpose.")
        return None

    def _wrong_scale(self) -> _Diagnosis | None:
        best_factor = float((self._decoded.double() * self._source).sum() / self._source.double().square().sum())
        if abs(best_factor - 1) > 0.02 and _agrees(self._matrix, self._source * best_factor):
            return _Diagnosis("weights-differ", f"It is {best_factor:.4g} times the source: a scale is wrong.")
        return None

    def _rows_reordered(self) -> _Diagnosis | None:
        rows = self._decoded[0, :_ROWS_TO_MATCH]
        source_rows = self._source[0]
        nearest = (rows.nan_to_num() @ normalize(source_rows, dim=1).T).argmax(1)
        in_order = torch.equal(nearest, torch.arange(len(nearest), device=nearest.device))
        if not in_order and _alike(rows, source_rows[nearest]):
            return _Diagnosis("weights-differ", "Its rows are the source's in another order, as in a kernel's layout.")
        return None

    def _another_expert(self) -> _Diagnosis | None:
        if self._siblings is None or _alike(self._decoded, self._source):
            return None
        for expert, sibling in enumerate(self._siblings(self._key, self._decoded.device)):
            if _alike(self._decoded, sibling.float()):
                return _Diagnosis("weights-differ", f"It holds the weights of the source's expert {expert}.")
        return None

    def _worst_weight(self) -> _Diagnosis:
        difference = self._decoded - self._source
        error = float(difference.double().norm() / self._source.double().norm())
        row, column = divmod(int(difference.abs().nan_to_num(torch.inf).argmax()), self._source.shape[2])
        detail = f"Its relative error is {error:.3g}, and the worst weight is at row {row}, column {column}."
        return _Diagnosis("weights-differ", detail)


def _agrees(matrix: Matrices, source: Tensor) -> bool:
    return matrix.shape == source.shape and not _disagreeing(matrix, source)


def _alike(values: Tensor, source: Tensor) -> bool:
    """A looser test than `_agrees`, which looks only at the whole."""
    return bool((values - source).norm() < _MOST_ERROR_IF_ALIKE * source.norm())
