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
    """Quantize `[E, out, in]` stacks that an engine fuses, so that an expert has the same global scale in each."""
    global_scale = None
    if fmt.coding.global_scale:
        amax = backend.amax(stacks[0])
        for stack in stacks[1:]:
            amax = torch.maximum(amax, backend.amax(stack))
        global_scale = global_scale_for(amax, fmt, rounding)

    quantized = []
    for stack in stacks:
        codes, block_scales = backend.encode(stack, fmt.coding, rounding, global_scale)
        quantized.append(QuantizedTensor(fmt, codes, block_scales, global_scale))
    return quantized


def global_scale_for(amax: Tensor, fmt: Format, rounding: Rounding) -> Tensor | None:
    """Return the global scales of matrices with these largest magnitudes, or None if the format has none."""
    if not fmt.coding.global_scale:
        return None
    divisor = fmt.coding.largest
    if rounding.search and rounding.search.global_divisor:
        divisor = rounding.search.global_divisor
    # On a GPU, torch divides by a Python number through its reciprocal, which rounds differently.
    scale = (amax / torch.full_like(amax, divisor)).clamp_(min=MIN_GLOBAL_SCALE)
    return scale.masked_fill_(amax == 0, 1.0)
