"""Whether decoded weights agree with their source, however they were rounded."""

import math

import torch
from torch import Tensor

from moeconv.numerics.tensor import Matrices, QuantizedTensor, byte_values, look_up, piece_size, some_matrices
from moeconv.verification.checks.runs import MOST_ERROR, Runs, block_sums, spread_scales

_MOST_DRIFT = {4: 0.1, 8: 0.04, 16: 0.01}  # of a matrix's overall scale, by a code's bits
_LEAST_BLOCK_BOUND = 0.2  # leaves room for methods that clip
_NOISE_MULTIPLE = 16.0  # of a block's expected squared error
_DOMINANT = 64.0  # times the mean energy: a run that holds an outlier


def disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    """Per matrix: whether it, or any one block of it, is further from the source than rounding explains."""
    step, verdicts = piece_size(matrices), []
    for start in range(0, len(source), step):
        piece = slice(start, start + step)
        verdicts.append(_disagreeing(some_matrices(matrices, piece), source[piece]))
    return torch.cat(verdicts).cpu()


def _disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    runs = Runs.of(matrices, source)
    bound, (height, width) = MOST_ERROR[runs.bits], source.shape[1:]
    if isinstance(matrices, QuantizedTensor):
        bound = max(matrices.format.error_bound, _LEAST_BLOCK_BOUND)
        if matrices.coding.scale_type == "f32" and matrices.coding.block[1]:
            height, width = matrices.coding.block

    def totals(by_run: Tensor) -> Tensor:
        """Over each tile that has a float scale of its own, or else over each matrix."""
        return block_sums(by_run, height, math.ceil(width / runs.length))

    underflow = totals(runs.underflow) + 1e-18
    too_far = totals(runs.error) > MOST_ERROR[runs.bits] ** 2 * totals(runs.energy) + underflow
    wrong = _has_wrong_run(runs, bound) | runs.flushed() | too_far.flatten(1).any(1)

    def drifts(drift: Tensor, energy: Tensor) -> Tensor:
        return (totals(drift).abs() > _MOST_DRIFT[runs.bits] * totals(energy) + underflow).flatten(1).any(1)

    # Rounding errors cancel only among many unlike weights. One outlier's error, or one value's, is no wrong scale.
    dominant = runs.energy > _DOMINANT * runs.energy.mean((1, 2), keepdim=True)
    bulk_drifts = drifts(runs.drift.masked_fill(dominant, 0), runs.energy.masked_fill(dominant, 0))
    for index in (drifts(runs.drift, runs.energy) & bulk_drifts & ~wrong).nonzero().flatten().tolist():
        one = slice(index, index + 1)
        wrong[index] = not _holds_nearest_codes(some_matrices(matrices, one), source[one])
    return wrong


def _has_wrong_run(runs: Runs, bound: float) -> Tensor:
    # Rounding noise varies by row with the weights' size, and by column with error feedback.
    by_row = torch.minimum(runs.error.median(2, keepdim=True).values, runs.energy.mean(2, keepdim=True) * 0.09)
    by_column = (runs.error / by_row).nanmedian(1, keepdim=True).values.nan_to_num(1.0).clamp(1, 4)
    allowed = torch.maximum(bound**2 * runs.energy + runs.underflow, _NOISE_MULTIPLE * by_row * by_column)
    # An outlier's own error may be fed into its row.
    allowed = allowed.clamp(min=(bound / 2 * runs.row_peaks).square()).clamp(min=runs.negligible)
    return ~((runs.error <= allowed) & runs.error.isfinite()).flatten(1).all(1)


def _holds_nearest_codes(matrix: Matrices, source: Tensor) -> bool:
    """Whether this is plain rounding: under the stored scales, no code lies nearer to any weight than its own."""
    if not isinstance(matrix, QuantizedTensor):
        return False
    wanted = source.double() / spread_scales(matrix, 1)
    grid = byte_values(matrix.coding.element_type, matrix.device).nan_to_num(0.0).unique().double()
    nearest = grid[torch.bucketize(wanted.contiguous(), (grid[1:] + grid[:-1]) / 2)]
    stored = look_up(matrix.coding.element_type, matrix.codes)
    slack = 1e-5 * wanted.abs()  # an encoder divides in float32, so a near tie may fall either way
    return bool(((stored - wanted).abs() <= (nearest - wanted).abs() + slack).all())
