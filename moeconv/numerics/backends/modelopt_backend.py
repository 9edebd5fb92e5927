"""Takes codes and block scales from NVIDIA's ModelOpt itself, under our shared global scales."""

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from torch import Tensor

from moeconv.numerics.backends import BACKENDS
from moeconv.numerics.backends.torch_backend import amax, measure
from moeconv.numerics.elements import E4M3
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import MIN_FLOAT_SCALE

__all__ = ["amax", "encode", "measure"]

_FACTS = BACKENDS["modelopt"]


def encode(
    weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    _FACTS.check(coding, rounding)

    codes = []
    block_scales = []
    for index, matrix in enumerate(weights):
        matrix_scale = None if global_scale is None else global_scale[index]
        matrix_codes, scales = _encode_matrix(matrix.float().contiguous(), coding, matrix_scale)
        codes.append(matrix_codes)
        if coding.scale is not None:
            block_scales.append(scales.reshape(coding.scales_shape(matrix.shape)))
    return torch.stack(codes), torch.stack(block_scales) if block_scales else None


def _encode_matrix(matrix: Tensor, coding: Coding, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the packed codes, and the scales in whatever shape ModelOpt gives them."""
    height, width = coding.block_of(*matrix.shape)
    if coding.scale_type == "e4m3":
        result = NVFP4QTensor.quantize(matrix, width, weights_scaling_factor_2=global_scale)
    elif coding.scale_type == "e8m0" and coding.element is E4M3:
        result = MXFP8QTensor.quantize(matrix)
    elif coding.scale_type == "e8m0":
        result = MXFP4QTensor.quantize(matrix, width)
    elif coding.scale_type == "f32":
        block_sizes = {-2: height, -1: width}
        # Left to itself, ModelOpt gives an all-zero block the scale 0, and NaN codes.
        scales = FP8QTensor.quantize(matrix, block_sizes=block_sizes)[1]
        scales = torch.where(scales == 0, 1.0, scales.clamp(min=MIN_FLOAT_SCALE))
        result = FP8QTensor.quantize(matrix, scales, block_sizes=block_sizes)
    else:
        result = FP8QTensor.quantize(matrix, global_scale)
    return result[0]._quantized_data, result[1]
