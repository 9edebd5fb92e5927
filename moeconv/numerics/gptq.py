"""Rounds a matrix so as to keep its outputs, rather than its weights, given the Hessian of its inputs.

Block scales are searched with each column weighted by its importance. With the GPTQ update, each column's rounding
error also moves the columns that are still to come. All matrices of a stack advance together.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.numerics.backends.torch_backend import pick_candidates
from moeconv.numerics.elements import Element
from moeconv.numerics.formats import Format
from moeconv.numerics.quantize import global_scale_for
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import ScaleType
from moeconv.numerics.tensor import QuantizedTensor, as_integers

# A panel of at least this many columns takes the errors of all earlier panels in a single product.
_PANEL_COLUMNS = 128
# Likewise for a stretch of a wide block, so that no single column has to read the errors of many.
_STRETCH_COLUMNS = 32


@dataclass(frozen=True)
class _ScaleSearch:
    """Finds the scales of one block of columns at a time."""

    element: Element
    scale_type: ScaleType
    offsets: tuple[int, ...]
    global_scale: Tensor  # [E, 1]; ones if the format has none

    def best_scales(self, values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales of the blocks `[E, width, out]`, under the importance `[E, width]` of their columns.

        Both results are `[E, out]`: the scales as they are stored, and their values times the global scale.
        """
        absmax_scales = self.scale_type.absmax(values.abs().amax(1), self.element, self.global_scale)
        candidates = self.scale_type.candidates(absmax_scales, self.offsets)
        divisors = self.scale_type.divisors(candidates) * self.global_scale
        losses = []
        for divisor in divisors:
            scaled = values / divisor[:, None]
            squared_errors = (self.element.round(scaled) - scaled).square_()
            # Losses are in units of the first candidate, so that tiny weights do not underflow when squared.
            losses.append((importance[..., None].mT @ squared_errors)[:, 0] * (divisor / divisors[0]).square())
        best = torch.stack(losses).argmin(0)
        return pick_candidates(candidates, best), pick_candidates(divisors, best)


def round_with_hessian(
    weights: Tensor,
    hessians: Tensor,
    fmt: Format,
    update: bool = True,
) -> QuantizedTensor:
    """Quantize `weights[E, out, in]` so that the outputs change least.

    `hessians` is `[E, in, in]` and positive definite: the second moments of each matrix's inputs. Without `update`,
    only their diagonals are used, to weight the search for scales.
    """
    count, rows, columns = weights.shape
    coding = fmt.coding
    height, width = coding.block_of(rows, columns)
    if coding.scale is None or height != 1 or columns % width:
        raise MoeconvError(f"GPTQ needs rows of whole blocks, which {fmt.name} does not give. Use --rounding absmax.")

    global_scale = global_scale_for(weights.abs().amax((1, 2)).float(), fmt, Rounding.for_format(fmt))
    search = _ScaleSearch(
        element=coding.element,
        scale_type=coding.scale,
        offsets=fmt.search.offsets if fmt.search else (0,),
        global_scale=weights.new_ones(count, 1, dtype=torch.float32) if global_scale is None else global_scale[:, None],
    )

    order = _column_order(hessians.diagonal(dim1=1, dim2=2), width)
    matrices = torch.arange(count, device=weights.device)[:, None]
    carry, importance = _factor(hessians[matrices[..., None], order[..., None], order[:, None]], update)
    rounded, scales = _round_columns(weights.float().mT[matrices, order], carry, importance, search, width)

    rounded = rounded[matrices, order.argsort(1)].mT
    block_order = (order[:, ::width] // width).argsort(1)
    block_scales = as_integers(scales)[matrices, block_order].mT.contiguous().view(scales.dtype)
    codes = coding.element.pack(coding.element.encode(rounded, 1.0))
    return QuantizedTensor(fmt, codes, block_scales, global_scale)


def _round_columns(
    source: Tensor, carry: Tensor, importance: Tensor, search: _ScaleSearch, width: int
) -> tuple[Tensor, Tensor]:
    """Round the columns in turn. `source` is `[E, in, out]`, so that each column is contiguous.

    Returns the codes' values `[E, in, out]`, and the stored scales `[E, in / width, out]`.
    """
    columns = source.shape[1]
    panel_width = math.ceil(_PANEL_COLUMNS / width) * width
    errors = torch.empty_like(source)
    rounded = torch.empty_like(source)
    scales = []

    def with_errors(targets: Tensor, taking: slice, giving: slice) -> Tensor:
        """Add to the targets of the columns `taking` their shares of the errors of the columns `giving`."""
        return torch.baddbmm(targets, carry[:, taking, giving], errors[:, giving])

    def round_block(block_targets: Tensor, block_start: int, divisors: Tensor) -> None:
        for index, stretch_targets in enumerate(block_targets.split(_STRETCH_COLUMNS, 1)):
            start = block_start + index * _STRETCH_COLUMNS
            stretch = slice(start, start + stretch_targets.shape[1])
            stretch_targets = with_errors(stretch_targets, stretch, slice(block_start, start))
            for column, targets in enumerate(stretch_targets.split(1, 1), start):
                targets = with_errors(targets, slice(column, column + 1), slice(start, column))[:, 0]
                rounded[:, column] = search.element.round(targets.div_(divisors))
                errors[:, column] = torch.addcmul(source[:, column], rounded[:, column], divisors, value=-1)

    for panel_start in range(0, columns, panel_width):
        panel = slice(panel_start, panel_start + panel_width)
        panel_targets = with_errors(source[:, panel], panel, slice(0, panel_start))
        for index, block_targets in enumerate(panel_targets.split(width, 1)):
            block_start = panel_start + index * width
            block = slice(block_start, block_start + width)
            block_targets = with_errors(block_targets, block, slice(panel_start, block_start))
            stored_scales, divisors = search.best_scales(block_targets, importance[:, block])
            scales.append(stored_scales)
            round_block(block_targets, block_start, divisors)
    return rounded, torch.stack(scales, 1)


def _column_order(energy: Tensor, width: int) -> Tensor:
    """Return `[E, in]` indices that put the columns with the most energy first, as far as whole blocks allow."""
    blocks = energy.unflatten(1, (-1, width))
    block_starts = torch.arange(0, energy.shape[1], width, device=energy.device)
    within_blocks = blocks.argsort(dim=2, descending=True, stable=True) + block_starts[:, None]
    block_order = blocks.sum(2).argsort(dim=1, descending=True, stable=True)
    return within_blocks.gather(1, block_order[..., None].expand_as(within_blocks)).flatten(1)


def _factor(hessians: Tensor, update: bool) -> tuple[Tensor, Tensor]:
    """Return the carry `[E, in, in]` and the importance `[E, in]`.

    The carry at `[i, j]` is the share of column j's error that column i takes. A column's importance is the cost of
    a squared error that is left in it.
    """
    if not update:
        return torch.zeros_like(hessians), hessians.diagonal(dim1=1, dim2=2)
    upper = torch.linalg.cholesky(hessians.flip(1, 2)).flip(1, 2)
    pivots = upper.diagonal(dim1=1, dim2=2)
    return (upper / pivots[:, None]).mT.contiguous(), pivots.square()
