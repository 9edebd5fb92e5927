"""The traces that mistakes in packing integers leave in the values. Each test gives one answer for each matrix."""

from operator import itemgetter

import torch
from torch import Tensor

from moeconv.numerics.tensor import QuantizedTensor, piece_size
from moeconv.verification.checks import mistakes
from moeconv.verification.checks.runs import block_sums

_SAMPLED_ROWS = 128
# Bell-shaped codes have 2 to 3 times their energy once the offset has wrapped them around, and even ones the same.
_LEAST_ENERGY_RATIO = 1.5
_LEAST_DISTINCT_CODES = 12
_MOST_STANDARD_ERROR = 0.08  # of a mean that is to show one step
_LEAST_GROUPS = 128
_MOST_GROUPS = 0.75


def sample_of(stack: QuantizedTensor) -> QuantizedTensor:
    """The first rows, which are enough: such a mistake is in all of them."""
    return stack.rows(slice(_SAMPLED_ROWS)) or stack


def has_offset_twice(stack: QuantizedTensor) -> Tensor:
    """Weights crowd around zero. With the offset once too often or too seldom, their codes crowd at both ends."""
    element = stack.coding.element
    verdicts = []
    for codes, toggled in zip(stack.codes, mistakes.toggle_offset(stack).codes, strict=True):
        values = element.decode(codes)
        is_hollow = values.square().mean() > _LEAST_ENERGY_RATIO * element.decode(toggled).square().mean()
        # Weights of two or three values lie at the ends by right.
        verdicts.append(bool(is_hollow) and len(values.unique()) >= _LEAST_DISTINCT_CODES)
    return torch.tensor(verdicts, device=stack.device) | _has_offset_twice_in_zero_points(stack)


def is_one_step_off_centre(stack: QuantizedTensor) -> Tensor:
    """Weights have a mean near zero. Zero points that are off by one move it by exactly one step.

    A step of 8-bit codes is too small to tell from a true mean.
    """
    if stack.zero_points is None or stack.coding.element.bits > 4:
        return torch.zeros(len(stack.codes), dtype=torch.bool)
    steps = stack.unscaled().flatten(1)
    standard_error = steps.std(1) / steps.shape[1] ** 0.5
    is_one_step = (steps.mean(1).abs() - 1).abs() < 0.03 + 3 * standard_error
    in_each_group = _mostly_one_step(_group_means(stack, stack.unscaled()).flatten(1), within=1.0)
    return is_one_step & in_each_group & (standard_error < _MOST_STANDARD_ERROR)


def has_zero_points_of_other_rows(stack: QuantizedTensor) -> Tensor:
    """A zero point lies near the mean of its group's codes. Here they do so only in AWQ's order, or only out of it."""
    found = torch.zeros(len(stack.codes), dtype=torch.bool, device=stack.device)
    if stack.zero_points is None or stack.zero_points[0].numel() < _LEAST_GROUPS:
        return found
    imbalance = _imbalance(stack)
    for order in mistakes.AWQ_ORDERS:
        if reordered := mistakes.reorder_rows(stack, order, ("zero_points",)):
            found |= _imbalance(reordered) < imbalance / 2
    return found


def is_one_step_from(stack: QuantizedTensor, source: Tensor) -> Tensor:
    """Whether most groups lie one step above their source, or most below. At 8 bits the usual limits admit that."""
    verdicts = []
    matrices_at_once = piece_size(stack)
    for start in range(0, len(source), matrices_at_once):
        piece = slice(start, start + matrices_at_once)
        sample = sample_of(stack.map(itemgetter(piece)))
        difference = sample.decode() - source[piece, : sample.shape[1]]
        steps = (_group_means(sample, difference) / sample.multipliers()).flatten(1)
        verdicts.append(_mostly_one_step(steps, within=0.4))
    return torch.cat(verdicts)


def _has_offset_twice_in_zero_points(stack: QuantizedTensor) -> Tensor:
    """Its groups then lie far to both sides of zero. Those of weights that are all positive lie to one side."""
    toggled = mistakes.toggle_offsets(stack, ("zero_points",))
    if toggled is None:
        return torch.zeros(len(stack.codes), dtype=torch.bool, device=stack.device)
    imbalance = _imbalance(stack)
    is_on_both_sides = stack.unscaled().mean((1, 2)).square() < imbalance / 2
    return is_on_both_sides & (_imbalance(toggled) < imbalance / 16)


def _mostly_one_step(steps: Tensor, within: float) -> Tensor:
    """`steps` is `[matrices, groups]`."""
    above, below = (((steps - step).abs() < within).float().mean(1) for step in (1, -1))
    return torch.maximum(above, below) > _MOST_GROUPS


def _imbalance(stack: QuantizedTensor) -> Tensor:
    return _group_means(stack, stack.unscaled()).square().mean((1, 2))


def _group_means(stack: QuantizedTensor, values: Tensor) -> Tensor:
    height, width = stack.coding.block_of(*stack.shape[1:])
    return block_sums(values, height, width) / (height * width)
