"""Codes and block scales from NVIDIA's ModelOpt itself, under our shared global scales."""

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.numerics.backends.torch_backend import DEVICES, amax, measure
from moeconv.numerics.formats import E4M3, Coding
from moeconv.numerics.rounding import MIN_FLOAT_SCALE, Rounding

__all__ = ["CAN_SEARCH", "DEVICES", "amax", "encode", "measure"]
CAN_SEARCH = False


def encode(
    weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if rounding.power_of_two:
        raise MoeconvError("ModelOpt has no power-of-two FP8 block scales. Leave out --backend modelopt.")
    codes, scales = [], []
    for index, matrix in enumerate(weights):
        outer = None if global_scale is None else global_scale[index]
        matrix_codes, matrix_scales = _encode(matrix.float().contiguous(), coding, outer)
        codes.append(matrix_codes)
        scales.append(matrix_scales.reshape(coding.scales_shape(matrix.shape)))
    return torch.stack(codes), torch.stack(scales) if coding.scale_type else None


def _encode(matrix: Tensor, coding: Coding, outer: Tensor | None) -> tuple[Tensor, Tensor]:
    if coding.scale_type == "e4m3":
        result = NVFP4QTensor.quantize(matrix, coding.block[1], weights_scaling_factor_2=outer)
    elif coding.scale_type == "e8m0" and coding.element == E4M3:
        result = MXFP8QTensor.quantize(matrix)
    elif coding.scale_type == "e8m0":
        result = MXFP4QTensor.quantize(matrix, coding.block[1])
    elif coding.scale_type == "f32":
        height, width = coding.block_of(*matrix.shape)
        blocks = {-2: height, -1: width}
        # Left to itself ModelOpt gives an all-zero block the scale 0, and NaN codes.
        scales = FP8QTensor.quantize(matrix, block_sizes=blocks)[1]
        scales = torch.where(scales == 0, 1.0, scales.clamp(min=MIN_FLOAT_SCALE))
        result = FP8QTensor.quantize(matrix, scales, block_sizes=blocks)
    else:
        result = FP8QTensor.quantize(matrix, outer)
    return result[0]._quantized_data, result[1]
