"""Rounds activations as a serving engine does before it multiplies them with quantized weights."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.backends import FASTEST, load_backend
from moeconv.numerics.elements import E2M1
from moeconv.numerics.formats import Coding, Format
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import ByteScale, power_of_two
from moeconv.numerics.tensor import QuantizedTensor

# The engines raise a smaller largest magnitude to this before they derive a float scale from it.
_MIN_AMAX = 1e-10
_SMALLEST_EXPONENT = -126


def round_activations(fmt: Format, values: Tensor, static_scale: Tensor | None) -> Tensor:
    """Return the values that a kernel for `fmt` multiplies with, in the shape of `values`.

    `values` is float32 `[..., width]`. `static_scale` is the checkpoint's input scale as `[1]`, if it has one.
    """
    coding = fmt.activation_coding
    tokens = values.flatten(0, -2).contiguous()
    if fmt.activations == "unquantized" or coding is None or len(tokens) == 0:
        return values
    if not isinstance(coding.scale, ByteScale):
        return _round_under_float_scales(coding, tokens, static_scale).reshape(values.shape)
    if coding.scale_type == "e8m0" and coding.element is E2M1:
        return _round_to_mxfp4(coding, tokens).reshape(values.shape)

    # Under other scales of one byte, the engines round activations just as absmax rounds weights.
    backend = load_backend(FASTEST[values.device.type])
    codes, scales = backend.encode(tokens[None], coding, Rounding(), static_scale)
    return QuantizedTensor(replace(fmt, coding=coding), codes, scales, static_scale).decode().view_as(values)


def _round_to_mxfp4(coding: Coding, tokens: Tensor) -> Tensor:
    """Quark and the engines scale a block so that its largest magnitude is from 3.5 to below 7, and clip it to 6."""
    blocks = tokens.unflatten(1, (-1, coding.block[1]))
    fraction, exponent = blocks.abs().amax(2, keepdim=True).frexp()
    scale = power_of_two((exponent - 3 + (fraction >= 7 / 8)).clamp(min=_SMALLEST_EXPONENT))
    return (coding.element.round(blocks / scale) * scale).flatten(1)


def _round_under_float_scales(coding: Coding, tokens: Tensor, static_scale: Tensor | None) -> Tensor:
    """Round `[tokens, width]` under one scale for each block of a token, or one for the whole batch."""
    columns = tokens.shape[1]
    _, block_width = coding.block_of(1, columns)
    blocks = pad(tokens, (0, -columns % block_width)).unflatten(1, (-1, block_width))
    scale = static_scale
    if scale is None:
        amax = blocks.abs().amax(2, keepdim=True) if coding.block else blocks.abs().amax()
        scale = amax.clamp(min=_MIN_AMAX) / coding.element.largest
    rounded = coding.element.round(blocks / scale) * scale
    return rounded.flatten(1)[:, :columns]
