"""The readable definition of every coding's bytes. The compiled back ends must match it.

It asks a coding's element and scale type for all of their arithmetic, so a new one needs no change here.
"""

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.deviation import Deviation, run_length, step_allowance
from moeconv.numerics.elements import Element
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import ScaleType, ceil_log2, power_of_two
from moeconv.numerics.tensor import QuantizedTensor, as_integers


def amax(weights: Tensor) -> Tensor:
    return weights.abs().amax((1, 2)).float()


def encode(
    weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if global_scale is None:
        global_scale = torch.ones(len(weights), device=weights.device, dtype=torch.float32)
    _, rows, columns = weights.shape
    height, width = coding.block_of(rows, columns)
    element, scale_type = coding.element, coding.scale

    codes = []
    block_scales = []
    # This takes one matrix at a time, because the temporaries are many times its size.
    for matrix, matrix_scale in zip(weights, global_scale, strict=True):
        blocks = _to_blocks(matrix.float(), height, width)
        divisors = matrix_scale
        if scale_type is not None:
            stored = _choose_scales(blocks, element, scale_type, rounding, matrix_scale)
            block_scales.append(stored)
            divisors = scale_type.divisors(stored)[..., None] * matrix_scale
        unpacked = _from_blocks(element.encode(blocks, divisors), height, width)
        codes.append(element.pack(unpacked[:rows, :columns]))
    return torch.stack(codes), torch.stack(block_scales) if block_scales else None


def measure(weights: Tensor, quantized: QuantizedTensor) -> Deviation:
    run = run_length(quantized.coding)
    figures = []
    for index, matrix in enumerate(weights):
        source = matrix.float()
        decoded = quantized.map(itemgetter(slice(index, index + 1))).decode()[0]
        error = _to_blocks((decoded - source).square(), 1, run).sum(-1)
        energy = _to_blocks(source.square(), 1, run).sum(-1)
        allowed = quantized.format.error_bound**2 * energy
        by_steps = step_allowance(source, quantized.coding)
        if by_steps is not None:
            allowed = allowed.minimum(by_steps)
        excess = (error - allowed).max().clamp(min=0)
        figures.append(torch.stack([error.sum(), energy.sum(), excess, source.abs().max()]))
    return Deviation.of_parts(torch.stack(figures)[:, None])


def pick_candidates(candidates: Tensor, best: Tensor) -> Tensor:
    """Return, from `candidates[N, ...]`, the one that `best[...]` names for each block."""
    return as_integers(candidates).gather(0, best[None])[0].view(candidates.dtype)


def _to_blocks(matrix: Tensor, height: int, width: int) -> Tensor:
    """Return `[block rows, block columns, height * width]`, with zeros filling the blocks at the edges."""
    rows, columns = matrix.shape
    padded = pad(matrix, (0, -columns % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)


def _from_blocks(blocks: Tensor, height: int, width: int) -> Tensor:
    """Undo `_to_blocks`, except for its padding."""
    return blocks.unflatten(-1, (height, width)).transpose(1, 2).flatten(2).flatten(0, 1)


def _choose_scales(
    blocks: Tensor, element: Element, scale_type: ScaleType, rounding: Rounding, global_scale: Tensor
) -> Tensor:
    """Return each block's scale as it is stored."""
    scales = scale_type.absmax(blocks.abs().amax(-1), element, global_scale)
    if rounding.power_of_two:
        # A scale that is not finite stays so, because that is how callers notice a NaN in the weights.
        return torch.where(scales.isfinite(), power_of_two(ceil_log2(scales)), scales)
    if rounding.search is None:
        return scales

    candidates = scale_type.candidates(scales, rounding.search.offsets)
    divisors = scale_type.divisors(candidates) * global_scale
    losses = []
    for divisor in divisors:
        scaled = blocks * divisor.reciprocal()[..., None]
        errors = scaled - element.round(scaled)
        # Losses are in units of the first candidate, so that tiny weights do not underflow when squared.
        losses.append(_pairwise_sum(errors * errors) * (divisor * divisors[0].reciprocal()).square())
    return pick_candidates(candidates, torch.stack(losses).argmin(0))


def _pairwise_sum(values: Tensor) -> Tensor:
    """Sum the last axis in a fixed order, so that near ties fall the same way on every back end."""
    while values.shape[-1] > 1:
        if values.shape[-1] % 2:
            values = pad(values, (0, 1))
        values = values[..., 0::2] + values[..., 1::2]
    return values[..., 0]
