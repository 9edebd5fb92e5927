"""Measures errors run by run, and how much of them a format's limited range explains.

A run is a short stretch of one row: a block of the format, or 32 weights where its blocks are larger than that.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.deviation import in_runs, run_length, step_allowance
from moeconv.numerics.elements import Integer
from moeconv.numerics.formats import Coding
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize

# Trained weights lie between 0.002 and 0.1. Weight decay leaves unused ones far below this, and those may be lost.
LIVE_RMS = 1e-4
# The largest relative error that a whole matrix may have, by the bits of a code. GPTQ's updates move weights two or
# three times as far as plain rounding does.
MOST_ERROR = {4: 0.45, 8: 0.2, 16: 0.01}

_UNQUANTIZED_RUN_LENGTH = 32
_UNQUANTIZED_BITS = 16
_LEAST_NORMAL_E4M3 = 2.0**-6
_LEAST_INTEGER_STEP = 1e-5  # AutoRound raises smaller scales to this, which float16 can still hold.
_LARGEST_IN_FLOAT32 = 1e15  # With a larger weight, a matrix's sum of squares needs float64.
_NEGLIGIBLE_BESIDE_PEAK = 1e-3


@dataclass(frozen=True)
class Runs:
    """Sums over each run of weights. Unless it is noted, a tensor is `[matrices, rows, runs]`."""

    length: int  # The number of weights in a run.
    bits: int  # The size of a code.
    ruinous: float  # The relative error beyond which a run is ruined.
    error: Tensor  # The squared error.
    energy: Tensor  # The squared source.
    drift: Tensor  # The error times the source. It adds up under a wrong scale, and cancels under rounding.
    # The squared error that is to be expected where weights are too small for their scale. Integers have even steps, so
    # for them this is all that plain rounding can cause.
    underflow: Tensor
    peaks: Tensor  # The source's largest magnitude.
    shift: Tensor | None  # For integers, the sum of the errors. A wrong zero point moves a whole run one way.

    @classmethod
    def of(cls, matrices: Matrices, source: Tensor) -> "Runs":
        """Compares a stack `[matrices, out, in]` with its source of the same shape."""
        length = run_length(matrices.coding) if isinstance(matrices, QuantizedTensor) else _UNQUANTIZED_RUN_LENGTH
        source = source.float()
        peaks = in_runs(source.abs(), length).amax(3)
        if peaks.max() > _LARGEST_IN_FLOAT32:
            source = source.double()
            peaks = peaks.double()

        if isinstance(matrices, QuantizedTensor):
            bits = matrices.coding.element.bits
            ruinous = MOST_ERROR[bits]
            if has_local_scales(matrices.coding):
                ruinous = max(ruinous, matrices.format.error_bound)
            underflow = _underflow(matrices, source, length)
        else:
            bits = _UNQUANTIZED_BITS
            ruinous = MOST_ERROR[bits]
            underflow = source.new_zeros(1, 1, 1)

        difference = dequantize(matrices).float() - source
        error = block_sums(difference.square(), 1, length)
        return cls(
            length=length,
            bits=bits,
            ruinous=ruinous,
            error=error,
            energy=block_sums(source.square(), 1, length),
            drift=block_sums(difference * source, 1, length),
            underflow=underflow.expand_as(error),
            peaks=peaks,
            shift=block_sums(difference, 1, length) if holds_integers(matrices) else None,
        )

    @property
    def negligible(self) -> Tensor:
        """The squared error that a run may have whatever its size, because it underflows or the matrix dwarfs it."""
        matrix_peaks = self.peaks.amax((1, 2), keepdim=True)
        return self.underflow + (_NEGLIGIBLE_BESIDE_PEAK * matrix_peaks).square() + 1e-22

    def lost_share(self) -> Tensor:
        """For each matrix, the share of its live runs that are ruined by an error which counts as `negligible`."""
        live = self.energy >= self.length * LIVE_RMS**2
        ruinous_error = self.ruinous**2 * self.energy
        lost = live & (self.error > ruinous_error) & (self.error <= ruinous_error + self.negligible)
        return lost.sum((1, 2)) / live.sum((1, 2)).clamp(min=1)

    def flushed(self) -> Tensor:
        """For each matrix, whether most of it has rounded to zero under the scale that an outlier set."""
        return self.lost_share() > 0.5


def has_tiles(coding: Coding) -> bool:
    """Whether a block spans several rows, as in the 128 x 128 tiles of fp8-block."""
    return bool(coding.block) and coding.block[0] > 1


def has_local_scales(coding: Coding) -> bool:
    """Whether every scale covers only a part of one row, so that an outlier can harm nothing beyond its block."""
    if coding.global_scale or not coding.block:
        return False
    height, width = coding.block
    return height == 1 and width > 0


def holds_integers(matrices: Matrices) -> bool:
    return isinstance(matrices, QuantizedTensor) and isinstance(matrices.coding.element, Integer)


def true_indices(mask: Tensor) -> list[int]:
    """The places at which a 1-D mask is true."""
    return mask.nonzero().flatten().tolist()


def block_sums(values: Tensor, height: int, width: int) -> Tensor:
    """Sums `[matrices, rows, columns]` over blocks of this size. The blocks at the edges may be partial."""
    _, rows, columns = values.shape
    if rows % height or columns % width:
        padded_rows = math.ceil(rows / height) * height
        padded_columns = math.ceil(columns / width) * width
        values = pad(values, (0, padded_columns - columns, 0, padded_rows - rows))
    return values.unflatten(2, (-1, width)).sum(3).unflatten(1, (-1, height)).sum(2)


def scales_by_run(matrices: QuantizedTensor, length: int) -> Tensor:
    """The block scale times the global scale for each run of `length` weights, as `[matrices, rows, runs]`."""
    return by_run(matrices, matrices.multipliers(), length)


def by_run(matrices: QuantizedTensor, by_block: Tensor, length: int) -> Tensor:
    """Repeats each block's entry for each of its runs of `length` weights."""
    _, rows, columns = matrices.shape
    height, width = matrices.coding.block_of(rows, columns)
    row_blocks = torch.arange(rows, device=matrices.device) // height
    column_blocks = torch.arange(0, columns, length, device=matrices.device) // width
    return by_block[:, row_blocks][:, :, column_blocks]


def _underflow(matrices: QuantizedTensor, source: Tensor, length: int) -> Tensor:
    by_steps = step_allowance(source, matrices.coding)
    if by_steps is not None:
        return by_steps + length * (_LEAST_INTEGER_STEP / 2) ** 2
    return length * _underflow_error(matrices, length).to(source.dtype).square()


def _underflow_error(matrices: QuantizedTensor, length: int) -> Tensor:
    """For each run, the magnitude below which a weight may round to zero with no mistake behind it."""
    element = matrices.coding.element
    half_step = element.smallest / 2
    if element.bits == 8:
        return half_step * scales_by_run(matrices, length)
    # At 4 bits, half a step of the run's own scale is ordinary rounding, which the format's bound covers. What is left
    # is a run whose scale cannot get small enough, because it is at the end of its range under the global scale.
    if matrices.global_scale is None:
        return torch.zeros(1, 1, 1, device=matrices.device)
    return half_step * _LEAST_NORMAL_E4M3 * matrices.global_scale.view(-1, 1, 1)
