"""Between stored weights, in any spelling, and stacks in memory.

A stack is either several 2-D weights of one kind, or the range `chosen` of a single 3-D weight.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from moeconv.models.dialects.scheme import SCALARS
from moeconv.models.dialects.stored import StoredWeight
from moeconv.numerics.tensor import CODE_DTYPES, SCALE_DTYPES, Matrices, QuantizedTensor, dequantize
from moeconv.storage.header import TensorInfo
from moeconv.storage.tensors import TORCH_DTYPES, read_stack, rows_of

# Places in the output, and the tensor whose bytes fill them in order.
Piece = tuple[list[TensorInfo], Tensor]
Placed = Mapping[str, TensorInfo]
_WORTH_A_READ = 8 * 2**20


def load_matrices(
    folder: Path, weights: Sequence[StoredWeight], device: torch.device, chosen: range | None = None
) -> Matrices:
    first = weights[0]
    shape = (len(chosen or weights), *first.shape[1 if chosen else 0 :])

    def read(part: str) -> Tensor:
        return read_stack(folder, _spans([weight.parts[part] for weight in weights], first, chosen), device)

    if first.format is None:
        return read("values").view(shape)
    coding, scales = first.format.coding, None
    if coding.scale_type:
        scales = _retype(read("block_scales"), SCALE_DTYPES[coding.scale_type]).view(coding.scales_shape(shape))
    codes = read("codes").view(CODE_DTYPES[coding.element_type]).view(coding.codes_shape(shape))
    return QuantizedTensor(first.format, codes, scales, load_scalars(folder, weights, "global_scale", device, chosen))


def load_interleaved(
    folder: Path, stacks: Mapping[str, Sequence[StoredWeight]], device: torch.device
) -> dict[str, Tensor] | None:
    """Small, plain 2-D weights, in a few large reads: expert by expert, as files hold them. None for any others."""
    if any(weights[0].format for weights in stacks.values()):
        return None
    first = {name: weights[0].parts["values"] for name, weights in stacks.items()}
    (_, size), *unlike = {(tensor.dtype, tensor.nbytes) for tensor in first.values()}
    if unlike or size > _WORTH_A_READ:
        return None
    order = sorted(stacks, key=lambda name: first[name].offset)
    tensors = [
        weight.parts["values"] for expert in zip(*map(stacks.__getitem__, order), strict=True) for weight in expert
    ]
    values = read_stack(folder, tensors, device).view(len(tensors) // len(order), len(order), -1)
    return {name: values[:, at].unflatten(1, first[name].shape) for at, name in enumerate(order)}


def load_scalars(
    folder: Path, weights: Sequence[StoredWeight], part: str, device: torch.device, chosen: range | None = None
) -> Tensor | None:
    """One multiplier per matrix, or None unless every weight has this part."""
    first = weights[0]
    if first.scheme is None or any(part not in weight.parts for weight in weights):
        return None
    values = read_stack(folder, [weight.parts[part] for weight in weights], device).flatten().float()
    if chosen:
        values = values.expand(first.shape[0])[chosen.start : chosen.stop].contiguous()
    return values.reciprocal() if first.scheme.reciprocal else values


def matrix_pieces(
    weights: Sequence[StoredWeight], matrices: Matrices, placed: Placed, chosen: range | None = None
) -> Iterator[Piece]:
    """Everything but the input scales."""
    first = weights[0]
    for part, stored in first.parts.items():
        if part == "global_scale":
            yield from scalar_pieces(weights, part, getattr(matrices, part), placed, chosen)
        elif part not in SCALARS:
            places = _spans([placed[weight.parts[part].name] for weight in weights], first, chosen)
            values = dequantize(matrices, TORCH_DTYPES[stored.dtype]) if part == "values" else getattr(matrices, part)
            yield places, stored_part(first, part, values)


def scalar_pieces(
    weights: Sequence[StoredWeight], part: str, values: Tensor, placed: Placed, chosen: range | None = None
) -> Iterator[Piece]:
    first = weights[0]
    if first.scheme and part in first.parts:
        places = _spans([placed[weight.parts[part].name] for weight in weights], first, chosen)
        yield places, stored_part(first, part, values)


def stored_part(weight: StoredWeight, part: str, values: Tensor) -> Tensor:
    """From the one convention in memory to the spelling's."""
    divides = part in SCALARS and weight.scheme is not None and weight.scheme.reciprocal
    return _retype(values.reciprocal() if divides else values, TORCH_DTYPES[weight.parts[part].dtype])


def _spans(tensors: list[TensorInfo], weight: StoredWeight, chosen: range | None) -> list[TensorInfo]:
    if not chosen:
        return tensors
    (whole,) = tensors
    by_matrix = whole._replace(shape=(weight.shape[0], math.prod(whole.shape) // weight.shape[0]))
    return [rows_of(by_matrix, chosen.start, chosen.stop)]


def _retype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes keep their bits under any one-byte dtype; wider scales keep their values."""
    return tensor.view(dtype) if tensor.itemsize == dtype.itemsize == 1 else tensor.to(dtype)
