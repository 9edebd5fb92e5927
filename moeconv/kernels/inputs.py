"""Quantizes hidden states for the kernels that leave that to their caller."""

import torch
from torch import Tensor

from moeconv.kernels.kernel import InputType
from moeconv.numerics.backends import FASTEST, load_backend
from moeconv.numerics.elements import E4M3
from moeconv.numerics.formats import all_formats
from moeconv.numerics.rounding import Rounding

_FP8_BLOCK_WIDTH = 128


def quantize_inputs(
    input_type: InputType, tokens: Tensor, static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the codes of tokens `[T, H]`, and their block scales `[T, blocks]` if the type has any."""
    if input_type == "bf16":
        return tokens, None
    if input_type == "fp8-block":
        return _fp8_blocks(tokens, _FP8_BLOCK_WIDTH)
    if input_type == "fp8-token":
        return _fp8_blocks(tokens, width=tokens.shape[1])
    backend = load_backend(FASTEST[tokens.device.type])
    global_scale = None if static_scale is None else static_scale.reshape(1)
    codes, block_scales = backend.encode(tokens[None], all_formats()[input_type].coding, Rounding(), global_scale)
    if block_scales is None:
        return codes[0], None
    return codes[0], block_scales[0]


def _fp8_blocks(tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A block of inputs is `width` values of one token, whereas a block of weights may be square."""
    blocks = tokens.float().unflatten(-1, (-1, width))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / E4M3.largest
    codes = (blocks / scales).clamp(-E4M3.largest, E4M3.largest).flatten(1).to(torch.float8_e4m3fn)
    return codes, scales[..., 0]
