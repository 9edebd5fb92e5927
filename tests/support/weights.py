"""Weights that are hard to round, and every way to round them."""

import pytest
import torch

from moeconv.numerics.backends import load_backend
from moeconv.numerics.formats import all_formats, target_formats
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding

FORMATS = target_formats()


def _codings_and_roundings(formats, takes_power_of_two):
    """Return one test case for each pair of a coding and a rounding, under the first format that has it."""
    cases = {}
    for fmt in formats.values():
        power_of_two = Rounding.for_format(fmt, power_of_two=takes_power_of_two(fmt.coding))
        for rounding in (Rounding(), Rounding.for_format(fmt), power_of_two):
            label = f"{fmt.name}-{rounding.name}"
            if rounding.power_of_two:
                label += "-pow2"
            cases.setdefault((fmt.coding, rounding), pytest.param(fmt, rounding, id=label))
    return list(cases.values())


# The first holds what `quantize` can do. `WeightSync` also rounds a whole row's scale to a power of two.
every_scheme = pytest.mark.parametrize(
    ("fmt", "rounding"), _codings_and_roundings(FORMATS, lambda coding: coding.has_float_tiles)
)
every_readable_scheme = pytest.mark.parametrize(
    ("fmt", "rounding"), _codings_and_roundings(FORMATS | all_formats(), lambda _: True)
)


def gaussian(*shape, seed=0, scale=0.02, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def awkward(dtype=torch.bfloat16, rows=136, columns=160):
    """Return nine matrices with partial 128x128 blocks, each hard to round in its own way."""
    generator = torch.Generator().manual_seed(1)
    normal = torch.randn(rows, columns, generator=generator)
    wide = normal * 2.0 ** torch.randint(-22, 6, (rows, 1), generator=generator)
    spiky = normal * 2.0 ** torch.randint(-24, 1, (rows, columns), generator=generator)
    # A block maximum of 6 or 448 makes the scale a power of two, so these multiples land on ties.
    ties4 = torch.randint(-24, 25, (rows, columns), generator=generator) / 4
    ties4[:, ::16] = 6
    ties4[0, 0] = 2688
    ties8 = torch.randint(-32, 33, (rows, columns), generator=generator) * 2.0 ** (
        torch.randint(-10, 4, (rows, columns), generator=generator)
    )
    ties8[:, ::32] = 448
    holes = normal.clone()
    holes[:128, :128] = 0
    holes[130] = -0.0
    smallest = torch.finfo(dtype).smallest_normal
    stack = [normal * 0.02, wide, spiky, ties4, ties8, holes, normal * 0, normal * smallest, normal * 1e4]
    return torch.stack(stack).to(dtype)


def near_ties(fmt, rows):
    """Return float32 `[1, rows, block width]`, in whose rows the two best scales of an INT4 search are about as good.

    Each row is found by bisection, between two random ones that have the same peak but get different scales.
    """
    width = fmt.coding.block[1]
    low, high = gaussian(2, 1, rows, width, dtype=torch.float32).clamp(-0.05, 0.05).index_fill(3, torch.tensor(0), 0.05)
    scales_at_low = quantized(low, fmt, backend="torch").block_scales
    for _ in range(26):
        middle = (low + high) / 2
        is_like_low = quantized(middle, fmt, backend="torch").block_scales == scales_at_low
        low, high = middle.where(is_like_low, low), high.where(is_like_low, middle)
    return low


def quantized(weights, fmt, rounding=None, backend="cpu"):
    """Quantize one stack to a format, or to the format of that name. The rounding is its default unless given."""
    if isinstance(fmt, str):
        fmt = all_formats()[fmt]
    return quantize_together([weights], fmt, rounding or Rounding.for_format(fmt), load_backend(backend))[0]


def raw(tensor):
    """Return the bytes of a tensor, as a flat one on the CPU."""
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


def assert_same_bytes(actual, expected):
    assert actual.parts().keys() == expected.parts().keys()
    # Scales go first, because a wrong scale explains wrong codes.
    for name, actual_part in reversed(actual.parts().items()):
        expected_part = expected.parts()[name]
        assert (actual_part.shape, actual_part.dtype) == (expected_part.shape, expected_part.dtype), name
        differing = (raw(actual_part) != raw(expected_part)).view(len(actual_part), -1).sum(1)
        assert not differing.any(), f"{name}: differing bytes per matrix {differing.tolist()}"


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
