"""Names and recognizes the tensors of routed experts that are stacked in their family's own way."""

import math
from collections.abc import Mapping

from moeconv.models.dialects.row_major import OPTIONAL_PARTS, stored_dtype
from moeconv.models.dialects.scheme import ORIGINAL_SHAPE, SCALARS, OwnStack, StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo


def tensors(scheme: StorageScheme, stack: OwnStack, name: str, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
    """By part, the tensors that are written for a stack `[experts, out, in]`."""
    coding = scheme.format.coding
    scalars = (shape[0], 2) if stack.has_scalars_by_half(name) else (shape[0],)
    shapes = {
        "codes": coding.codes_shape(shape),
        "block_scales": coding.scales_shape(shape),
        "global_scale": scalars,
        "input_scale": (1,) if stack.input_amax else scalars,
        ORIGINAL_SHAPE: (len(shape),),
    }
    result = {}
    for part, suffix in scheme.suffixes.items():
        part_name = name + stack.separator + suffix if suffix else name
        result[part] = TensorInfo(part_name, stored_dtype(scheme, part), shapes[part])
    return result


def recognize(
    scheme: StorageScheme, stack: OwnStack, codes: TensorInfo, stored: Mapping[str, TensorInfo]
) -> StoredWeight | None:
    """The weight that has these codes, or None unless its parts are there in the shapes that the engines take."""
    element = scheme.format.coding.element
    if ".experts." not in codes.name or len(codes.shape) != 3 or 0 in codes.shape:
        return None
    experts, rows, stored_columns = codes.shape
    shape = experts, rows, stored_columns * element.codes_per_byte
    if shape[-1] % scheme.format.coding.block[1]:
        return None
    parts = {}
    for part, expected in tensors(scheme, stack, codes.name, shape).items():
        found = stored.get(expected.name)
        if found is None and part in OPTIONAL_PARTS:
            continue
        if found is None or not _fits(part, found, expected):
            return None
        parts[part] = found
    return StoredWeight(codes.name, shape, parts, scheme)


def _fits(part: str, found: TensorInfo, expected: TensorInfo) -> bool:
    if part == ORIGINAL_SHAPE:
        return found.shape == expected.shape and found.dtype in ("I32", "I64")
    if part in SCALARS:
        are_single = math.prod(found.shape) == math.prod(expected.shape) == 1
        return found.dtype in FLOAT_DTYPES and (are_single or found.shape == expected.shape)
    return (found.dtype, found.shape) == (expected.dtype, expected.shape)
