"""One way to store a format, which is a `[[schemes]]` table in the format's file."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from moeconv import schema
from moeconv.numerics.formats import Format, all_formats

# The parts of a weight that hold one number for a whole matrix.
SCALARS = ("global_scale", "input_scale")


@dataclass(frozen=True, eq=False)
class StorageScheme:
    format_name: str
    dialect: str
    # The last name of the tensor of each part: codes, block_scales, zero_points, global_scale and input_scale.
    suffixes: dict[str, str]
    config: dict[str, Any]  # what the dialect puts in its config for this format
    power_of_two_config: dict[str, Any] = field(default_factory=dict)  # and what it adds for power-of-two scales
    dtypes: dict[str, str] = field(default_factory=dict)  # by part, where they are not the format's usual ones
    reciprocal: bool = False  # the scalars are stored as divisors
    stacked: bool = False  # `<name>_<suffix>` holds all experts, with codes as `[experts, rows, blocks, bytes]`
    reads_skip_list: bool = True  # if not, the config means that all routed experts are quantized, and nothing else
    linears: bool = True  # if not, only routed experts can be stored this way
    read_only: bool = False  # other tools write it, and moeconv does not
    # By engine. Only `moeconv.engines` reads these tables, as `SchemeRule`s.
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def format(self) -> Format:
        return all_formats()[self.format_name]

    @property
    def label(self) -> str:
        """The text that a family's engine rules match with their globs."""
        return f"{self.format_name} {self.dialect}"


@cache
def schemes_of(fmt: Format) -> tuple[StorageScheme, ...]:
    """The format's schemes, with the default first."""
    where = f"formats/{fmt.name}.toml: schemes."
    return tuple(schema.build(StorageScheme, table | {"format_name": fmt.name}, where) for table in fmt.schemes)


def schemes_in(dialect: str) -> list[StorageScheme]:
    return [scheme for fmt in all_formats().values() for scheme in schemes_of(fmt) if scheme.dialect == dialect]
