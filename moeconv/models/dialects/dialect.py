"""What every dialect provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from moeconv.models.dialects.scheme import StorageScheme, schemes_in
from moeconv.storage.header import TensorInfo

Config = dict[str, Any]


@dataclass(frozen=True)
class Contents:
    """What a config has to declare."""

    modules: dict[StorageScheme, list[str]]  # a layer's routed experts are one module, `<block>.experts`
    skip: list[str]
    dtype: str
    power_of_two: bool = False


class Dialect(ABC):
    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]  # its values of `quant_method`
    scalar_shape: ClassVar[tuple[int, ...]] = ()
    mixes_formats: ClassVar[bool] = True
    keys: ClassVar[tuple[str, ...]]  # of its config: those that moeconv reads, or knows not to change the model

    @abstractmethod
    def declare(self, contents: Contents) -> Config:
        """The `quantization_config`."""

    @abstractmethod
    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        """Whether a `quantization_config`, from any tool, announces this spelling."""

    def unknown_settings(self, config: Config) -> list[str]:
        """The settings that may make the model compute something else than its decoded weights do."""
        return unknown_keys(config, ("quant_method", *self.keys))

    def is_rotated(self, config: Config) -> bool:
        """Whether the stored weights are in another basis than those of the model that they came from."""
        return False

    def extra_files(self, config: Config, contents: Contents) -> dict[str, Config]:
        return {}

    def declared(self, config: Config) -> list[StorageScheme]:
        return [scheme for scheme in schemes_in(self.name) if self.declares(config, scheme)]

    def tensors(self, scheme: StorageScheme, module: str, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
        return scheme.tensors(module, shape, self.scalar_shape)


def tables(value: Any) -> list[Config]:
    """The tables in an untrusted mapping of names to tables."""
    return [item for item in value.values() if isinstance(item, dict)] if isinstance(value, dict) else []


def unknown_keys(table: Config, known: tuple[str, ...], prefix: str = "") -> list[str]:
    """A key that is null, false or empty switches nothing on."""
    return [prefix + key for key, value in table.items() if value and key not in known]
