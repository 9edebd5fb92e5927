"""The types of number that a block scale is stored as. Each one chooses, varies and decodes its own scales.

Reading headers needs the facts in this module, so torch is imported only by the methods that compute.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from moeconv.numerics.elements import E4M3, Element

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# vLLM raises FP8 block scales below 1e-10 without touching their codes. This is the next power of two.
MIN_FLOAT_SCALE = 2.0**-33
# This keeps a global scale's reciprocal, and its products with block scales, far from float32's limits.
MIN_GLOBAL_SCALE = 2.0**-80

# These are stored bytes, not values.
E4M3_ONE = 0x38
E4M3_MIN_NORMAL = 0x08  # vLLM's Marlin kernel zeroes a block whose scale is below this
E4M3_MAX = 0x7E
E8M0_BIAS = 127
E8M0_MAX = 254


class ScaleType(ABC):
    """A type of block scale. To add one, subclass this and list an instance in `SCALE_TYPES`.

    Encoders divide by `divisors`, and readers multiply by `decode`. The two share no arithmetic.
    """

    stored_dtype: str  # the safetensors dtype that we write
    accepted_dtypes: tuple[str, ...]  # the safetensors dtypes that other tools write
    torch_dtype_name: str
    largest_under_global_scale = 1.0  # a global scale is chosen so that the largest block's scale is this
    keeps_source_dtype = False  # whether a source's scales are read as they are, since our dtype may not hold them

    @abstractmethod
    def absmax(self, block_amax: Tensor, element: Element, global_scale: Tensor) -> Tensor:
        """Return the stored scales that bring each block's largest magnitude to the element's largest value."""

    @abstractmethod
    def candidates(self, absmax_scales: Tensor, offsets: tuple[int, ...]) -> Tensor:
        """Return the stored scales that lie `offsets` steps from the absmax ones, on a new first axis."""

    @abstractmethod
    def divisors(self, stored: Tensor) -> Tensor:
        """Return the float32 values of stored scales, for an encoder."""

    @abstractmethod
    def decode(self, stored: Tensor) -> Tensor:
        """Return the float32 values of stored scales, for a reader."""

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype of the scales in memory."""
        import torch

        dtype: torch.dtype = getattr(torch, self.torch_dtype_name)
        return dtype


class Float32Scale(ScaleType):
    """A float32 scale. One step of a search is 1/32 of the absmax scale."""

    stored_dtype = "F32"
    accepted_dtypes: tuple[str, ...] = ("BF16", "F16", "F32", "F8_E8M0")
    torch_dtype_name = "float32"

    def absmax(self, block_amax: Tensor, element: Element, global_scale: Tensor) -> Tensor:
        scales = (block_amax / (element.largest * global_scale)).clamp(min=MIN_FLOAT_SCALE)
        return scales.masked_fill(block_amax == 0, 1.0)

    def candidates(self, absmax_scales: Tensor, offsets: tuple[int, ...]) -> Tensor:
        import torch

        return torch.stack([absmax_scales * (1 + offset / 32) for offset in offsets]).clamp(min=MIN_FLOAT_SCALE)

    def divisors(self, stored: Tensor) -> Tensor:
        return stored

    def decode(self, stored: Tensor) -> Tensor:
        return stored


class BFloat16Scale(Float32Scale):
    """A scale in the model's own dtype, to which the engines cast it. Codes are chosen for the rounded scale."""

    stored_dtype = "BF16"
    accepted_dtypes = ("BF16", "F16", "F32")
    torch_dtype_name = "bfloat16"
    keeps_source_dtype = True

    def absmax(self, block_amax: Tensor, element: Element, global_scale: Tensor) -> Tensor:
        return super().absmax(block_amax, element, global_scale).bfloat16()

    def candidates(self, absmax_scales: Tensor, offsets: tuple[int, ...]) -> Tensor:
        return super().candidates(absmax_scales.float(), offsets).bfloat16()

    def divisors(self, stored: Tensor) -> Tensor:
        return stored.float()

    def decode(self, stored: Tensor) -> Tensor:
        return stored.float()


class ByteScale(ScaleType):
    """A scale of one byte, whose values rise with its codes. One step of a search is one code."""

    bits = 8
    lowest_searched_code: int
    highest_searched_code: int

    @abstractmethod
    def code_values(self) -> list[float]:
        """Return the value of each of the 256 codes."""

    def candidates(self, absmax_scales: Tensor, offsets: tuple[int, ...]) -> Tensor:
        import torch

        limits = self.lowest_searched_code, self.highest_searched_code
        start = absmax_scales.view(torch.uint8).int().clamp(*limits)
        codes = torch.stack([start + offset for offset in offsets]).clamp(*limits)
        return codes.byte().view(self.torch_dtype)

    def decode(self, stored: Tensor) -> Tensor:
        from moeconv.numerics.tables import decode_bytes

        return decode_bytes(self, stored)


class E8M0Scale(ByteScale):
    """A power of two, stored as its biased exponent. It is rounded up, so that no weight is clipped."""

    stored_dtype = "U8"
    accepted_dtypes = ("U8", "F8_E8M0")
    torch_dtype_name = "uint8"
    lowest_searched_code = 0
    highest_searched_code = E8M0_MAX

    def absmax(self, block_amax: Tensor, element: Element, global_scale: Tensor) -> Tensor:
        exponents = ceil_log2(block_amax.double() / (element.largest * global_scale))
        codes = (exponents + E8M0_BIAS).masked_fill(block_amax == 0, 0).clamp(0, E8M0_MAX)
        # Callers notice a NaN or an infinity in the weights by its huge scale.
        return codes.masked_fill(~block_amax.isfinite(), E8M0_MAX).byte()

    def divisors(self, stored: Tensor) -> Tensor:
        return power_of_two(stored.int() - E8M0_BIAS)

    def code_values(self) -> list[float]:
        return [*(2.0**exponent for exponent in range(-127, 128)), math.nan]


class E4M3Scale(ByteScale):
    """An 8-bit float. Its range is narrow, so it needs a global scale above it."""

    stored_dtype = E4M3.stored_dtype
    accepted_dtypes = E4M3.accepted_dtypes
    torch_dtype_name = E4M3.torch_dtype_name
    largest_under_global_scale = E4M3.largest
    lowest_searched_code = E4M3_MIN_NORMAL
    highest_searched_code = E4M3_MAX

    def absmax(self, block_amax: Tensor, element: Element, global_scale: Tensor) -> Tensor:
        wanted = block_amax / (element.largest * global_scale)
        return wanted.masked_fill(wanted == 0, 1.0).clamp(2**-9, E4M3.largest).to(self.torch_dtype)

    def divisors(self, stored: Tensor) -> Tensor:
        return stored.float()

    def code_values(self) -> list[float]:
        return E4M3.code_values()


# The keys are the names that a format's file gives as `scale_type`.
SCALE_TYPES: dict[str, ScaleType] = {
    "f32": Float32Scale(),
    "bf16": BFloat16Scale(),
    "e8m0": E8M0Scale(),
    "e4m3": E4M3Scale(),
}


def ceil_log2(values: Tensor) -> Tensor:
    """Return the exponent of the smallest power of two that is not below each value. It is exact."""
    fractions, exponents = values.frexp()
    return exponents.where(fractions != 0.5, exponents - 1)


def power_of_two(exponents: Tensor) -> Tensor:
    """Return `2**exponents` as float32. It is built from a double's bits, as `exp2` is not exact on every device."""
    import torch

    return ((exponents.long() + 1023) << 52).view(torch.float64).float()
