"""The compiled CPU path: numba kernels that release the GIL, on a pool of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.numerics.backends import cpu_kernels as kernels
from moeconv.numerics.backends.buffers import as_bytes, dense_matrices, empty_outputs
from moeconv.numerics.backends.cpu_vectors import LANES
from moeconv.numerics.deviation import Deviation, run_length
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor, byte_values

DEVICES = ("cpu",)
CAN_SEARCH = True

_SLICE_ROWS = 1024  # a multiple of every block's height
_SCALE_KINDS = {
    None: kernels.NO_SCALE,
    "f32": kernels.F32_SCALE,
    "e8m0": kernels.E8M0_SCALE,
    "e4m3": kernels.E4M3_SCALE,
}


def amax(weights: Tensor) -> Tensor:
    bits = _bits(weights)
    peaks = np.empty((len(bits), _slice_count(bits)), np.int32)

    def work(matrix: int, part: int, rows: slice) -> None:
        peaks[matrix, part] = kernels.amax_bits(bits[matrix, rows])

    _in_parallel(work, bits)
    return torch.from_numpy(peaks.max(1).view(np.float32))


def encode(
    weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    padded = _whole_runs(weights)
    bits = _bits(padded)
    codes, scales = empty_outputs(padded, coding)
    code_bytes = as_bytes(codes).numpy()
    scale_bytes = np.empty((*bits.shape[:2], 0), np.uint8) if scales is None else as_bytes(scales).numpy()
    height, width = coding.block_of(_SLICE_ROWS, bits.shape[2])
    kind = kernels.POWER_OF_TWO_SCALE if rounding.power_of_two else _SCALE_KINDS[coding.scale_type]
    outer = np.ones(len(bits), np.float32) if global_scale is None else global_scale.numpy()
    offsets = np.array(rounding.search.offsets if rounding.search else (), np.int32)
    largest = np.float32(coding.element.largest)

    def work(matrix: int, _part: int, rows: slice) -> None:
        outputs = code_bytes[matrix, rows], scale_bytes[matrix, rows.start // height :]
        kernels.encode(bits[matrix, rows], height, width, kind, largest, outer[matrix], offsets, *outputs)

    _in_parallel(work, bits)
    return codes[..., : weights.shape[2]].contiguous(), scales


def measure(weights: Tensor, quantized: QuantizedTensor) -> Deviation:
    bits, coding = _bits(weights), quantized.coding
    codes = _whole_runs(as_bytes(quantized.codes), 8 // coding.element.bits).contiguous().numpy()
    multipliers = quantized.multipliers().contiguous().numpy()
    table = byte_values(coding.element_type, weights.device).numpy()
    table = table.view(f"f{table[0].nbytes}").ravel()  # a byte's values move as one word
    height, width = coding.block_of(*bits.shape[1:])
    limits = height, width, run_length(coding), np.float32(quantized.format.error_bound)
    parts = np.empty((len(bits), _slice_count(bits), 4), np.float32)

    def work(matrix: int, part: int, rows: slice) -> None:
        scales = multipliers[matrix, rows.start // height :]
        kernels.measure(bits[matrix, rows], codes[matrix, rows], table, scales, *limits, parts[matrix, part])

    _in_parallel(work, bits)
    return Deviation.of_parts(torch.from_numpy(parts))


def _bits(weights: Tensor) -> kernels.Array:
    if weights.dtype == torch.bfloat16:
        return dense_matrices(_whole_runs(weights)).view(torch.uint16).numpy()
    return dense_matrices(_whole_runs(weights).float()).view(torch.uint32).numpy()


def _whole_runs(stack: Tensor, weights_per_item: int = 1) -> Tensor:
    """Only the 8-bit formats with float scales allow a width that needs this padding."""
    missing = -stack.shape[2] % (LANES // weights_per_item)
    return pad(stack, (0, missing)) if missing else stack


def _slice_count(bits: kernels.Array) -> int:
    return -(-bits.shape[1] // _SLICE_ROWS)


def _in_parallel(work: Callable[[int, int, slice], None], bits: kernels.Array) -> None:
    """Call `work(matrix, part, rows)` for every slice of every matrix."""
    parts = _slice_count(bits)
    threads = min(torch.get_num_threads(), len(bits) * parts)

    def share(thread: int) -> None:
        for index in range(thread, len(bits) * parts, threads):
            matrix, part = divmod(index, parts)
            work(matrix, part, slice(part * _SLICE_ROWS, (part + 1) * _SLICE_ROWS))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(share, range(threads)))
