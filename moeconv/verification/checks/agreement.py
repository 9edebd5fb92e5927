"""Decides whether decoded weights agree with their source, by limits that admit any tool's rounding."""

import math

import torch
from torch import Tensor

from moeconv.numerics.tensor import Matrices, QuantizedTensor, piece_size, some_matrices
from moeconv.verification.checks.runs import (
    MOST_ERROR,
    Runs,
    block_sums,
    by_run,
    has_local_scales,
    has_tiles,
    holds_integers,
    scales_by_run,
    true_indices,
)

# By the bits of a code: how far the overall scale of a matrix may be off.
_MOST_DRIFT = {4: 0.1, 8: 0.04, 16: 0.01}
_LEAST_RUN_BOUND = 0.2  # This leaves room for methods that clip.
_MOST_NOISE_SHARE = 0.09  # A row's usual squared error counts only up to this share of its energy.
_MOST_COLUMN_NOISE = 4.0  # A column's noise counts only up to this multiple of the rows' usual noise.
_NOISE_MULTIPLE = 16.0  # A run may have this multiple of the squared error that is usual in its row and column.
_OUTLIER_ENERGY = 64.0  # A run with this multiple of the mean energy holds an outlier.
# By the bits of an integer: the relative error that a run may have on top of half a step for each weight.
_INTEGER_RUN_BOUND = {4: 0.3, 8: 0.2}
_MOST_CLIPPING = 0.5  # AWQ and AutoRound may shrink the range of integers by this share.
_FITTED_MULTIPLE = 3.0  # GPTQ may leave this multiple of the squared error that plain rounding to integers can.
_MOST_ROW_ERROR_SHARE = 0.5  # A row's squared error may be this share of its energy. A lost row has all of it.
_LEAST_SHIFT = 0.7  # In steps. Rounding can move a whole run by half a step, and a wrong zero point moves it by one.
_LEAST_LIVE_SHIFT = 1e-5  # A tool may give dead weights a scale of zero, beside which any shift is far.
_MOST_SHIFTED_SHARE = 0.05  # Of a matrix's runs.


def disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    """For each matrix, whether it or any one block of it is further from the source than rounding explains.

    Both arguments are `[matrices, out, in]`. The result is a boolean vector on the CPU.
    """
    matrices_at_once = piece_size(matrices)
    verdicts = []
    for start in range(0, len(source), matrices_at_once):
        piece = slice(start, start + matrices_at_once)
        verdicts.append(_disagreeing(some_matrices(matrices, piece), source[piece]))
    return torch.cat(verdicts).cpu()


def _disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    runs = Runs.of(matrices, source)
    regions = _Regions(matrices, runs)
    wrong = _has_wrong_run(matrices, runs) | runs.flushed() | regions.too_far()
    if isinstance(matrices, QuantizedTensor) and runs.shift is not None:
        wrong |= _has_wrong_row(runs) | _is_shifted(matrices, runs, runs.shift)
    for index in true_indices(regions.mis_scaled() & ~wrong):
        # Plain rounding can drift too, as when all the weights are equal and so round the same way.
        matrix = slice(index, index + 1)
        wrong[index] = not _holds_nearest_codes(some_matrices(matrices, matrix), source[matrix])
    return wrong


class _Regions:
    """The tests of whole regions: each tile that has a scale of its own, or else each matrix.

    A test returns, for each matrix, whether any of its regions fails.
    """

    def __init__(self, matrices: Matrices, runs: Runs) -> None:
        _, height, width = matrices.shape
        if isinstance(matrices, QuantizedTensor) and has_tiles(matrices.coding):
            height, width = matrices.coding.block
        self._runs = runs
        self._holds_integers = holds_integers(matrices)
        self._height = height
        self._runs_across = math.ceil(width / runs.length)
        self._underflow = self._totals(runs.underflow) + 1e-18

    def too_far(self) -> Tensor:
        runs = self._runs
        allowed = MOST_ERROR[runs.bits] ** 2 * self._totals(runs.energy) + self._underflow
        return (self._totals(runs.error) > allowed).flatten(1).any(1)

    def mis_scaled(self) -> Tensor:
        """One outlier's rounding error looks like a wrong scale, so the drift must show without the outliers too."""
        runs = self._runs
        outliers = runs.energy > _OUTLIER_ENERGY * runs.energy.mean((1, 2), keepdim=True)
        rest_drifts = self._drifts(runs.drift.masked_fill(outliers, 0), runs.energy.masked_fill(outliers, 0))
        return self._drifts(runs.drift, runs.energy) & rest_drifts

    def _drifts(self, drift: Tensor, energy: Tensor) -> Tensor:
        total_drift = self._totals(drift)
        # The underflow of integers is large enough to hide a wrong scale, but rounding to zero can only shrink weights.
        underflow = self._underflow.where(total_drift < 0, 1e-18) if self._holds_integers else self._underflow
        allowed = _MOST_DRIFT[self._runs.bits] * self._totals(energy) + underflow
        return (total_drift.abs() > allowed).flatten(1).any(1)

    def _totals(self, by_run: Tensor) -> Tensor:
        return block_sums(by_run, self._height, self._runs_across)


def _has_wrong_run(matrices: Matrices, runs: Runs) -> Tensor:
    """For each matrix, whether a run exceeds the bound on its error and also stands out from the noise."""
    row_peaks = runs.peaks.amax(2, keepdim=True)
    beyond_bound = runs.underflow
    if not isinstance(matrices, QuantizedTensor):
        bound = MOST_ERROR[runs.bits]
    elif holds_integers(matrices):
        bound = _INTEGER_RUN_BOUND[runs.bits]
        # With only 16 steps to a whole row, GPTQ may move any weight of it about as far as clipping moves its peak.
        peaks = row_peaks if runs.bits == 4 and not has_local_scales(matrices.coding) else runs.peaks
        beyond_bound = _FITTED_MULTIPLE * runs.underflow + (_MOST_CLIPPING * peaks).square()
    else:
        bound = max(matrices.format.error_bound, _LEAST_RUN_BOUND)

    # Rounding noise varies by row with the size of the weights, and by column with GPTQ's updates.
    row_medians = runs.error.median(2, keepdim=True).values
    row_noise = torch.minimum(row_medians, runs.energy.mean(2, keepdim=True) * _MOST_NOISE_SHARE)
    column_medians = (runs.error / row_noise).nanmedian(1, keepdim=True).values
    column_noise = column_medians.nan_to_num(1.0).clamp(1, _MOST_COLUMN_NOISE)

    allowed = torch.maximum(bound**2 * runs.energy + beyond_bound, _NOISE_MULTIPLE * row_noise * column_noise)
    # GPTQ may move an outlier's own error into the rest of its row.
    allowed = allowed.clamp(min=(bound / 2 * row_peaks).square())
    allowed = allowed.clamp(min=runs.negligible)
    is_valid = (runs.error <= allowed) & runs.error.isfinite()
    return ~is_valid.flatten(1).all(1)


def _has_wrong_row(runs: Runs) -> Tensor:
    """For each matrix, whether a whole row is wrong. Its runs do not show that, since they are each other's noise."""
    allowed = _MOST_ROW_ERROR_SHARE * runs.energy + _FITTED_MULTIPLE * runs.underflow + runs.negligible
    return (runs.error.sum(2) > allowed.sum(2)).any(1)


def _is_shifted(matrices: QuantizedTensor, runs: Runs, shift: Tensor) -> Tensor:
    """For each matrix, whether many runs lie a whole step to one side of their source, as under wrong zero points.

    At 4 bits that is a relative error of about 0.3, which GPTQ reaches too, so the other limits let it pass.
    """
    mean_shift = shift.abs() / runs.length
    is_far = mean_shift > _LEAST_SHIFT * scales_by_run(matrices, runs.length).abs()
    is_most_of_error = runs.length * mean_shift.square() > runs.error / 2
    shifted = is_far & is_most_of_error & (mean_shift > _LEAST_LIVE_SHIFT)
    return shifted.float().mean((1, 2)) > _MOST_SHIFTED_SHARE


def _holds_nearest_codes(matrix: Matrices, source: Tensor) -> bool:
    """Whether this is plain rounding: under the stored scales, no code lies nearer to any weight than its own."""
    if not isinstance(matrix, QuantizedTensor):
        return False
    element = matrix.coding.element
    exact = source.double() / scales_by_run(matrix, 1)
    if matrix.zero_points is not None:
        exact += by_run(matrix, matrix.zero_points, 1)
    grid = element.byte_values(matrix.device).nan_to_num(0.0).unique().double()
    midpoints = (grid[1:] + grid[:-1]) / 2
    nearest = grid[torch.bucketize(exact.contiguous(), midpoints)]
    slack = 1e-5 * exact.abs()  # An encoder divides in float32, so a near tie may fall either way.
    return bool(((element.decode(matrix.codes) - exact).abs() <= (nearest - exact).abs() + slack).all())
