"""Where compressed-tensors stores integer weights otherwise than moeconv holds them.

`pack-quantized` gives 8-bit codes an offset too, and packs zero points along the rows. `int-quantized` gives each
4-bit code a byte of its own.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from moeconv.errors import Malformed
from moeconv.models.dialects import row_major
from moeconv.models.dialects.scheme import GROUP_INDEX, StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

_GROUP_INDEX_SUFFIX = "weight_g_idx"


def tensors(scheme: StorageScheme, module: str, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
    parts = row_major.tensors(scheme, module, shape, scalar_shape=(1,))
    if zeros := parts.get("zero_points"):
        parts["zero_points"] = zeros._replace(shape=_packed_shape(scheme, zeros.shape))
    return parts


def recognize(scheme: StorageScheme, codes: TensorInfo, stored: Mapping[str, TensorInfo]) -> StoredWeight | None:
    """It shows the tensors to `row_major` in the shapes that they have in memory."""
    module = codes.name.rpartition(".")[0]
    in_memory = {codes.name: codes}
    if scheme.has_a_byte_per_nibble:
        if codes.dtype != "I8" or codes.shape[-1] % 2:
            return None
        in_memory[codes.name] = codes._replace(dtype="U8", shape=(*codes.shape[:-1], codes.shape[-1] // 2))
    if zeros := stored.get(f"{module}.{scheme.suffixes.get('zero_points')}"):
        unpacked = (*codes.shape[:-1], *zeros.shape[-1:])
        if not zeros.shape or zeros.shape != _packed_shape(scheme, unpacked):
            return None
        in_memory[zeros.name] = zeros._replace(shape=unpacked)
    weight = row_major.recognize(scheme, in_memory[codes.name], ChainMap(in_memory, stored))  # type: ignore[arg-type]
    if weight is None:
        return None

    parts = {part: stored[tensor.name] for part, tensor in weight.parts.items()}
    index = stored.get(f"{module}.{_GROUP_INDEX_SUFFIX}")
    if index and index.dtype == "I32" and index.shape == weight.shape[1:]:
        parts[GROUP_INDEX] = index
    elif scheme.reordered:
        return None
    return replace(weight, parts=parts)


def load_part(weight: StoredWeight, scheme: StorageScheme, part: str, stored: Tensor) -> Tensor:
    from moeconv.models.dialects import words

    bits = scheme.format.coding.element.bits
    if part == "zero_points":
        by_group = stored.view(-1, *weight.parts[part].shape[-2:]).mT
        return words.without_offset(words.unpack(by_group, bits)[..., : weight.shape[-2]].mT.contiguous(), bits)
    if part == "codes" and scheme.has_a_byte_per_nibble:
        if stored.min() < -8 or stored.max() > 7:
            message = f"{weight.parts[part].name}, or another expert's beside it, holds codes that need over 4 bits."
            raise Malformed("config-mismatch", weight.module, f"{message} Correct the config, or quantize it again.")
        return words.pack((stored + 8).byte(), bits)
    if part == "codes" and weight.parts[part].dtype == "I32":
        return words.as_element_bytes(stored, bits)
    return stored


def store_part(weight: StoredWeight, scheme: StorageScheme, part: str, values: Tensor) -> Tensor:
    from torch.nn.functional import pad

    from moeconv.models.dialects import words

    bits = scheme.format.coding.element.bits
    if part == "zero_points":
        by_group = pad((values + 2 ** (bits - 1)).byte().mT, (0, -values.shape[-2] % (32 // bits)))
        return words.as_words(words.pack(by_group, bits)).mT
    if part == "codes" and weight.parts[part].dtype == "I32":
        return words.as_element_bytes(values, bits)
    return values


def _packed_shape(scheme: StorageScheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    *stack, rows, groups = shape
    return (*stack, math.ceil(rows * scheme.format.coding.element.bits / 32), groups)
