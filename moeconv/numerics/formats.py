"""The registry of formats. Each comes from a file in `formats/`, and code asks for its properties, not its name."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.numerics.elements import ELEMENTS, Element
from moeconv.numerics.scales import SCALE_TYPES, ScaleType


@dataclass(frozen=True)
class Coding:
    """How a matrix becomes bytes. Formats that differ only in their activations have equal codings."""

    element_type: str  # a key of `ELEMENTS`
    block: tuple[int, ...] = ()  # the rows and columns under one block scale; 0 columns means a whole row
    scale_type: str | None = None  # a key of `SCALE_TYPES`, or None if there are no block scales
    global_scale: bool = False  # whether each matrix also has one float32 scale
    zero_points: bool = False  # whether each block also has a zero point. No encoder writes them.
    reordered: bool = False  # a block's columns are not neighbours. Only a checkpoint's config can say so.

    def __post_init__(self) -> None:
        if self.element_type not in ELEMENTS:
            raise MoeconvError(f"The element type {self.element_type!r} is unknown. Use: {', '.join(ELEMENTS)}.")
        if self.scale_type is not None and self.scale_type not in SCALE_TYPES:
            raise MoeconvError(f"The scale type {self.scale_type!r} is unknown. Use: {', '.join(SCALE_TYPES)}.")

    @property
    def element(self) -> Element:
        return ELEMENTS[self.element_type]

    @property
    def scale(self) -> ScaleType | None:
        """The type of the block scales, or None if there are none."""
        return None if self.scale_type is None else SCALE_TYPES[self.scale_type]

    @property
    def largest(self) -> float:
        """The largest magnitude that can be expressed under a global scale or input scale of 1."""
        if self.scale is None:
            return self.element.largest
        return self.element.largest * self.scale.largest_under_global_scale

    @property
    def has_float_tiles(self) -> bool:
        """Whether float32 scales cover parts of rows. DeepGEMM rounds such scales, unless they are powers of two."""
        return self.scale_type == "f32" and self.block[1] > 0

    def keeps_scales_of(self, source: "Coding") -> bool:
        """Whether this coding can hold that source's codes under its own scales, in the dtype that they have.

        Its groups may be parts of the source's, and each then repeats the scale.
        """
        if self.scale is None or not self.scale.keeps_source_dtype or replace(source, block=self.block) != self:
            return False
        width, source_width = self.block[1], source.block[1]
        return width == source_width or (width > 0 and source_width % width == 0)

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the height and width of a block in such a matrix. Without block scales, it is the whole matrix."""
        if not self.block:
            return rows, columns
        height, width = self.block
        return height, width or columns

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the packed codes for weights `[..., rows, columns]`."""
        return (*shape[:-1], shape[-1] // self.element.codes_per_byte)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the block scales for weights `[..., rows, columns]`. Edge blocks may be partial."""
        *stack, rows, columns = shape
        height, width = self.block_of(rows, columns)
        return (*stack, math.ceil(rows / height), math.ceil(columns / width))


@dataclass(frozen=True)
class Search:
    """Where `--rounding search` looks for a block's scale."""

    offsets: tuple[int, ...]  # steps from the absmax scale, as the scale type defines them; the earlier wins a tie
    global_divisor: float | None = None  # the global scale is the matrix's largest magnitude divided by this

    def __post_init__(self) -> None:
        if self.offsets[:1] != (0,):
            raise MoeconvError(f"A search starts at the absmax scale. Put 0 first in its offsets, {self.offsets}.")


@dataclass(frozen=True)
class Format:
    """A file in `formats/`: how weights and activations are quantized, and how checkpoints store the result."""

    name: str
    summary: str
    coding: Coding  # of the weights
    activations: Literal["dynamic", "static", "unquantized"]
    error_bound: float  # the worst relative L2 error that valid rounding can give one run of weights
    max_kl: float  # where `eval` fails by default: several times what valid rounding gave on ordinary text
    schemes: tuple[Any, ...] = field(compare=False, repr=False)  # read by `models.dialects`; the default is first
    vectors: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # known answers for the encoders
    activation_coding: Coding | None = field(default=None, repr=False)  # of `[tokens, width]`, unless unquantized
    search: Search | None = None
    gptq_without_search: bool = False  # GPTQ suits it, though a search for scales would gain too little
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    calibrated: str | None = None  # the format that this one becomes when there is text to measure inputs on
    source_only: bool = False  # it is read, decoded and moved between dialects, but cannot be asked for by name
    # By group size, the names of the formats that come from the same file. `--group-size` chooses among them.
    group_variants: dict[int, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.activations != "unquantized" and self.activation_coding is None:
            raise MoeconvError(f"The format {self.name} has {self.activations} activations. Add `activation_coding`.")

    @property
    def fits_to_text(self) -> bool:
        """Whether GPTQ suits it."""
        return self.search is not None or self.gptq_without_search

    @property
    def takes_group_size(self) -> bool:
        """Whether its name leaves the group size open. The name of a variant, such as `int4-g64`, does not."""
        return self.name == next(iter(self.group_variants.values()), None)


@cache
def all_formats() -> dict[str, Format]:
    """Return every format that can be read, by name."""
    files = schema.data_files("formats")
    tables = {name: schema.read_toml(path) for name, path in files.items()}
    formats: dict[str, Format] = {}
    for name, path in files.items():
        table: dict[str, Any] = schema.inherit(tables, name) | {"name": name}
        groups = table.pop("groups", {})
        fmt = schema.build(Format, table, f"{path}: ")
        variants = _in_other_groups(fmt, table, groups, f"{path}: groups.") if groups else [fmt]
        formats |= {variant.name: variant for variant in variants}
    return formats


def _in_other_groups(fmt: Format, table: dict[str, Any], groups: dict[str, Any], where: str) -> list[Format]:
    """Return a format and one more for each `[groups.N]` table of its file, which holds the keys that differ.

    In their summary, `{group}` stands for the size.
    """
    variants = {fmt.coding.block[1]: fmt}
    for key, differences in groups.items():
        size = int(key)
        resized = {
            "name": f"{fmt.name}-g{size}" if size else f"{fmt.name}-channel",
            "coding": table["coding"] | {"block": [1, size]},
            "hidden_multiple": size or fmt.hidden_multiple,
            "intermediate_multiple": size or fmt.intermediate_multiple,
        }
        variants[size] = schema.build(Format, table | resized | differences, f"{where}{key}.")
    names = {size: variant.name for size, variant in variants.items() if not variant.source_only}
    return [
        replace(variant, summary=variant.summary.format(group=size or "row"), group_variants=names)
        for size, variant in variants.items()
    ]


def target_formats() -> dict[str, Format]:
    """Return the formats that a user can ask for, by name."""
    return {name: fmt for name, fmt in all_formats().items() if not fmt.source_only}
