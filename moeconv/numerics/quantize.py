"""Quantizes stacks of matrices on any back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeconv.numerics.backends import Backend
from moeconv.numerics.formats import Format
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import MIN_GLOBAL_SCALE
from moeconv.numerics.tensor import QuantizedTensor


def quantize_together(
    stacks: Sequence[Tensor], fmt: Format, rounding: Rounding, backend: Backend
) -> list[QuantizedTensor]:
    """Quantize `[E, out, in]` stacks that an engine fuses, so that matrix e of each has one global scale."""
    global_scale = None
    if fmt.coding.global_scale:
        amax = backend.amax(stacks[0])
        for stack in stacks[1:]:
            amax = torch.maximum(amax, backend.amax(stack))
        global_scale = global_scale_for(amax, fmt, rounding)
    return [
        QuantizedTensor(fmt, *backend.encode(stack, fmt.coding, rounding, global_scale), global_scale)
        for stack in stacks
    ]


def global_scale_for(amax: Tensor, fmt: Format, rounding: Rounding) -> Tensor | None:
    if not fmt.coding.global_scale:
        return None
    divisor = (rounding.search and rounding.search.global_divisor) or fmt.coding.largest
    # On a GPU, torch divides by a Python number through its reciprocal, which rounds differently.
    scale = (amax / torch.full_like(amax, divisor)).clamp_(min=MIN_GLOBAL_SCALE)
    return scale.masked_fill_(amax == 0, 1.0)
