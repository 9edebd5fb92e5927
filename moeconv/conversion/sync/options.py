"""The options of a `WeightSync`."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from moeconv.errors import MoeconvError

SyncRounding = Literal["absmax", "search"]  # the others need text


@dataclass(frozen=True)
class SyncOptions:
    """`WeightSync` documents these. The names are checked later, against the recipe or the served checkpoint."""

    format: str | None
    group_size: int | None
    recipe: str | Path | None
    dialect: str | None
    engine: str | None
    rounding: str | None
    power_of_two_scales: bool | None
    kernel: str | None
    arch: str | None
    rescale: bool

    def __post_init__(self) -> None:
        _require_boolean("power_of_two_scales", self.power_of_two_scales)
        _require_boolean("rescale", self.rescale)


def warn_of_no_effect(option: str, reason: str) -> None:
    warnings.warn(f"WeightSync: {option} has no effect, because {reason}.", stacklevel=2)


def _require_boolean(option: str, value: object) -> None:
    if value not in (None, True, False):
        raise MoeconvError(f"{option} is {value!r}. Pass True or False.")
