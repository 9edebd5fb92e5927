"""The ways of choosing scales and codes."""

from dataclasses import dataclass
from typing import Literal, get_args

from moeconv.numerics.formats import Format, Search

RoundingName = Literal["absmax", "search", "weighted", "gptq"]
ROUNDINGS: tuple[RoundingName, ...] = get_args(RoundingName)
CALIBRATED_ROUNDINGS: tuple[RoundingName, ...] = ("weighted", "gptq")


def roundings_of(fmt: Format) -> list[RoundingName]:
    """Return the roundings that suit a format."""
    if fmt.search:
        return list(ROUNDINGS)
    return ["absmax", "gptq"] if fmt.fits_to_text else ["absmax"]


@dataclass(frozen=True)
class Rounding:
    """How a back end chooses block scales, from the weights alone."""

    search: Search | None = None  # None means absmax
    power_of_two: bool = False  # whether float32 block scales are rounded up to powers of two

    @classmethod
    def for_format(cls, fmt: Format, name: str | None = None, power_of_two: bool = False) -> "Rounding":
        """Return the rounding that `name` means for a format. One that has a search uses it unless told not to."""
        if power_of_two and fmt.coding.scale_type == "f32":
            return cls(power_of_two=True)
        if name == "absmax":
            return cls()
        return cls(search=fmt.search)

    @property
    def name(self) -> RoundingName:
        return "search" if self.search else "absmax"
