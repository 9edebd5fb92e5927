"""One way to store a format: a `[[spellings]]` table of its file."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_args

from moeconv import schema
from moeconv.models.families.family import Family
from moeconv.numerics.formats import Format, all_formats
from moeconv.numerics.tensor import CODE_DTYPES, SCALE_DTYPES
from moeconv.storage.header import TensorInfo
from moeconv.storage.tensors import DTYPE_NAMES

Engine = Literal["vllm", "sglang", "trtllm"]
ENGINES: tuple[str, ...] = get_args(Engine)
SCALARS = ("global_scale", "input_scale")


@dataclass(frozen=True, eq=False)
class StorageScheme:
    format_name: str
    dialect: str
    engines: tuple[Engine, ...]  # those that load it
    suffixes: dict[str, str]  # for codes, block_scales, global_scale and input_scale
    config: dict[str, Any]  # what the dialect puts in its config for this format
    only_families: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by engine
    never_mixed_in: tuple[Engine, ...] = ()  # engines that load it only as a checkpoint's single format
    power_of_two_config: dict[str, Any] = field(default_factory=dict)
    reciprocal: bool = False  # the scalars divide
    stacked: bool = False  # `<name>_<suffix>` holds all experts, with codes as `[E, N, blocks, bytes]`
    reads_skip_list: bool = True  # if not, the engines quantize every expert layer and nothing else
    read_only: bool = False  # other tools write it, and moeconv does not
    dtypes: dict[str, str] = field(default_factory=dict)  # by part, where they are not the usual ones
    also_taken: dict[str, tuple[Engine, ...]] = field(default_factory=dict)  # other suffixes, and who takes each
    shared_skip_stops_fusion: bool = False  # SGLang then leaves an unquantized shared expert apart
    linears: bool = True  # if not, it serves for routed experts only
    unquantized_mtp: bool = False  # SGLang builds MTP layers unquantized whatever the config says

    @property
    def format(self) -> Format:
        return all_formats()[self.format_name]

    def loads_in(self, family: Family, mixed: bool = False) -> list[str]:
        return [
            engine
            for engine in self.engines
            if not (mixed and engine in self.never_mixed_in)
            and family.name in self.only_families.get(engine, (family.name,))
            and family.loads(engine, self.format_name, self.dialect)
        ]

    def tensors(self, module: str, shape: tuple[int, ...], scalar_shape: tuple[int, ...]) -> dict[str, TensorInfo]:
        """What is stored for a weight of this logical shape."""
        coding = self.format.coding
        codes = coding.codes_shape(shape)
        if self.stacked:
            blocks = coding.scales_shape(shape)[-1]
            codes = (*codes[:-1], blocks, codes[-1] // blocks)
        stored = dict.fromkeys(SCALARS, ("F32", scalar_shape))
        stored["codes"] = DTYPE_NAMES[CODE_DTYPES[coding.element_type]], codes
        if coding.scale_type:
            stored["block_scales"] = DTYPE_NAMES[SCALE_DTYPES[coding.scale_type]], coding.scales_shape(shape)
        stored |= {part: (dtype, stored[part][1]) for part, dtype in self.dtypes.items()}
        joint = "_" if self.stacked else "."
        return {part: TensorInfo(module + joint + suffix, *stored[part]) for part, suffix in self.suffixes.items()}


@cache
def schemes_of(fmt: Format) -> tuple[StorageScheme, ...]:
    """The default first."""
    where = f"formats/{fmt.name}.toml: spellings."
    return tuple(schema.build(StorageScheme, table | {"format_name": fmt.name}, where) for table in fmt.schemes)


def schemes_in(dialect: str) -> list[StorageScheme]:
    return [each for fmt in all_formats().values() for each in schemes_of(fmt) if each.dialect == dialect]
