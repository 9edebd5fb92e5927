"""The registry of formats. Each is one file in `formats/`; code asks for its properties, not its name."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from moeconv import schema
from moeconv.schema import data_files


@dataclass(frozen=True)
class Element:
    """A small float with a sign bit, subnormals and no infinity."""

    bits: int
    mantissa_bits: int
    min_exponent: int
    largest: float


E4M3 = Element(bits=8, mantissa_bits=3, min_exponent=-6, largest=448.0)
E2M1 = Element(bits=4, mantissa_bits=1, min_exponent=0, largest=6.0)
_ELEMENTS = {"e4m3": E4M3, "e2m1": E2M1}


@dataclass(frozen=True)
class Coding:
    """How a matrix becomes bytes. Formats that differ only in their activations share one."""

    element_type: Literal["e4m3", "e2m1"]
    block: tuple[int, ...] = ()  # rows and columns under one block scale; 0 columns is a whole row
    scale_type: Literal["f32", "e8m0", "e4m3"] | None = None
    global_scale: bool = False

    @property
    def element(self) -> Element:
        return _ELEMENTS[self.element_type]

    @property
    def largest(self) -> float:
        """The largest magnitude that a global or input scale of 1 can express."""
        return self.element.largest * (E4M3.largest if self.scale_type == "e4m3" else 1)

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        return (self.block[0], self.block[1] or columns) if self.block else (rows, columns)

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] * self.element.bits // 8)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, rows, columns = shape
        height, width = self.block_of(rows, columns)
        return (*stack, -(-rows // height), -(-columns // width))


@dataclass(frozen=True)
class Search:
    """Where `--rounding search` looks for a block's scale."""

    offsets: tuple[int, ...]  # from the absmax scale's code; the earlier one wins a tie
    global_divisor: float | None = None  # the global scale is amax over this


@dataclass(frozen=True)
class Format:
    name: str
    summary: str
    coding: Coding
    activations: Literal["dynamic", "static", "unquantized"]
    error_bound: float  # the worst relative L2 error that sound rounding can give one run of weights
    max_kl: float  # where `eval` fails by default: several times what sound rounding gave on ordinary text
    schemes: tuple[Any, ...] = field(compare=False, repr=False)  # for `moeconv.dialects`; the default first
    vectors: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    search: Search | None = None
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    calibrated: str | None = None  # the format that it becomes when there is text to measure inputs on
    source_only: bool = False  # read, decoded and moved between dialects, but not asked for by name


@cache
def all_formats() -> dict[str, Format]:
    files = data_files("formats")
    tables = {name: schema.read_toml(path) for name, path in files.items()}
    return {
        name: schema.build(Format, schema.inherit(tables, name) | {"name": name}, f"{path}: ")
        for name, path in files.items()
    }


def target_formats() -> dict[str, Format]:
    return {name: fmt for name, fmt in all_formats().items() if not fmt.source_only}
