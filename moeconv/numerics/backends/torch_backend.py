"""The readable definition of every format's bytes. The compiled back ends must match it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.deviation import Deviation, run_length
from moeconv.numerics.elements import E2M1, E4M3
from moeconv.numerics.formats import Coding, Search
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import (
    E4M3_MAX,
    E4M3_MIN_NORMAL,
    E8M0_BIAS,
    E8M0_MAX,
    MIN_FLOAT_SCALE,
)
from moeconv.numerics.tensor import QuantizedTensor

DEVICES = ("cpu", "cuda")
CAN_SEARCH = True
_E2M1_GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def amax(weights: Tensor) -> Tensor:
    return weights.abs().amax((1, 2)).float()


def encode(
    weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    ones = torch.ones(len(weights), device=weights.device, dtype=torch.float32)
    outer = ones if global_scale is None else global_scale
    # A matrix at a time, because the temporaries are many times its size.
    encoded = [_encode(matrix, coding, rounding, scale) for matrix, scale in zip(weights, outer, strict=True)]
    codes, scales = (torch.stack(part) for part in zip(*encoded, strict=True))
    return codes, scales if coding.scale_type else None


def measure(weights: Tensor, quantized: QuantizedTensor) -> Deviation:
    run, parts = run_length(quantized.coding), []
    for index, matrix in enumerate(weights):
        source = matrix.float()
        decoded = quantized.map(lambda part: part[index, None]).decode()[0]  # noqa: B023
        error, energy = (_blocks(x.square(), 1, run).sum(-1) for x in (decoded - source, source))
        excess = (error - quantized.format.error_bound**2 * energy).max().clamp(min=0)
        parts.append(torch.stack([error.sum(), energy.sum(), excess, source.abs().max()]))
    return Deviation.of_parts(torch.stack(parts)[:, None])


def _encode(matrix: Tensor, coding: Coding, rounding: Rounding, outer: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.shape
    height, width = coding.block_of(rows, columns)
    blocks = _blocks(matrix.float(), height, width)
    scales = absmax_scales(blocks.abs().amax(-1), coding, rounding, outer)
    if rounding.search:
        scales = _search(blocks.abs(), scales, coding, rounding.search, outer)
    scaled = blocks / (_scale_values(scales, coding) * outer)[..., None]
    if coding.element == E4M3:
        codes = scaled.clamp(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn)
    else:
        codes = (_nearest_e2m1(scaled.abs()) + 8 * (blocks < 0)).to(torch.uint8)
    codes = codes.unflatten(-1, (height, width)).transpose(1, 2).flatten(2).flatten(0, 1)[:rows, :columns]
    return (codes if coding.element == E4M3 else codes[:, 0::2] | codes[:, 1::2] << 4), scales


def _blocks(matrix: Tensor, height: int, width: int) -> Tensor:
    """`[block rows, block columns, weights]`, with zeros filling the edge blocks."""
    padded = pad(matrix, (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)


def absmax_scales(block_amax: Tensor, coding: Coding, rounding: Rounding, outer: Tensor) -> Tensor:
    largest = outer.new_tensor(coding.element.largest)
    if coding.scale_type == "e8m0":
        exponent = _ceil_log2(block_amax.double() / largest)
        return torch.where(block_amax == 0, 0, exponent + E8M0_BIAS).clamp(0, E8M0_MAX).to(torch.uint8)
    if coding.scale_type == "e4m3":
        wanted = block_amax / (largest * outer)
        return torch.where(wanted == 0, 1.0, wanted).clamp(2**-9, E4M3.largest).to(torch.float8_e4m3fn)
    if coding.scale_type == "f32":
        scales = (block_amax / largest).clamp(min=MIN_FLOAT_SCALE)
        scales = _power_of_two(_ceil_log2(scales)) if rounding.power_of_two else scales
        return torch.where(block_amax == 0, 1.0, scales)
    return torch.ones_like(block_amax)


def _ceil_log2(values: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(values)
    return exponent - (fraction == 0.5).int()


def _power_of_two(exponent: Tensor) -> Tensor:
    """Built as a double's bits, since `exp2` is not exact on every device."""
    return ((exponent.long() + 1023) << 52).view(torch.float64).float()


def _scale_values(scales: Tensor, coding: Coding) -> Tensor:
    return _power_of_two(scales.int() - E8M0_BIAS) if coding.scale_type == "e8m0" else scales.float()


def _nearest_e2m1(magnitudes: Tensor) -> Tensor:
    """The index of the nearest grid value; a tie goes to the even index."""
    grid = magnitudes.new_tensor(_E2M1_GRID)
    midpoints = (grid[1:] + grid[:-1]) / 2
    magnitudes = magnitudes.clamp(max=E2M1.largest).contiguous()
    lower, upper = (torch.bucketize(magnitudes, midpoints, right=right) for right in (False, True))
    return torch.where(lower % 2 == 0, lower, upper)


def search_candidates(start: Tensor, coding: Coding, search: Search, outer: Tensor) -> tuple[Tensor, Tensor]:
    """On a new first axis, the scales to try around the absmax ones: as bytes, and as whole multipliers."""
    lowest, highest = (E4M3_MIN_NORMAL, E4M3_MAX) if coding.scale_type == "e4m3" else (0, E8M0_MAX)
    first = start.view(torch.uint8).int().clamp(lowest, highest)
    candidates = torch.stack([(first + offset).clamp(lowest, highest) for offset in search.offsets]).byte()
    return candidates, _scale_values(candidates.view(start.dtype), coding) * outer


def _search(magnitudes: Tensor, start: Tensor, coding: Coding, search: Search, outer: Tensor) -> Tensor:
    """For each block, the candidate scale with the least squared error."""
    candidates, steps = search_candidates(start, coding, search, outer)
    errors = []
    for step in steps:
        scaled = magnitudes * step.reciprocal()[..., None]
        miss = scaled - scaled.new_tensor(_E2M1_GRID)[_nearest_e2m1(scaled)]
        # In units of the first candidate, so that tiny weights do not underflow when squared.
        errors.append(_pairwise_sum(miss * miss) * (step * steps[0].reciprocal()).square())
    return candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0].view(start.dtype)


def _pairwise_sum(values: Tensor) -> Tensor:
    """A fixed order of additions, so that near ties fall the same way on every back end."""
    while values.shape[-1] > 1:
        values = values[..., 0::2] + values[..., 1::2]
    return values[..., 0]
