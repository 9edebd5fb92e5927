"""Whether decoded weights agree with their source, however they were rounded."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.deviation import run_length
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dense, piece_size, some_matrices

# By a code's bits: the most relative error of a whole matrix, and how far its overall scale may drift.
# Error feedback, as in GPTQ, moves weights two or three times as far as plain rounding does.
_MATRIX_LIMITS = {4: (0.45, 0.1), 8: (0.2, 0.04), 16: (0.01, 0.01)}
_LEAST_BLOCK_BOUND = 0.2  # leaves room for methods that clip
_NOISE_MULTIPLE = 16.0  # of a block's expected squared error


def disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    """Per matrix: whether it, or any one block of it, is further from the source than rounding explains."""
    step, verdicts = piece_size(matrices), []
    for start in range(0, len(source), step):
        verdicts.append(
            _disagreeing(some_matrices(matrices, slice(start, start + step)), source[start : start + step].float())
        )
    return torch.cat(verdicts).cpu()


def _disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    fmt = matrices.format if isinstance(matrices, QuantizedTensor) else None
    most_error, most_drift = _MATRIX_LIMITS[fmt.coding.element.bits if fmt else 16]
    bound, run = (max(fmt.error_bound, _LEAST_BLOCK_BOUND), run_length(fmt.coding)) if fmt else (most_error, 32)
    miss = dense(matrices).float() - source
    error, energy, drift = (block_sums(each, 1, run) for each in (miss.square(), source.square(), miss * source))
    peaks = source.abs().amax(2, keepdim=True)

    # Rounding noise varies by row with the weights' size, and by column with error feedback.
    by_row = torch.minimum(error.median(2, keepdim=True).values, energy.mean(2, keepdim=True) * 0.09)
    by_column = (error / by_row).nanmedian(1, keepdim=True).values.nan_to_num(1.0).clamp(1, 4)
    allowed = torch.maximum(bound**2 * energy, _NOISE_MULTIPLE * by_row * by_column)
    # An outlier's own error may be fed into its row, and weights far below a matrix's largest may vanish.
    allowed = allowed.clamp(min=(bound / 2 * peaks).square()).clamp(
        min=(1e-3 * peaks.amax(1, keepdim=True)).square() + 1e-22
    )
    wrong = ~(error <= allowed).flatten(1).all(1)

    height, width = (
        fmt.coding.block if fmt and fmt.coding.scale_type == "f32" and fmt.coding.block[1] else source.shape[1:]
    )
    error, energy, drift = (block_sums(each, height, -(-width // run)) for each in (error, energy, drift))
    too_far = (error > most_error**2 * energy + 1e-18) | (drift.abs() > most_drift * energy + 1e-18)
    return wrong | too_far.flatten(1).any(1)


def block_sums(values: Tensor, height: int, width: int) -> Tensor:
    if values.shape[1] % height or values.shape[2] % width:
        values = pad(values, (0, -values.shape[2] % width, 0, -values.shape[1] % height))
    return values.unflatten(2, (-1, width)).sum(3).unflatten(1, (-1, height)).sum(2)
