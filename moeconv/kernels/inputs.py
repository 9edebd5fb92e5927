"""Quantizes hidden states for the kernels that leave that to their caller."""

import torch
from torch import Tensor

from moeconv.numerics.backends import FASTEST, load_backend
from moeconv.numerics.formats import E4M3, all_formats
from moeconv.numerics.rounding import Rounding


def quantize_inputs(kind: str, tokens: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Codes, and row-major block scales. `scale` is the static one."""
    if kind == "bf16":
        return tokens, None
    if kind == "fp8-block":  # 1x128, unlike the weights
        blocks = tokens.float().unflatten(-1, (-1, 128))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / E4M3.largest
        return (blocks / scales).clamp(-E4M3.largest, E4M3.largest).flatten(1).to(torch.float8_e4m3fn), scales[..., 0]
    backend = load_backend(FASTEST[tokens.device.type])
    outer = None if scale is None else scale.reshape(1)
    codes, block_scales = backend.encode(tokens[None], all_formats()[kind].coding, Rounding(), outer)
    return codes[0], None if block_scales is None else block_scales[0]
