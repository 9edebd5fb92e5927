"""Rounds activations as a serving engine does before it multiplies them with quantized weights."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.backends import FASTEST, load_backend
from moeconv.numerics.formats import Coding, Format
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import ByteScale
from moeconv.numerics.tensor import QuantizedTensor

# The engines raise a smaller largest magnitude to this before they derive a float scale from it.
_MIN_AMAX = 1e-10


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

    # Under scales of one byte, the engines round activations just as absmax rounds weights.
    backend = load_backend(FASTEST[values.device.type])
    codes, scales = backend.encode(tokens[None], coding, Rounding(), static_scale)
    return QuantizedTensor(replace(fmt, coding=coding), codes, scales, static_scale).decode().view_as(values)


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
