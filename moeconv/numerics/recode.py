"""Quantizes stacks that may be quantized already, keeping their values wherever the new format holds them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeconv.numerics.backends import Backend
from moeconv.numerics.formats import Coding, Format
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import E8M0_BIAS, MIN_GLOBAL_SCALE
from moeconv.numerics.tensor import Matrices, QuantizedTensor

# The powers of two that an E4M3 block scale can be without becoming subnormal.
_LOWEST, _HIGHEST = -6, 8


def recode_together(
    stacks: Sequence[Matrices], values: Sequence[Tensor], fmt: Format, rounding: Rounding, backend: Backend
) -> list[QuantizedTensor]:
    """`values` are the stacks decoded. Ordinary rounding is already exact from power-of-two scales to MXFP8."""
    quantized = [stack for stack in stacks if isinstance(stack, QuantizedTensor)]
    codings = {stack.coding for stack in quantized} if len(quantized) == len(stacks) else set()
    if codings == {fmt.coding}:
        kept, exact = [replace(stack, format=fmt) for stack in quantized], _may_stay(quantized, rounding)
    elif len(codings) == 1 and _splits_blocks(codings.pop(), fmt.coding):
        kept, exact = _split_blocks(quantized, fmt)
    else:
        return quantize_together(values, fmt, rounding, backend)
    if exact.all():
        return kept
    rounded = quantize_together(values, fmt, rounding, backend)
    return [choose_matrices(exact, *pair) for pair in zip(kept, rounded, strict=True)]


def _may_stay(stacks: list[QuantizedTensor], rounding: Rounding) -> Tensor:
    """Per matrix: whether its scales already are as the output needs them."""
    fine = torch.ones(stacks[0].shape[0], dtype=torch.bool, device=stacks[0].device)
    for stack in stacks:
        if stack.global_scale is not None:
            fine &= stack.global_scale == stacks[0].global_scale
        if rounding.power_of_two:
            fine &= (stack.multipliers().frexp().mantissa == 0.5).flatten(1).all(1)
    return fine


def _splits_blocks(source: Coding, target: Coding) -> bool:
    scale_types = source.scale_type, target.scale_type
    return scale_types == ("e8m0", "e4m3") and source.element == target.element


def _split_blocks(stacks: list[QuantizedTensor], fmt: Format) -> tuple[list[QuantizedTensor], Tensor]:
    """The same codes under E4M3 scales, and which matrices' exponents span little enough for that."""
    exponents = [stack.block_scales.int() - E8M0_BIAS for stack in stacks if stack.block_scales is not None]
    used = [
        (stack.codes & 0x77).unflatten(-1, (exponent.shape[-1], -1)).amax(-1) > 0
        for stack, exponent in zip(stacks, exponents, strict=True)
    ]
    joint, joint_used = (torch.cat([part.flatten(1) for part in parts], 1) for parts in (exponents, used))
    shift = torch.where(joint_used.any(1), joint.masked_fill(~joint_used, -E8M0_BIAS).amax(1) - _HIGHEST, 0)
    global_scale = _power_of_two(shift)
    exact = ((joint - shift[:, None] >= _LOWEST) | ~joint_used).all(1) & (global_scale >= MIN_GLOBAL_SCALE)
    results = []
    for stack, exponent, nonzero in zip(stacks, exponents, used, strict=True):
        scales = _power_of_two((exponent - shift[:, None, None]).clamp(_LOWEST, _HIGHEST) * nonzero)
        scales = scales.repeat_interleave(stack.coding.block[1] // fmt.coding.block[1], -1)
        results.append(QuantizedTensor(fmt, stack.codes, scales.to(torch.float8_e4m3fn), global_scale))
    return results, exact


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent.int() + 127).clamp(min=0) << 23).view(torch.float32)


def choose_matrices(keep: Tensor, kept: QuantizedTensor, rounded: QuantizedTensor) -> QuantizedTensor:
    parts: dict[str, Any] = {}
    for name in ("codes", "block_scales", "global_scale"):
        if (old := getattr(kept, name)) is not None:
            old_bytes, new_bytes = (
                part.contiguous().view(len(keep), -1).view(torch.uint8) for part in (old, getattr(rounded, name))
            )
            parts[name] = torch.where(keep[:, None], old_bytes, new_bytes).view(old.dtype).view(old.shape)
    return replace(kept, **parts)
