"""Quantizes stacks that may be quantized already, keeping their values wherever the new format can hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeconv.numerics.backends import Backend
from moeconv.numerics.elements import E2M1
from moeconv.numerics.formats import Coding, Format
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import E8M0_BIAS, MIN_GLOBAL_SCALE, power_of_two
from moeconv.numerics.tensor import Matrices, QuantizedTensor, as_integers, combine_parts

# These are the powers of two that an E4M3 block scale can be without becoming subnormal.
_LOWEST_EXPONENT = -6
_HIGHEST_EXPONENT = 8
_E2M1_PAIR_WITHOUT_SIGNS = 0x77


@dataclass(frozen=True)
class _KeptCodes:
    """Stacks in the new format that still have their old codes."""

    stacks: list[QuantizedTensor]
    usable: Tensor  # bool [E]: the matrices for which that is exact, with scales that the output allows


def recode_together(
    stacks: Sequence[Matrices], values: Sequence[Tensor], fmt: Format, rounding: Rounding, backend: Backend
) -> list[QuantizedTensor]:
    """Quantize stacks that an engine fuses, as `quantize_together` does. `values` holds the stacks dequantized.

    MXFP8 needs no case of its own here: from power-of-two scales, ordinary rounding to it is already exact.
    """
    kept = _keep_codes(stacks, fmt, rounding)
    if kept is not None and kept.usable.all():
        return kept.stacks
    rounded = quantize_together(values, fmt, rounding, backend)
    rounded = [_in_planned_dtype(new, source) for new, source in zip(rounded, stacks, strict=True)]
    if kept is None:
        return rounded
    return [choose_matrices(kept.usable, old, new) for old, new in zip(kept.stacks, rounded, strict=True)]


def choose_matrices(keep: Tensor, kept: QuantizedTensor, rounded: QuantizedTensor) -> QuantizedTensor:
    """Take each matrix from `kept` where the boolean `keep[E]` is true, and from `rounded` elsewhere."""

    def choose(pair: list[Tensor]) -> Tensor:
        kept_bits, rounded_bits = (as_integers(part).reshape(len(keep), -1) for part in pair)
        bits = torch.where(keep[:, None], kept_bits, rounded_bits)
        return bits.view(pair[0].dtype).view(pair[0].shape)

    return combine_parts([kept, rounded], choose)


def _in_planned_dtype(rounded: QuantizedTensor, source: Matrices) -> QuantizedTensor:
    """A plan keeps the dtype of scales that it expects to keep. New scales take it before they are checked."""
    if not isinstance(source, QuantizedTensor) or not rounded.coding.keeps_scales_of(source.coding):
        return rounded
    return rounded.with_parts(
        {"block_scales": rounded.parts()["block_scales"].to(source.parts()["block_scales"].dtype)}
    )


def _keep_codes(stacks: Sequence[Matrices], fmt: Format, rounding: Rounding) -> _KeptCodes | None:
    # No encoder writes zero points, so codes that need them cannot be kept.
    quantized = [stack for stack in stacks if isinstance(stack, QuantizedTensor) and stack.zero_points is None]
    if len(quantized) < len(stacks) or len({stack.coding for stack in quantized}) != 1:
        return None
    if quantized[0].coding == fmt.coding:
        relabelled = [replace(stack, format=fmt) for stack in quantized]
        return _KeptCodes(relabelled, _scales_may_stay(quantized, fmt, rounding))
    if fmt.coding.keeps_scales_of(quantized[0].coding):
        regrouped = [_in_smaller_groups(stack, fmt) for stack in quantized]
        return _KeptCodes(regrouped, _scales_may_stay(quantized, fmt, rounding))
    if _can_split_blocks(quantized[0].coding, fmt.coding):
        return _split_blocks(quantized, fmt)
    return None


def _scales_may_stay(stacks: list[QuantizedTensor], fmt: Format, rounding: Rounding) -> Tensor:
    """Return, for each matrix, whether its scales already are as the output needs them."""
    may_stay = torch.ones(stacks[0].shape[0], dtype=torch.bool, device=stacks[0].device)
    for stack in stacks:
        if stack.global_scale is not None:
            may_stay &= stack.global_scale == stacks[0].global_scale
        if stack.format.activations == "unquantized" and fmt.activations != "unquantized":
            # AutoRound's scales may be negative, which the kernels for quantized activations are not known to take.
            may_stay &= (stack.multipliers() >= 0).flatten(1).all(1)
        if rounding.power_of_two:
            may_stay &= (stack.multipliers().frexp().mantissa == 0.5).flatten(1).all(1)
    return may_stay


def _in_smaller_groups(stack: QuantizedTensor, fmt: Format) -> QuantizedTensor:
    _, rows, columns = stack.shape
    first_columns = torch.arange(0, columns, fmt.coding.block[1], device=stack.device)
    old_groups = first_columns // stack.coding.block_of(rows, columns)[1]
    return replace(stack, format=fmt, block_scales=stack.parts()["block_scales"].index_select(2, old_groups))


def _can_split_blocks(source: Coding, target: Coding) -> bool:
    """Return whether the target can hold the source's codes under smaller blocks, as NVFP4 holds MXFP4's."""
    if source.element is not E2M1 or target.element is not E2M1:
        return False
    if source.scale_type != "e8m0" or target.scale_type != "e4m3" or not target.global_scale:
        return False
    return source.block[0] == target.block[0] == 1 and source.block[1] % target.block[1] == 0


def _split_blocks(stacks: list[QuantizedTensor], fmt: Format) -> _KeptCodes:
    """Put the same codes under E4M3 scales. That is exact for the matrices whose exponents span little enough."""
    exponents = [stack.parts()["block_scales"].int() - E8M0_BIAS for stack in stacks]
    nonzero_blocks = [_nonzero_blocks(stack) for stack in stacks]
    all_exponents = torch.cat([part.flatten(1) for part in exponents], 1)
    all_nonzero = torch.cat([part.flatten(1) for part in nonzero_blocks], 1)

    # The global scale brings each matrix's largest exponent to the top of E4M3's range.
    largest_exponent = all_exponents.masked_fill(~all_nonzero, -E8M0_BIAS).amax(1)
    global_exponent = torch.where(all_nonzero.any(1), largest_exponent - _HIGHEST_EXPONENT, 0)
    global_scale = power_of_two(global_exponent)
    in_range = all_exponents - global_exponent[:, None] >= _LOWEST_EXPONENT
    exact = (in_range | ~all_nonzero).all(1) & (global_scale >= MIN_GLOBAL_SCALE)

    results = []
    for stack, exponent, nonzero in zip(stacks, exponents, nonzero_blocks, strict=True):
        block_exponent = (exponent - global_exponent[:, None, None]).clamp(_LOWEST_EXPONENT, _HIGHEST_EXPONENT)
        scales = power_of_two(block_exponent.masked_fill(~nonzero, 0)).to(torch.float8_e4m3fn)
        split_scales = as_integers(scales).repeat_interleave(stack.coding.block[1] // fmt.coding.block[1], -1)
        results.append(QuantizedTensor(fmt, stack.codes, split_scales.view(scales.dtype), global_scale))
    return _KeptCodes(results, exact)


def _nonzero_blocks(stack: QuantizedTensor) -> Tensor:
    """Return, in the shape of the block scales, whether each block of E2M1 codes holds anything but zeros."""
    blocks_per_row = stack.coding.scales_shape(stack.shape)[-1]
    return (stack.codes & _E2M1_PAIR_WITHOUT_SIGNS).unflatten(-1, (blocks_per_row, -1)).amax(-1) > 0
