"""The GPU path: launches the Triton kernels. Tile sizes are tuned on an H100."""

import traceback
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.numerics.backends import triton_kernels as kernels
from moeconv.numerics.backends.buffers import as_bytes, dense_matrices, empty_outputs
from moeconv.numerics.deviation import Deviation, run_length
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor, byte_values

DEVICES = ("cpu",) if triton.knobs.runtime.interpret else ("cuda",)
CAN_SEARCH = True

# Weights per program, and warps.
TUNING = {
    "amax": (16384, 8),
    "runs of bytes": (4096, 4),
    "runs of nibbles": (4096, 4),
    "search": (2048, 4),
    "tiles": (128 * 128, 8),
    "rows": (4096, 4),
    "measure": (4096, 4),
}


def scan(values: Tensor, flags: Tensor, flag: int) -> None:
    """Set `flags[flag]` if the tensor, of any shape, holds a NaN or an infinity. It does not wait for the GPU."""
    size, (tile, warps) = values.numel(), TUNING["amax"]
    _launch(kernels.scan, (triton.cdiv(size, tile),), warps, values.contiguous(), flags, flag, size, tile)


def amax(weights: Tensor, flags: Tensor | None = None, flag: int = 0) -> Tensor:
    """With `flags`, the same pass does the work of `scan`."""
    weights = dense_matrices(weights)
    size, (tile, warps) = weights[0].numel(), TUNING["amax"]
    peaks = weights.new_zeros(len(weights), dtype=torch.int32)
    grid = triton.cdiv(size, tile), len(weights)
    _launch(kernels.amax, grid, warps, weights, flags, flag, peaks, weights.stride(0), size, tile)
    return peaks.view(torch.float32)


def encode(
    weights: Tensor,
    coding: Coding,
    rounding: Rounding,
    global_scale: Tensor | None,
    flags: Tensor | None = None,
    flag: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """With `flags`, the same pass does the work of `scan`. Under a global scale it leaves that to `amax`."""
    weights = dense_matrices(weights)
    count, rows, columns = weights.shape
    codes, scales = empty_outputs(weights, coding)
    height, width = coding.block or (128, 128)
    native = has_native_fp8(weights.device)
    if width == 0:
        tile, warps = TUNING["rows"]
        piece = min(triton.next_power_of_2(columns), 512)
        _launch(
            kernels.encode_rows, (triton.cdiv(rows, tile // piece), count), warps,
            weights, flags, flag, as_bytes(codes), scales, weights.stride(0), rows, columns,
            rounding.power_of_two, native, tile // piece, piece, triton.cdiv(columns, piece),
        )  # fmt: skip
    elif scales is not None and height == 1:
        packed, offsets = coding.element.bits == 4, rounding.search and rounding.search.offsets
        tile, warps = TUNING["search" if offsets else "runs of nibbles" if packed else "runs of bytes"]
        outputs = codes.view(torch.int32 if packed else torch.uint8), as_bytes(scales)
        _launch(
            kernels.encode_runs, (triton.cdiv(rows * columns, tile), count), warps,
            weights, flags, flag, global_scale, *outputs, weights.stride(0), rows * columns // width,
            width, packed, coding.scale_type == "e8m0", offsets, native, tile // width,
        )  # fmt: skip
    else:
        grid = triton.cdiv(columns, width), triton.cdiv(rows, height), count
        _launch(
            kernels.encode_tiles, grid, TUNING["tiles"][1],
            weights, flags, flag, global_scale, as_bytes(codes), scales, weights.stride(0), rows, columns,
            height, width, rounding.power_of_two, native,
        )  # fmt: skip
    return codes, scales


def measure(weights: Tensor, quantized: QuantizedTensor) -> Deviation:
    weights, coding = dense_matrices(weights), quantized.coding
    count, rows, columns = weights.shape
    run, (tile, warps) = run_length(coding), TUNING["measure"]
    programs = triton.cdiv(rows * triton.cdiv(columns, run), tile // run)
    parts = weights.new_empty((count, programs, 4), dtype=torch.float32)
    table = byte_values(coding.element_type, weights.device)
    _launch(
        kernels.measure, (programs, count), warps,
        weights, as_bytes(quantized.codes).contiguous(), table, quantized.multipliers().contiguous(), parts,
        weights.stride(0), rows, columns, *coding.block_of(rows, columns), quantized.format.error_bound,
        table.shape[1], run, tile // run,
    )  # fmt: skip
    return Deviation.of_parts(parts)


@cache
def has_native_fp8(device: torch.device) -> bool:
    """SM89 has the conversion too, but there Triton goes through FP16, and so rounds twice."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _launch(kernel: Any, grid: tuple[int, ...], warps: int, weights: Tensor, *arguments: object) -> None:
    try:
        with torch.cuda.device_of(weights):
            # Fusing a multiply with an add would round differently from the other back ends.
            kernel[grid](weights, *arguments, num_warps=warps, enable_fp_fusion=False)
    except Exception as error:
        # An absent compiler, a wrong CC and absent headers each raise another type, so the origin decides.
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if "triton.runtime.build" not in modules:
            raise
        raise MoeconvError(
            f"Triton cannot build its launcher ({error!s:.100}). It needs a C compiler, Python's headers and a "
            "writable TRITON_CACHE_DIR. Install gcc and python3-dev, or quantize with --backend torch."
        ) from error
