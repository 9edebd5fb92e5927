"""A weight as a checkpoint stores it: codes with their scales, or plain values."""

from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.models.dialects.scheme import StorageScheme
from moeconv.numerics.formats import Format
from moeconv.storage.header import TensorInfo

# The endings of the tensors that hold the scales of a quantized KV cache.
KV_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale")


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """The name and the shape are those that the weight would have if it were not quantized."""

    name: str
    shape: tuple[int, ...]
    parts: Mapping[str, TensorInfo]  # by the keys of the scheme's suffixes, or just "values" without a scheme
    scheme: StorageScheme | None = None

    @property
    def format(self) -> Format | None:
        return self.scheme.format if self.scheme else None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())
