"""Names and recognizes the tensors of a weight that is stored as moeconv holds it: row-major, and not repacked."""

import math
from collections.abc import Mapping

from moeconv.models.dialects.scheme import ORIGINAL_SHAPE, SCALARS, StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

# Tools use both names for block scales, whichever their dialect has. `verify` reports the wrong one.
BLOCK_SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")
# A weight can be decoded without these.
OPTIONAL_PARTS = ("input_scale", ORIGINAL_SHAPE)
# Codes of this dtype hold our bytes, four to a little-endian word.
_WORDS = "I32"


def tensors(
    scheme: StorageScheme, module: str, shape: tuple[int, ...], scalar_shape: tuple[int, ...]
) -> dict[str, TensorInfo]:
    """By part, the tensors that are written for a weight of this shape."""
    separator = "_" if scheme.stacked else "."
    result = {}
    for part, suffix in scheme.suffixes.items():
        # A stack of matrices has a scalar for each.
        part_shape = (shape[:-2] or scalar_shape) if part in SCALARS else _part_shape(scheme, part, shape)
        result[part] = TensorInfo(module + separator + suffix, stored_dtype(scheme, part), part_shape)
    return result


def stored_dtype(scheme: StorageScheme, part: str) -> str:
    """The dtype under which a part is written."""
    coding = scheme.format.coding
    if part in scheme.dtypes:
        return scheme.dtypes[part]
    if part == "codes":
        return coding.element.stored_dtype
    if part == "block_scales" and coding.scale:
        return coding.scale.stored_dtype
    return "F32"


def recognize(scheme: StorageScheme, codes: TensorInfo, tensors: Mapping[str, TensorInfo]) -> StoredWeight | None:
    """The weight that has these codes, or None unless all the parts that it needs are there."""
    coding, suffix = scheme.format.coding, scheme.suffixes["codes"]
    own_dtype = stored_dtype(scheme, "codes")
    accepted = (_WORDS,) if own_dtype == _WORDS else (own_dtype, *coding.element.accepted_dtypes)
    if codes.dtype not in accepted or 0 in codes.shape:
        return None

    stored_shape = codes.shape
    if scheme.stacked:
        if not codes.name.endswith(f"_{suffix}") or len(stored_shape) != 4:
            return None
        stem = codes.name.removesuffix(suffix)
        name = stem.removesuffix("_")
        experts, rows, blocks, block_bytes = stored_shape
        stored_shape = experts, rows, blocks * block_bytes
    elif codes.name.endswith(f".{suffix}") and len(stored_shape) <= 3:
        stem = codes.name.removesuffix(suffix)
        name = f"{stem}weight"
    elif len(stored_shape) == 3:  # stacked experts, such as `gate_up_proj` with `gate_up_proj_scale_inv`
        name = codes.name
        stem = f"{name}_"
    else:
        return None

    shape = (*stored_shape[:-1], stored_shape[-1] * _bytes_per_item(scheme) * coding.element.codes_per_byte)
    block_height, block_width = coding.block_of(*shape[-2:])
    if coding.block and block_height == 1 and shape[-1] % block_width:
        return None
    if not scheme.may_hold(stem[:-1]):
        return None

    # Like the engines, this tries blocks by chunk before one grid for the whole matrix.
    if scheme.chunks > 1 and len(shape) == 2 and shape[0] % scheme.chunks == 0:
        block_rows = scheme.chunks * math.ceil(shape[0] // scheme.chunks / block_height)
        if parts := _find_parts(scheme, codes, stem, (block_rows * block_height, shape[1]), tensors):
            return StoredWeight(name, shape, parts, scheme, scheme.chunks)
    parts = _find_parts(scheme, codes, stem, shape, tensors)
    return StoredWeight(name, shape, parts, scheme) if parts else None


def _find_parts(
    scheme: StorageScheme, codes: TensorInfo, stem: str, shape: tuple[int, ...], tensors: Mapping[str, TensorInfo]
) -> dict[str, TensorInfo] | None:
    parts = {"codes": codes}
    for part in scheme.suffixes:
        if part == "codes":
            continue
        found = _find_part(scheme, part, stem, shape, tensors)
        if found is None and scheme.tables and part in SCALARS:
            parent = stem.rsplit(".", 2)[0]
            found = _find_part(scheme, part, f"{parent}.", shape, tensors)
        if found:
            parts[part] = found
        elif part not in OPTIONAL_PARTS:
            return None
    return parts


def _part_shape(scheme: StorageScheme, part: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    coding = scheme.format.coding
    if part == ORIGINAL_SHAPE:
        return (*shape[:-2], 2)  # the engines take each expert's row of every tensor of a stack
    if part != "codes":
        return coding.scales_shape(shape)
    codes_shape = coding.codes_shape(shape)
    if not scheme.stacked:
        return (*codes_shape[:-1], codes_shape[-1] // _bytes_per_item(scheme))
    blocks = coding.scales_shape(shape)[-1]
    return (*codes_shape[:-1], blocks, codes_shape[-1] // blocks)


def _bytes_per_item(scheme: StorageScheme) -> int:
    return 4 if scheme.dtypes.get("codes") == _WORDS else 1


def _find_part(
    scheme: StorageScheme, part: str, stem: str, shape: tuple[int, ...], tensors: Mapping[str, TensorInfo]
) -> TensorInfo | None:
    suffixes = [scheme.suffixes[part]]
    if part == "block_scales":
        suffixes += BLOCK_SCALE_SUFFIXES
    for suffix in suffixes:
        # Stacked experts have no `weight` in their names.
        for ending in (suffix, suffix.removeprefix("weight_")):
            tensor = tensors.get(stem + ending)
            if tensor and _fits(scheme, part, tensor, shape):
                return tensor
    return None


def _fits(scheme: StorageScheme, part: str, tensor: TensorInfo, shape: tuple[int, ...]) -> bool:
    if part in SCALARS:
        matrices = math.prod(shape[:-2])
        return tensor.dtype in FLOAT_DTYPES and math.prod(tensor.shape) in (1, matrices)
    if part == ORIGINAL_SHAPE:
        return tensor.dtype in ("I32", "I64") and tensor.shape == _part_shape(scheme, part, shape)
    coding = scheme.format.coding
    accepted: tuple[str, ...] = (stored_dtype(scheme, part),)
    if part == "block_scales" and coding.scale:
        accepted = (*coding.scale.accepted_dtypes, *scheme.other_scale_dtypes)
    # ModelOpt keeps FP8 block scales as `[rows, 1, columns, 1]`.
    return tensor.dtype in accepted and _squeezed(tensor.shape) == _squeezed(coding.scales_shape(shape))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
