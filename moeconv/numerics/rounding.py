"""How scales are chosen, and the limits on them that every back end keeps."""

from dataclasses import dataclass

from moeconv.numerics.formats import Format, Search

CALIBRATED_ROUNDINGS = ("weighted", "gptq")
ROUNDINGS = ("absmax", "search", *CALIBRATED_ROUNDINGS)

# vLLM raises FP8 block scales below 1e-10 without touching their codes. This is the next power of two.
MIN_FLOAT_SCALE = 2.0**-33
# Keeps a global scale's reciprocal, and its products with block scales, far from float32's limits.
MIN_GLOBAL_SCALE = 2.0**-80

E4M3_ONE = 0x38
E4M3_MIN_NORMAL = 0x08  # vLLM's Marlin kernel zeroes a block whose scale is below this
E4M3_MAX = 0x7E
E8M0_BIAS = 127
E8M0_MAX = 254


@dataclass(frozen=True)
class Rounding:
    search: Search | None = None  # None is absmax
    power_of_two: bool = False  # round float32 block scales up to powers of two

    @classmethod
    def for_format(cls, fmt: Format, name: str | None = None, power_of_two: bool = False) -> "Rounding":
        """A format that has a search uses it unless told not to."""
        return cls(None if name == "absmax" else fmt.search, power_of_two and fmt.coding.scale_type == "f32")

    @property
    def name(self) -> str:
        return "search" if self.search else "absmax"
