"""One way to store a format, which is a `[[schemes]]` table in the format's file."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from moeconv import schema
from moeconv.models.families.family import Family
from moeconv.models.globs import matches
from moeconv.numerics.formats import Coding, Format, all_formats

Activations = Literal["dynamic", "static", "unquantized"]

# The parts of a weight that hold one number for a whole matrix.
SCALARS = ("global_scale", "input_scale")
# A part that only repeats the shape of the unquantized weight.
ORIGINAL_SHAPE = "original_shape"
# A part that gives the block of each column.
GROUP_INDEX = "group_index"
# A bias of zeros, which AutoGPTQ gives to routed experts that have none.
SPARE_BIAS = "spare_bias"


@dataclass(frozen=True)
class OwnStack:
    """How a family keeps quantized experts in the stacks of its unquantized release, with the scales beside them."""

    separator: str  # between a stack's name and a part's suffix
    # Globs of the stacks whose scalars are `[experts, 2]`: gate's, and then up's.
    scalars_by_half: tuple[str, ...] = ()
    # In place of input scales, it stores the largest input that they can hold, once for all experts.
    input_amax: bool = False

    def has_scalars_by_half(self, name: str) -> bool:
        return matches(name, self.scalars_by_half)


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
    own_stack: OwnStack | None = None  # a stacked scheme's other layout, and the only one written for its `families`
    second_skip_key: str | None = None  # under which the config repeats its skip list
    reads_skip_list: bool = True  # if not, the config means that all routed experts are quantized, and nothing else
    linears: bool = True  # if not, only routed experts can be stored this way
    read_only: bool = False  # it is never chosen as a dialect, though an output may keep it from its source
    families: tuple[str, ...] = ()  # if there are any, it is the own form of these families, and no other has it
    other_scale_dtypes: tuple[str, ...] = ()  # further dtypes in which the engines take the block scales
    # The engines for which a source's linears are kept in it, unasked, in a config that mixes formats. SGLang matches
    # such a config to the linears that it fuses in each family's own way, and often not at all.
    kept_for: tuple[str, ...] = ()

    # These two replace the format's, where the config asks for other activations with the same weights.
    activations: Activations | None = None
    activation_coding: Coding | None = None

    # These four are for a scheme to which a config hands its routed experts, while the linears have another.
    beside: tuple[str, ...] = ()  # the linears' formats beside which moeconv writes it
    mtp_format: str | None = None  # of the experts in MTP layers, if that is another
    otherwise: dict[str, Any] = field(default_factory=dict)  # the engines assume the scheme unless a config says this
    # By engine, the keys of `config` that it goes by, if the engines differ. One that is not named looks at the files.
    read_by: dict[str, tuple[str, ...]] = field(default_factory=dict)

    # Globs of the lookup tables that are stored this way, whatever the rest of the model is in. It holds nothing else.
    # A table's shards may share their parent's global scale.
    tables: tuple[str, ...] = ()
    model_config: dict[str, Any] = field(default_factory=dict)  # what the language model's own config says of them

    # Globs of the matrices that are a chunk of rows for each training rank, with blocks that begin anew in each.
    chunked: tuple[str, ...] = ()
    chunks_key: str | None = None  # the key of the config that gives their number
    chunks: int = 1  # that number, once a checkpoint's config has been read
    reordered: bool = False  # a checkpoint's config says that its blocks follow the `GROUP_INDEX` part

    # By engine. Only `moeconv.engines` reads these tables, as `SchemeRule`s.
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def format(self) -> Format:
        fmt = all_formats()[self.format_name]
        return _reordered(fmt) if self.reordered else fmt

    @property
    def served_format(self) -> Format:
        """The format, with the activations that the config asks for."""
        if self.activations is None:
            return self.format
        return replace(self.format, activations=self.activations, activation_coding=self.activation_coding)

    @property
    def largest_input(self) -> float:
        """The largest activation that an input scale of 1 holds."""
        return (self.served_format.activation_coding or self.format.coding).largest

    @property
    def label(self) -> str:
        """The text that a family's engine rules match with their globs. A family's own form has rules of its own."""
        if self.families or self.tables:
            return f"published {self.format_name}"
        return f"{self.format_name} {self.dialect}"

    @property
    def has_a_byte_per_nibble(self) -> bool:
        return self.format.coding.element.bits == 4 and self.config.get("format") == "int-quantized"

    def suits(self, family: str) -> bool:
        return not self.families or family in self.families

    def is_written_for(self, family: Family) -> bool:
        """Whether it has the form, stacked or per expert, in which moeconv writes this family's experts."""
        if own := own_stack_schemes(family.name):
            return self in own
        return not self.read_only and self.own_stack is None and self.stacked == family.stays_stacked

    def may_hold(self, module: str) -> bool:
        """Whether the scheme is meant for a module of this name."""
        if globs := self.tables or self.chunked:
            return matches(module, globs)
        return self.linears or not self.read_only or ".experts." in module


@cache
def schemes_of(fmt: Format) -> tuple[StorageScheme, ...]:
    """The format's schemes, with the default first."""
    where = f"formats/{fmt.name}.toml: schemes."
    return tuple(schema.build(StorageScheme, table | {"format_name": fmt.name}, where) for table in fmt.schemes)


def schemes_in(dialect: str) -> list[StorageScheme]:
    """The schemes that a config in this dialect can declare."""
    return [scheme for scheme in _all_schemes() if scheme.dialect == dialect and not scheme.tables]


def own_stack_schemes(family: str) -> list[StorageScheme]:
    return [scheme for scheme in _all_schemes() if scheme.own_stack and scheme.suits(family)]


def table_schemes() -> list[StorageScheme]:
    return [scheme for scheme in _all_schemes() if scheme.tables]


@cache
def _reordered(fmt: Format) -> Format:
    """It has a coding of its own, so that no kernel and no output takes its codes as they are."""
    return replace(fmt, coding=replace(fmt.coding, reordered=True))


def _all_schemes() -> list[StorageScheme]:
    return [scheme for fmt in all_formats().values() for scheme in schemes_of(fmt)]
