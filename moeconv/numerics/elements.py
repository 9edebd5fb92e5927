"""The types of number that a quantized weight is stored as. Each one rounds, packs and decodes itself.

Reading headers needs the facts in this module, so torch is imported only by the methods that compute.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Element(ABC):
    """A type of code. To add one, subclass this and list an instance in `ELEMENTS`.

    Decoding uses only `code_values`, and encoding never does, so a mistake in one cannot hide in the other.
    """

    bits: int  # 4 or 8
    largest: float  # the value that absmax rounding gives to a block's largest magnitude
    stored_dtype: str  # the safetensors dtype that we write
    accepted_dtypes: tuple[str, ...]  # the safetensors dtypes that other tools write
    torch_dtype_name: str

    @abstractmethod
    def round(self, values: Tensor) -> Tensor:
        """Return the nearest value that a code can hold, for each float32 value. The argument is not changed."""

    @abstractmethod
    def encode(self, weights: Tensor, scales: Tensor | float) -> Tensor:
        """Return the code nearest to each of `weights / scales`, as one uint8 per weight."""

    @abstractmethod
    def code_values(self) -> list[float]:
        """Return the value of each of the `2**bits` codes, in the order of the codes."""

    @property
    def codes_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return min(value for value in self.code_values() if value > 0)

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype of packed codes in memory."""
        import torch

        dtype: torch.dtype = getattr(torch, self.torch_dtype_name)
        return dtype

    def pack(self, codes: Tensor) -> Tensor:
        """Store the result of `encode`. Two 4-bit codes share a byte, with the even column in its low half."""
        if self.codes_per_byte == 2:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        return codes.contiguous().view(self.torch_dtype)

    def byte_values(self, device: torch.device) -> Tensor:
        """Return what each byte of packed codes means, as float32 `[256, codes_per_byte]`."""
        from moeconv.numerics.tables import byte_table

        return byte_table(self, device)

    def decode(self, packed: Tensor) -> Tensor:
        """Return the float32 value of each packed code, without any scale."""
        from moeconv.numerics.tables import decode_bytes

        return decode_bytes(self, packed)


class Float8E4M3(Element):
    """An 8-bit float with a sign, 4 bits of exponent and 3 of mantissa. It has two NaNs and no infinity."""

    bits = 8
    largest = 448.0
    stored_dtype = "F8_E4M3"
    accepted_dtypes = ("F8_E4M3",)
    torch_dtype_name = "float8_e4m3fn"
    mantissa_bits = 3
    min_exponent = -6

    def round(self, values: Tensor) -> Tensor:
        return self._cast(values).float()

    def encode(self, weights: Tensor, scales: Tensor | float) -> Tensor:
        import torch

        return self._cast(weights / scales).view(torch.uint8)

    def code_values(self) -> list[float]:
        subnormal = [mantissa / 8 * 2.0**-6 for mantissa in range(8)]
        normal = [(1 + mantissa / 8) * 2.0**exponent for exponent in range(-6, 9) for mantissa in range(8)]
        magnitudes = [*subnormal, *normal[:-1], math.nan]
        return magnitudes + [-magnitude for magnitude in magnitudes]

    def _cast(self, values: Tensor) -> Tensor:
        # Without the clamp, torch turns a value beyond the range into a NaN.
        return values.clamp(-self.largest, self.largest).to(self.torch_dtype)


class Float4E2M1(Element):
    """A 4-bit float with a sign, 2 bits of exponent and 1 of mantissa. A tie rounds to the even code."""

    bits = 4
    largest = 6.0
    stored_dtype = "U8"
    accepted_dtypes = ("U8", "I8")
    torch_dtype_name = "uint8"
    mantissa_bits = 1
    min_exponent = 0

    def round(self, values: Tensor) -> Tensor:
        import torch

        clamped = values.clamp(-self.largest, self.largest)
        # Adding a float whose last place is one step of the grid makes the hardware round to that grid.
        power_of_two_below = (clamped.view(torch.int32) & 0x7F800000).view(torch.float32)
        shifter = power_of_two_below.clamp_(min=1).mul_(1.5 * 2**22)
        return clamped.add_(shifter).sub_(shifter)

    def encode(self, weights: Tensor, scales: Tensor | float) -> Tensor:
        magnitudes = self.round((weights / scales).abs_())
        # The values 0 to 2 are codes 0 to 4, the values 3 and 4 are codes 5 and 6, and 6 is code 7.
        codes = (2 * magnitudes).minimum(magnitudes + 2).clamp_(max=7).byte()
        # The sign is the weight's, because a tiny negative quotient may underflow to zero.
        return codes | (weights < 0).byte() << 3

    def code_values(self) -> list[float]:
        magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
        return magnitudes + [-magnitude for magnitude in magnitudes]


class Integer(Element):
    """A signed integer. A tie rounds to the even one."""

    offset: int  # is added to a value to make its code, which wraps around within a byte

    def round(self, values: Tensor) -> Tensor:
        half_range = 2 ** (self.bits - 1)
        return values.clamp(-half_range, half_range - 1).round_()

    def encode(self, weights: Tensor, scales: Tensor | float) -> Tensor:
        # One division for each block is much cheaper on a GPU than one for each weight.
        values = self.round(weights * (1 / scales)).nan_to_num_(0.0)
        return (values.int() + self.offset).byte()


class Int4(Integer):
    """The integers from -8 to 7, stored with an offset of 8."""

    bits = 4
    largest = 7.5  # At either end of the range, the error is then half a step, as it is everywhere else.
    offset = 8
    stored_dtype = "U8"
    accepted_dtypes = ("U8",)
    torch_dtype_name = "uint8"

    def code_values(self) -> list[float]:
        return [float(value) for value in range(-8, 8)]


class Int8(Integer):
    """The integers from -128 to 127, in two's complement."""

    bits = 8
    largest = 127.0  # The engines scale activations by this too.
    offset = 0
    stored_dtype = "I8"
    accepted_dtypes = ("I8",)
    torch_dtype_name = "int8"

    def code_values(self) -> list[float]:
        return [float(value) for value in (*range(128), *range(-128, 0))]


E4M3 = Float8E4M3()
E2M1 = Float4E2M1()
INT4 = Int4()
INT8 = Int8()

# The keys are the names that a format's file gives as `element_type`.
ELEMENTS: dict[str, Element] = {"e4m3": E4M3, "e2m1": E2M1, "int4": INT4, "int8": INT8}
