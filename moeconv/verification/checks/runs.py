"""Errors run by run along each row, and how much of them a format's limited range explains."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.deviation import run_length
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize

# Trained weights lie between 0.002 and 0.1. Weight decay leaves unused ones far below this, and those may be lost.
LIVE_RMS = 1e-4
# By a code's bits: the most relative error of a whole matrix.
# Error feedback, as in GPTQ, moves weights two or three times as far as plain rounding does.
MOST_ERROR = {4: 0.45, 8: 0.2, 16: 0.01}
_LEAST_NORMAL_E4M3 = 2.0**-6
_LARGEST_FLOAT32_SQUARED = 1e15  # beyond this, a matrix's sum of squares needs float64


@dataclass(frozen=True)
class Runs:
    """Sums over each run of weights, as `[E, rows, runs]`."""

    length: int
    bits: int  # of a code
    error: Tensor  # squared
    energy: Tensor  # the source's squares
    drift: Tensor  # the error times the source
    underflow: Tensor  # the squared error that comes of rounding weights which are too small for their scale
    row_peaks: Tensor  # [E, rows, 1]: the source's largest magnitudes

    @classmethod
    def of(cls, matrices: Matrices, source: Tensor) -> "Runs":
        source = source.float()
        row_peaks = source.abs().amax(2, keepdim=True)
        if row_peaks.max() > _LARGEST_FLOAT32_SQUARED:
            source, row_peaks = source.double(), row_peaks.double()
        difference = dequantize(matrices).float() - source
        if isinstance(matrices, QuantizedTensor):
            length, bits = run_length(matrices.coding), matrices.coding.element.bits
            underflow = length * _half_steps(matrices, length).to(source.dtype).square()
        else:
            length, bits, underflow = 32, 16, source.new_zeros(1, 1, 1)
        error, energy, drift = (
            block_sums(terms, 1, length) for terms in (difference.square(), source.square(), difference * source)
        )
        return cls(length, bits, error, energy, drift, underflow.expand_as(error), row_peaks)

    @property
    def negligible(self) -> Tensor:
        """The squared error that a run may have, whatever its own size: it underflows, or the matrix dwarfs it."""
        return self.underflow + (1e-3 * self.row_peaks.amax(1, keepdim=True)).square() + 1e-22

    def lost_share(self) -> Tensor:
        """Per matrix: of the runs that are not dead, the share whose error is ruinous to them and yet `negligible`."""
        live = self.energy >= self.length * LIVE_RMS**2
        ruinous = MOST_ERROR[self.bits] ** 2 * self.energy
        lost = live & (self.error > ruinous) & (self.error <= ruinous + self.negligible)
        return lost.sum((1, 2)) / live.sum((1, 2)).clamp(min=1)

    def flushed(self) -> Tensor:
        """Per matrix: whether most of it is lost beside an outlier."""
        return self.lost_share() > 0.5


def block_sums(values: Tensor, height: int, width: int) -> Tensor:
    if values.shape[1] % height or values.shape[2] % width:
        values = pad(values, (0, -values.shape[2] % width, 0, -values.shape[1] % height))
    return values.unflatten(2, (-1, width)).sum(3).unflatten(1, (-1, height)).sum(2)


def spread_scales(matrices: QuantizedTensor, length: int) -> Tensor:
    """The whole scale over each `length` weights of each row."""
    _, rows, columns = matrices.shape
    height, width = matrices.coding.block_of(rows, columns)
    row_blocks = torch.arange(rows, device=matrices.device) // height
    column_blocks = torch.arange(0, columns, length, device=matrices.device) // width
    return matrices.multipliers()[:, row_blocks][:, :, column_blocks]


def _half_steps(matrices: QuantizedTensor, length: int) -> Tensor:
    """For each run, half of the smallest magnitude that it can hold."""
    element = matrices.coding.element
    half_step = 2.0 ** (element.min_exponent - element.mantissa_bits - 1)
    if element.bits == 8:
        return half_step * spread_scales(matrices, length)
    # At 4 bits, half a step of the run's own scale is ordinary rounding. Only the end of the scales' range is not.
    if matrices.global_scale is None:
        return torch.zeros(1, 1, 1, device=matrices.device)
    return half_step * _LEAST_NORMAL_E4M3 * matrices.global_scale.view(-1, 1, 1)
