"""Rounds to 4 bits so as to keep a matrix's outputs, rather than its weights, given its inputs' second moments.

Block scales are searched under each input's weight. With feedback, as in GPTQ, each column's rounding error
also moves the columns that are still to come. All matrices of a stack advance together.
"""

import torch
from torch import Tensor

from moeconv.numerics.backends import torch_backend
from moeconv.numerics.elements import E2M1
from moeconv.numerics.formats import Format
from moeconv.numerics.quantize import global_scale_for
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor

_PANEL = 128  # columns whose feedback from all earlier ones is a single product


def round_with_hessian(weights: Tensor, moments: Tensor, fmt: Format, feedback: bool = True) -> QuantizedTensor:
    """`weights` is `[E, out, in]`, and `moments` is `[E, in, in]` and positive definite."""
    count, _, columns = weights.shape
    width, rounding = fmt.coding.block[1], Rounding.for_format(fmt)
    global_scale = global_scale_for(weights.abs().amax((1, 2)).float(), fmt, rounding)
    outer = weights.new_ones(count, 1, dtype=torch.float32) if global_scale is None else global_scale[:, None]

    order = _order(moments.diagonal(dim1=1, dim2=2), width)
    each = torch.arange(count, device=weights.device)[:, None]
    carry, importance = _factor(moments[each[..., None], order[..., None], order[:, None]], feedback)
    source = weights.float().mT[each, order]  # a column is now a contiguous row
    errors, codes, scales = torch.empty_like(source), torch.empty_like(source), []
    for start in range(0, columns, width):
        panel, block = start - start % _PANEL, slice(start, start + width)
        if start == panel:
            span = slice(panel, panel + _PANEL)
            targets = torch.baddbmm(source[:, span], carry[:, span, :panel], errors[:, :panel])
        wanted = torch.baddbmm(
            targets[:, start - panel :][:, :width], carry[:, block, panel:start], errors[:, panel:start]
        )
        scale, step = _best_scales(wanted, importance[:, block, None], fmt, outer)
        scales.append(scale)
        for at in range(start, start + width):
            value = torch.baddbmm(wanted[:, at - start, None], carry[:, at, None, start:at], errors[:, start:at])[:, 0]
            codes[:, at] = _nearest(value.div_(step))
            errors[:, at] = torch.addcmul(source[:, at], codes[:, at], step, value=-1)

    codes = codes[each, order.argsort(1)].mT
    block_order = (order[:, ::width] // width).argsort(1)
    stacked = torch.stack(scales, 1)
    block_scales = stacked.view(torch.uint8)[each, block_order].mT.contiguous().view(stacked.dtype)
    return QuantizedTensor(fmt, _packed(codes), block_scales, global_scale)


def _order(energy: Tensor, width: int) -> Tensor:
    """The columns that matter most go first, as far as whole blocks allow."""
    blocks = energy.unflatten(1, (-1, width))
    within = (
        blocks.argsort(dim=2, descending=True, stable=True)
        + torch.arange(0, energy.shape[1], width, device=energy.device)[:, None]
    )
    across = blocks.sum(2).argsort(dim=1, descending=True, stable=True)
    return within.gather(1, across[..., None].expand_as(within)).flatten(1)


def _factor(moments: Tensor, feedback: bool) -> tuple[Tensor, Tensor]:
    """How much of column j's error column i takes, at `[i, j]`; and what an error left in each column costs."""
    if not feedback:
        return torch.zeros_like(moments), moments.diagonal(dim1=1, dim2=2)
    upper = torch.linalg.cholesky(moments.flip(1, 2)).flip(1, 2)
    pivots = upper.diagonal(dim1=1, dim2=2)
    return (upper / pivots[:, None]).mT.contiguous(), pivots.square()


def _best_scales(values: Tensor, importance: Tensor, fmt: Format, outer: Tensor) -> tuple[Tensor, Tensor]:
    """For blocks `[E, width, out]`: each one's scale as stored, and as a multiplier."""
    assert fmt.search is not None
    magnitudes = values.abs()
    start = torch_backend.absmax_scales(magnitudes.amax(1), fmt.coding, Rounding(), outer)
    candidates, steps = torch_backend.search_candidates(start, fmt.coding, fmt.search, outer)
    losses = []
    for step in steps:
        scaled = magnitudes / step[:, None]
        losses.append((importance.mT @ (_nearest(scaled) - scaled).square_())[:, 0] * (step / steps[0]).square())
    best = torch.stack(losses).argmin(0, keepdim=True)
    return candidates.gather(0, best)[0].view(start.dtype), steps.gather(0, best)[0]


def _nearest(values: Tensor) -> Tensor:
    """The nearest E2M1 value. Adding a float whose last place is one step makes the hardware round."""
    clamped = values.clamp(-E2M1.largest, E2M1.largest)
    shifter = (clamped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return clamped.add_(shifter).sub_(shifter)


def _packed(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    nibbles = (torch.minimum(2 * magnitudes, magnitudes + 2).clamp_(max=7) + 8 * (values < 0)).to(torch.uint8)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()
