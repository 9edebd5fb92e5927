"""What every dialect provides: its config, its tensors' names, and the bytes in those tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from moeconv.models.dialects import own_stacks, row_major
from moeconv.models.dialects.scheme import StorageScheme, schemes_in
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

Config = dict[str, Any]


@dataclass(frozen=True)
class Contents:
    """What a quantization config has to declare."""

    modules: dict[StorageScheme, list[str]]  # a layer's routed experts count as one module, `<block>.experts`
    skip: list[str]  # the modules that stay unquantized
    dtype: str  # of the unquantized tensors
    power_of_two: bool = False


class Dialect(ABC):
    """A tool's way to store quantized weights.

    By default the tensors hold our own bytes under the scheme's names. A dialect that packs, transposes or reorders
    them overrides the four methods from `tensors` to `store_part`.
    """

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]  # its values of `quant_method`
    keys: ClassVar[tuple[str, ...]]  # the keys of its config that moeconv reads, or knows not to change the model
    scalar_shape: ClassVar[tuple[int, ...]] = ()
    mixes_formats: ClassVar[bool] = True  # whether one config can declare several formats
    only_on_request: ClassVar[bool] = False  # it is written only where the user names it
    # Whether `settings_of` also says which modules are left out. Otherwise each engine has a reader of the skip list.
    has_module_rules: ClassVar[bool] = False

    @abstractmethod
    def declare(self, contents: Contents) -> Config:
        """Write the `quantization_config`."""

    @abstractmethod
    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        """Whether a `quantization_config`, from any tool, announces this scheme."""

    def claims(self, config: Config) -> bool:
        """Whether a config is in this dialect, though its `quant_method` is another's."""
        return False

    def declared(self, config: Config, family: str | None = None) -> list[StorageScheme]:
        """The schemes that the config announces for this family, or for any."""
        schemes = (scheme for scheme in schemes_in(self.name) if family is None or scheme.suits(family))
        return [scheme for scheme in schemes if self.declares(config, scheme)]

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        """The kinds of quantization that the config names, and that none of the declared schemes is."""
        return []

    def unread_tensors(self, tensors: Mapping[str, TensorInfo]) -> str | None:
        """The start of a sentence, if the tool has stored tensors in a way that moeconv does not read."""
        return None

    def extra_files(self, config: Config, contents: Contents) -> dict[str, Config]:
        """The JSON files that the dialect has beside `config.json`, by name."""
        return {}

    def unknown_settings(self, config: Config) -> list[str]:
        """The settings that may make the model compute something else than its decoded weights do."""
        return unknown_keys(config, ("quant_method", *self.keys))

    def is_rotated(self, config: Config) -> bool:
        """Whether the stored weights are in another basis than those of the model that they came from."""
        return False

    def method(self, config: Config, scheme: StorageScheme) -> str:
        """The name of the code with which an engine reads this config."""
        return self.name

    def target_lists(self, config: Config) -> list[Any]:
        """The lists of module patterns, if the config quantizes only what they match. They are untrusted."""
        return []

    def listed_modules(self, config: Config) -> list[str] | None:
        """The modules that are quantized, if the config names each one in full."""
        return None

    def settings_of(self, config: Config, module: str) -> Config | None:
        """The config as it holds for one module, or None if it leaves that module unquantized."""
        return config

    def lists_modules(self, config: Config) -> bool:
        """Whether the config says which modules are quantized, so that no engine asks the shards."""
        return False

    def tensors(self, scheme: StorageScheme, module: str, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
        """By part, the tensors that are written for a weight of this shape."""
        if scheme.own_stack:
            return own_stacks.tensors(scheme, scheme.own_stack, module, shape)
        return row_major.tensors(scheme, module, shape, self.scalar_shape)

    def recognize(
        self, scheme: StorageScheme, codes: TensorInfo, tensors: Mapping[str, TensorInfo]
    ) -> StoredWeight | None:
        """The weight that has these codes, or None unless all that the scheme needs is among `tensors`."""
        if scheme.own_stack:
            return own_stacks.recognize(scheme, scheme.own_stack, codes, tensors)
        return row_major.recognize(scheme, codes, tensors)

    def load_part(self, weight: StoredWeight, part: str, stored: Tensor) -> Tensor:
        """Turn a part's tensors, stacked on a new first axis, into the bytes and order that moeconv uses in memory.

        The caller gives the result its dtype and shape.
        """
        return stored

    def store_part(self, weight: StoredWeight, part: str, values: Tensor) -> Tensor:
        """The inverse of `load_part`. `values` has a first axis over matrices."""
        return values


class ReadOnlyDialect(Dialect):
    """One that moeconv reads and never writes. It is no choice of `--dialect`, and its schemes are `read_only`."""

    def declare(self, contents: Contents) -> Config:
        raise AssertionError(f"An output was planned in {self.name}, which moeconv only reads")


def tables(value: Any) -> list[Config]:
    """The tables in an untrusted mapping of names to tables."""
    if not isinstance(value, dict):
        return []
    return [item for item in value.values() if isinstance(item, dict)]


def unknown_keys(table: Config, known: tuple[str, ...], prefix: str = "") -> list[str]:
    """A key that is null, false or empty switches nothing on, and does not count."""
    return [prefix + key for key, value in table.items() if value and key not in known]
