"""Plain encoders for the formats in which models are published. They share nothing with moeconv.

Each takes weights `[..., rows, columns]` and returns the parts to store, with the values that those stand for.
"""

from dataclasses import dataclass

import torch

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn


@dataclass
class Encoded:
    values: torch.Tensor  # float32
    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None = None


def block_amax(weight, height, width):
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -columns % width, 0, -rows % height))
    return padded.unflatten(-1, (-1, width)).amax(-1).unflatten(-2, (-1, height)).amax(-2).clamp(min=1e-12)


def spread(scales, height, width, shape):
    """One scale for each weight."""
    return scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., : shape[-2], : shape[-1]]


def exponent_bytes(powers_of_two):
    return (powers_of_two.log2().round() + 127).to(torch.uint8)


def fp8_blocks(weight, height=128, width=128, power_of_two=False):
    """The scales are float32."""
    scales = block_amax(weight, height, width) / 448
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    each = spread(scales, height, width, weight.shape)
    codes = (weight.float() / each).clamp(-448, 448).to(FP8)
    return Encoded(codes.float() * each, codes, scales)


def fp8_exponents(weight, height, width):
    """The scales are E8M0 bytes."""
    encoded = fp8_blocks(weight, height, width, power_of_two=True)
    return Encoded(encoded.values, encoded.codes, exponent_bytes(encoded.scales))


def fp8_tensor(weight, amax=None, scale_dtype=torch.float32):
    scale = ((weight.float().abs().max() if amax is None else amax) / 448).to(scale_dtype)
    codes = (weight.float() / scale.float()).clamp(-448, 448).to(FP8)
    return Encoded(codes.float() * scale.float(), codes, scale)


def fp4_codes(scaled):
    """Returns the nearest values, and their codes with each even column in a low nibble."""
    index = torch.bucketize(scaled.abs(), (FP4_VALUES[1:] + FP4_VALUES[:-1]) / 2)
    nibbles = (index + 8 * (scaled < 0)).to(torch.uint8)
    return FP4_VALUES[index] * torch.where(scaled < 0, -1, 1), nibbles[..., 0::2] + 16 * nibbles[..., 1::2]


def mxfp4(weight):
    scales = (block_amax(weight, 1, 32) / 6).log2().ceil().exp2()
    each = spread(scales, 1, 32, weight.shape)
    values, codes = fp4_codes(weight.float() / each)
    return Encoded(values * each, codes, exponent_bytes(scales))


def nvfp4(weight, amax=None):
    """`amax` is that of all the matrices that share the global scale."""
    global_scale = (weight.float().abs().amax((-2, -1)) if amax is None else amax) / (6 * 448)
    scales = (block_amax(weight, 1, 16) / 6 / global_scale[..., None, None]).clamp(2**-6, 448).to(FP8)
    each = spread(scales.float() * global_scale[..., None, None], 1, 16, weight.shape)
    values, codes = fp4_codes(weight.float() / each)
    return Encoded(values * each, codes, scales, global_scale)


def int4(weight, group=32):
    """The codes are the values plus 8, eight to an int32 with the first column lowest."""
    scales = (block_amax(weight, 1, group) / 7.5).bfloat16()
    each = spread(scales.float(), 1, group, weight.shape)
    integers = (weight.float() / each).round().clamp(-8, 7)
    nibbles = (integers + 8).to(torch.uint8)
    codes = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).contiguous().view(torch.int32)
    return Encoded(integers * each, codes, scales)
