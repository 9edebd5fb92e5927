"""A weight as a checkpoint stores it: codes with their scales, or plain values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from moeconv.models.dialects.scheme import SCALARS, StorageScheme
from moeconv.numerics.formats import Format
from moeconv.storage.header import TensorInfo, rows_of

# The endings of the tensors that hold the scales of a quantized KV cache.
KV_CACHE_SCALES = (
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
    "_fake_quantizer.qscale_act",
    "_proj.output_scale",
    ".prob_output_scale",
    "_cache.scale",
)
# llm-compressor may store these beside them, although such a cache is symmetric.
KV_CACHE_ZERO_POINTS = (".k_zero_point", ".v_zero_point", ".q_zero_point")
_WEIGHTS_IN_A_BAND = 2**24


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """The name and the shape are those that the weight would have if it were not quantized."""

    name: str
    shape: tuple[int, ...]
    parts: Mapping[str, TensorInfo]  # by the keys of the scheme's suffixes, or just "values" without a scheme
    scheme: StorageScheme | None = None
    chunks: int = 1  # the blocks begin anew in each of this many equal runs of rows

    @property
    def format(self) -> Format | None:
        return self.scheme.format if self.scheme else None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def is_table(self) -> bool:
        """Whether it is a quantized lookup table. One of those can be larger than all the memory there is."""
        return self.scheme is not None and bool(self.scheme.tables)

    def bands(self) -> list[range]:
        """Divide a lookup table's rows into ranges that are small enough to decode at once."""
        count = self.shape[0]
        step = math.ceil(_WEIGHTS_IN_A_BAND / math.prod(self.shape[1:]))
        return [range(start, min(start + step, count)) for start in range(0, count, step)]

    def rows(self, band: range) -> "StoredWeight":
        """These rows of a lookup table, quantized or not. No block of a table is higher than one row."""
        parts = {
            part: tensor if part in SCALARS else rows_of(tensor, band.start, band.stop)
            for part, tensor in self.parts.items()
        }
        return replace(self, shape=(len(band), *self.shape[1:]), parts=parts)
