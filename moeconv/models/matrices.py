"""Moves matrices between stored weights, in any scheme, and `[experts, out, in]` stacks in memory.

A stack comes from several 2-D weights that are stored alike, or from the range `experts` of a single 3-D weight.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import GROUP_INDEX, ORIGINAL_SHAPE, SCALARS, SPARE_BIAS
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.integer_parts import follow_group_index, require_no_bias, require_symmetric
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo, rows_of
from moeconv.storage.tensors import CPU, TORCH_DTYPES, read_stack

# Places in the output, and the tensor whose bytes fill them in order.
Piece = tuple[list[TensorInfo], Tensor]
# By name, the output's tensors with their shards and offsets.
Placed = Mapping[str, TensorInfo]
# A matrix of this size is worth a read of its own.
_LARGE_MATRIX_BYTES = 8 * 2**20


def load_weight(folder: Path, weight: StoredWeight, device: torch.device | None = None) -> Tensor:
    """One whole weight of any shape, decoded to float32."""
    return dequantize(load_matrices(folder, [weight], device or CPU)).float().view(weight.shape)


def load_matrices(
    folder: Path, weights: Sequence[StoredWeight], device: torch.device, experts: range | None = None
) -> Matrices:
    first = weights[0]
    shape = (len(experts), *first.shape[1:]) if experts else (len(weights), *first.shape)

    def read(part: str) -> Tensor:
        tensors = [weight.parts[part] for weight in weights]
        return read_stack(folder, _places(tensors, first, experts), device)

    if first.scheme is None:
        return read("values").view(shape)
    dialect, fmt = DIALECTS[first.scheme.dialect], first.scheme.format
    coding = fmt.coding

    def load_part(part: str, dtype: str, part_shape: tuple[int, ...]) -> Tensor:
        stored = dialect.load_part(first, part, read(part))
        if _holds_exponents_as_floats(first, part):
            stored = stored.to(torch.float8_e8m0fnu)
        return _with_dtype(stored, TORCH_DTYPES[dtype]).reshape(part_shape)

    parts = {}
    if coding.scale and first.chunks > 1:
        # No grid of blocks fits the whole matrix, so each row gets its block's scales.
        height, width = coding.block
        by_chunk = (len(weights), first.chunks, shape[1] // first.chunks, shape[2])
        scales = load_part("block_scales", coding.scale.stored_dtype, coding.scales_shape(by_chunk))
        parts["block_scales"] = scales.repeat_interleave(height, 2)[:, :, : by_chunk[2]].flatten(1, 2)
        fmt = replace(fmt, coding=replace(coding, block=(1, width)))
    elif coding.scale:
        dtype = first.parts["block_scales"].dtype if coding.scale.keeps_source_dtype else coding.scale.stored_dtype
        parts["block_scales"] = load_part("block_scales", dtype, coding.scales_shape(shape))
    if "zero_points" in first.parts:
        parts["zero_points"] = load_part("zero_points", "F32", coding.scales_shape(shape))
        if not coding.zero_points:
            require_symmetric(weights, parts.pop("zero_points"))
    if biases := [weight.parts[SPARE_BIAS] for weight in weights if SPARE_BIAS in weight.parts]:
        require_no_bias(biases[0].name, read_stack(folder, biases, device))
    stack = QuantizedTensor(
        fmt,
        codes=load_part("codes", coding.element.stored_dtype, coding.codes_shape(shape)),
        global_scale=load_scalars(folder, weights, "global_scale", device, experts),
        **parts,
    )
    indexed = [weight.parts[GROUP_INDEX] for weight in weights if GROUP_INDEX in weight.parts]
    return follow_group_index(weights, stack, read_stack(folder, indexed, device)) if indexed else stack


def load_interleaved(
    folder: Path, stacks: Mapping[str, Sequence[StoredWeight]], device: torch.device
) -> dict[str, Tensor]:
    """Read all projections of small, unquantized experts at once. The result is empty for any other experts.

    Files hold them expert by expert, so this takes a few large reads where one for each matrix would be slow.
    """
    if any(weights[0].scheme for weights in stacks.values()):
        return {}
    first = {projection: weights[0].parts["values"] for projection, weights in stacks.items()}
    are_alike = len({(tensor.dtype, tensor.nbytes) for tensor in first.values()}) == 1
    if not are_alike or first["up"].nbytes > _LARGE_MATRIX_BYTES:
        return {}
    file_order = sorted(stacks, key=lambda projection: first[projection].offset)
    by_expert = zip(*(stacks[projection] for projection in file_order), strict=True)
    tensors = [weight.parts["values"] for expert in by_expert for weight in expert]
    values = read_stack(folder, tensors, device).view(len(stacks["up"]), len(file_order), -1)
    return {name: values[:, position].unflatten(1, first[name].shape) for position, name in enumerate(file_order)}


def load_scalars(
    folder: Path, weights: Sequence[StoredWeight], part: str, device: torch.device, experts: range | None = None
) -> Tensor | None:
    """A global or input scale for each matrix, as a float32 multiplier. None unless every weight has this part.

    A stack that has a global scale for gate and another for up gives `[experts, 2]`, which `stacking.split` divides.
    """
    first = weights[0]
    if first.scheme is None or any(part not in weight.parts for weight in weights):
        return None
    values = read_stack(folder, [weight.parts[part] for weight in weights], device).flatten().float()
    if stack := first.scheme.own_stack:
        if part == "input_scale" and stack.input_amax:
            values = values / first.scheme.format.coding.largest
        elif stack.has_scalars_by_half(first.name):
            values = values.view(-1, 2).amax(1) if part == "input_scale" else values.view(-1, 2)
    if experts:  # a stacked weight has one scalar for each expert, or one for all
        values = values.expand(first.shape[0], *values.shape[1:])[experts.start : experts.stop].contiguous()
    return values.reciprocal() if first.scheme.reciprocal else values


def matrix_pieces(
    weights: Sequence[StoredWeight], matrices: Matrices, placed: Placed, experts: range | None = None
) -> Iterator[Piece]:
    """What to write for every part of these weights but their input scales."""
    first = weights[0]
    for part, tensor in first.parts.items():
        if part == "input_scale":
            continue
        if part == ORIGINAL_SHAPE:
            if not experts or experts.start == 0:
                yield _shape_piece(first, [placed[weight.parts[part].name] for weight in weights])
            continue
        values = dequantize(matrices, TORCH_DTYPES[tensor.dtype]) if part == "values" else getattr(matrices, part)
        yield _piece(weights, part, values, placed, experts)


def scalar_pieces(
    weights: Sequence[StoredWeight], part: str, values: Tensor, placed: Placed, experts: range | None = None
) -> Iterator[Piece]:
    """What to write for one scalar part. There is nothing if the weights' scheme does not store it."""
    if part in weights[0].parts:
        yield _piece(weights, part, values, placed, experts)


def stored_part(weight: StoredWeight, part: str, values: Tensor) -> Tensor:
    """Turn one part of a stack from moeconv's convention into that of the weight's scheme."""
    if weight.scheme:
        if part in SCALARS and weight.scheme.reciprocal:
            values = values.reciprocal()
        if part in SCALARS and (stack := weight.scheme.own_stack):
            if part == "input_scale" and stack.input_amax:
                values = values.amax(0, keepdim=True) * weight.scheme.format.coding.largest
            elif stack.has_scalars_by_half(weight.name):
                values = values.repeat_interleave(2)
        values = DIALECTS[weight.scheme.dialect].store_part(weight, part, values)
        if _holds_exponents_as_floats(weight, part):
            values = values.view(torch.float8_e8m0fnu)
    return _with_dtype(values, TORCH_DTYPES[weight.parts[part].dtype])


def original_shapes(weight: StoredWeight, count: int, device: torch.device) -> Tensor:
    """The part that repeats the unquantized shape, for `count` weights like this one."""
    part = weight.parts[ORIGINAL_SHAPE]
    *experts, dimensions = part.shape
    sizes = torch.tensor(weight.shape[-dimensions:], dtype=torch.int32 if part.dtype == "I32" else torch.int64)
    # Without `non_blocking`, the copy would wait for all that the GPU has yet to do.
    return sizes.repeat(count, *experts, 1).to(device, non_blocking=True)


def _holds_exponents_as_floats(weight: StoredWeight, part: str) -> bool:
    is_exponent = part == "block_scales" and weight.format is not None and weight.format.coding.scale_type == "e8m0"
    return is_exponent and weight.parts[part].dtype in FLOAT_DTYPES


def _piece(weights: Sequence[StoredWeight], part: str, values: Tensor, placed: Placed, experts: range | None) -> Piece:
    tensors = [placed[weight.parts[part].name] for weight in weights]
    return _places(tensors, weights[0], experts), stored_part(weights[0], part, values)


def _shape_piece(weight: StoredWeight, places: list[TensorInfo]) -> Piece:
    """It is written as bytes, because 64-bit integers are no dtype of a weight."""
    as_bytes = [place._replace(dtype="U8", shape=(place.nbytes,)) for place in places]
    return as_bytes, original_shapes(weight, len(places), CPU).view(torch.uint8)


def _places(tensors: list[TensorInfo], weight: StoredWeight, experts: range | None) -> list[TensorInfo]:
    """The tensors themselves, or the bytes of these experts within a stacked weight's one tensor."""
    if not experts:
        return tensors
    (whole,) = tensors
    count = weight.shape[0]
    by_expert = whole._replace(shape=(count, math.prod(whole.shape) // count))
    return [rows_of(by_expert, experts.start, experts.stop)]


def _with_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes keep their bits under any one-byte dtype, and in int32 words. Other numbers keep their values."""
    if tensor.itemsize == dtype.itemsize == 1:
        return tensor.view(dtype)
    if {tensor.dtype, dtype} in ({torch.int32, torch.uint8}, {torch.int32, torch.int8}):
        return tensor.contiguous().view(dtype)
    return tensor.to(dtype)
