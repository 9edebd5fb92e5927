"""The compiled CPU back end. Its numba kernels release the GIL, and run on a pool of threads."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.backends import BACKENDS, torch_backend
from moeconv.numerics.backends import cpu_kernels as kernels
from moeconv.numerics.backends.buffers import as_bytes, contiguous_matrices, empty_outputs, has_partial_runs
from moeconv.numerics.backends.cpu_vectors import LANES
from moeconv.numerics.deviation import Deviation, half_step_share, run_length
from moeconv.numerics.elements import Integer
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor

_FACTS = BACKENDS["cpu"]

# A thread takes this many rows of a matrix at a time. It is a multiple of every block's height.
_SLICE_ROWS = 1024
_SCALE_KINDS = {
    None: kernels.NO_SCALE,
    "f32": kernels.F32_SCALE,
    "bf16": kernels.BF16_SCALE,
    "e8m0": kernels.E8M0_SCALE,
    "e4m3": kernels.E4M3_SCALE,
}


def amax(weights: Tensor) -> Tensor:
    bits = _weight_bits(weights)
    amax_bits = np.empty((len(bits), _slice_count(bits)), np.int32)

    def scan_slice(matrix: int, slice_index: int, rows: slice) -> None:
        amax_bits[matrix, slice_index] = kernels.amax_bits(bits[matrix, rows])

    _for_each_slice(scan_slice, bits)
    return torch.from_numpy(amax_bits.max(1).view(np.float32))


def encode(
    weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if not _FACTS.supports(coding, rounding) or has_partial_runs(weights, coding):
        return torch_backend.encode(weights, coding, rounding, global_scale)

    padded = _pad_to_whole_vectors(weights)
    bits = _weight_bits(padded)
    count, row_count, columns = bits.shape
    codes, scales = empty_outputs(padded, coding)
    code_bytes = as_bytes(codes).numpy()
    scale_bytes = np.empty((count, row_count, 0), np.uint8) if scales is None else as_bytes(scales).numpy()
    height, width = coding.block_of(_SLICE_ROWS, columns)
    scale_kind = kernels.POWER_OF_TWO_SCALE if rounding.power_of_two else _SCALE_KINDS[coding.scale_type]
    largest_element = np.float32(coding.element.largest)
    global_scales = np.ones(count, np.float32) if global_scale is None else global_scale.numpy()
    offsets = np.array(rounding.search.offsets if rounding.search else (), np.int32)

    def encode_slice(matrix: int, _slice_index: int, rows: slice) -> None:
        slice_bits = bits[matrix, rows]
        slice_codes = code_bytes[matrix, rows]
        slice_scales = scale_bytes[matrix, rows.start // height :]
        if rounding.search:
            slice_bits, slice_codes, slice_scales = _join_rows(
                [slice_bits, slice_codes, scale_bytes[matrix, rows]], columns // width
            )
        kernels.encode(
            weights=slice_bits,
            height=height,
            width=width,
            integers=isinstance(coding.element, Integer),
            scale_kind=scale_kind,
            largest_element=largest_element,
            global_scale=global_scales[matrix],
            offsets=offsets,
            codes=slice_codes,
            scales=slice_scales,
        )

    _for_each_slice(encode_slice, bits)
    return codes[..., : weights.shape[2]].contiguous(), scales


def measure(weights: Tensor, quantized: QuantizedTensor) -> Deviation:
    coding = quantized.coding
    if not _FACTS.supports(coding) or has_partial_runs(weights, coding) or quantized.zero_points is not None:
        return torch_backend.measure(weights, quantized)

    bits = _weight_bits(weights)
    count, row_count, columns = bits.shape
    codes = _pad_to_whole_vectors(as_bytes(quantized.codes), coding.element.codes_per_byte).contiguous().numpy()
    multipliers = quantized.multipliers().contiguous().numpy()
    byte_values = coding.element.byte_values(weights.device).numpy()
    table = byte_values.view(f"f{byte_values[0].nbytes}").ravel()  # a byte's values move as one word
    height, width = coding.block_of(row_count, columns)
    run = run_length(coding)
    error_bound = np.float32(quantized.format.error_bound)
    figures = np.empty((count, _slice_count(bits), 4), np.float32)

    def measure_slice(matrix: int, slice_index: int, rows: slice) -> None:
        kernels.measure(
            weights=bits[matrix, rows],
            codes=codes[matrix, rows],
            table=table,
            multipliers=multipliers[matrix, rows.start // height :],
            height=height,
            width=width,
            run_length=run,
            error_bound=error_bound,
            half_step_share=np.float32(half_step_share(coding) or 0),
            figures=figures[matrix, slice_index],
        )

    _for_each_slice(measure_slice, bits)
    return Deviation.of_parts(torch.from_numpy(figures))


def _weight_bits(weights: Tensor) -> kernels.Array:
    """Return the weights as the kernels read them: the bits of BF16 or of FP32, in padded, contiguous matrices."""
    padded = _pad_to_whole_vectors(weights)
    if padded.dtype == torch.bfloat16:
        return contiguous_matrices(padded).view(torch.uint16).numpy()
    return contiguous_matrices(padded.float()).view(torch.uint32).numpy()


def _pad_to_whole_vectors(stack: Tensor, weights_per_item: int = 1) -> Tensor:
    """Pad rows with zeros to a multiple of `LANES` weights. Only 8-bit codes under float scales can need it."""
    missing = -stack.shape[2] % (LANES // weights_per_item)
    return pad(stack, (0, missing)) if missing else stack


def _join_rows(arrays: list[kernels.Array], blocks_per_row: int) -> list[kernels.Array]:
    """View several rows of each array as one. A search takes a row's blocks 16 at a time, and a row may have only 4."""
    rows = len(arrays[0])
    joined = math.gcd(rows, LANES // math.gcd(LANES, blocks_per_row))
    return [array.reshape(rows // joined, -1) for array in arrays]


def _slice_count(bits: kernels.Array) -> int:
    return math.ceil(bits.shape[1] / _SLICE_ROWS)


def _for_each_slice(work: Callable[[int, int, slice], None], bits: kernels.Array) -> None:
    """Call `work(matrix, slice_index, rows)` for every slice of every matrix, on as many threads as torch uses."""
    slices_per_matrix = _slice_count(bits)
    slice_total = len(bits) * slices_per_matrix
    thread_count = min(torch.get_num_threads(), slice_total)

    def do_share(thread: int) -> None:
        for index in range(thread, slice_total, thread_count):
            matrix, slice_index = divmod(index, slices_per_matrix)
            top = slice_index * _SLICE_ROWS
            work(matrix, slice_index, slice(top, top + _SLICE_ROWS))

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(do_share, range(thread_count)))
