"""The GPU back end, which launches the Triton kernels."""

import traceback
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.numerics.backends import BACKENDS, torch_backend
from moeconv.numerics.backends import triton_kernels as kernels
from moeconv.numerics.backends.buffers import as_bytes, contiguous_matrices, empty_outputs, has_partial_runs
from moeconv.numerics.deviation import Deviation, half_step_share, run_length
from moeconv.numerics.elements import INT4, INT8
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor

_FACTS = BACKENDS["triton"]


@dataclass(frozen=True)
class _Tile:
    """The share of one program of a kernel."""

    weights: int
    warps: int


# These were tuned on an H100.
_AMAX_TILE = _Tile(weights=16384, warps=8)
_ABSMAX_TILE = _Tile(weights=4096, warps=4)
_SEARCH_TILE = _Tile(weights=2048, warps=4)
_MEASURE_TILE = _Tile(weights=4096, warps=4)
_SQUARE_TILE_SHAPE = (128, 128)
_SQUARE_TILE_WARPS = 8

_INT4_ABSMAX_TILE = _ABSMAX_TILE
_INT4_SEARCH_TILE = _SEARCH_TILE
_ROWS_TILE = _ABSMAX_TILE


def amax(weights: Tensor, flags: Tensor | None = None, flag: int = 0) -> Tensor:
    """Return each matrix's largest magnitude. With `flags`, a NaN or an infinity sets `flags[flag]`."""
    weights = contiguous_matrices(weights)
    count, rows, columns = weights.shape
    amax_bits = weights.new_zeros(count, dtype=torch.int32)
    grid = (triton.cdiv(rows * columns, _AMAX_TILE.weights), count)
    _launch(
        kernels.amax,
        grid,
        _AMAX_TILE.warps,
        weights=weights,
        flags=flags,
        flag=flag,
        amax_bits=amax_bits,
        stride=weights.stride(0),
        size=rows * columns,
        TILE=_AMAX_TILE.weights,
    )
    return amax_bits.view(torch.float32)


@dataclass(frozen=True)
class _Encoding:
    """The inputs and the outputs of one call of `encode`. Each method launches the kernel for one shape of block."""

    weights: Tensor
    coding: Coding
    rounding: Rounding
    global_scale: Tensor | None
    flags: Tensor | None
    flag: int
    codes: Tensor

    def launch_for_rows(self, scales: Tensor) -> None:
        count, rows, columns = self.weights.shape
        piece_width = min(triton.next_power_of_2(columns), _ROWS_TILE.weights)
        height = _ROWS_TILE.weights // piece_width
        self._launch(
            kernels.encode_rows,
            (triton.cdiv(rows, height), count),
            _ROWS_TILE.warps,
            codes=as_bytes(self.codes),
            scales=scales,
            rows=rows,
            columns=columns,
            INTEGER=self.coding.element is INT8,
            POWER_OF_TWO=self.rounding.power_of_two,
            NATIVE=has_native_fp8(self.weights.device),
            HEIGHT=height,
            WIDTH=piece_width,
            STEPS=triton.cdiv(columns, piece_width),
        )

    def launch_for_runs(self, scales: Tensor) -> None:
        count, rows, columns = self.weights.shape
        width = self.coding.block[1]
        search = self.rounding.search
        tile = _SEARCH_TILE if search else _ABSMAX_TILE
        packed = self.coding.element.codes_per_byte == 2
        self._launch(
            kernels.encode_runs,
            (triton.cdiv(rows * columns, tile.weights), count),
            tile.warps,
            global_scales=self.global_scale,
            codes=self.codes.view(torch.int32 if packed else torch.uint8),
            scales=as_bytes(scales),
            block_count=rows * columns // width,
            WIDTH=width,
            PACKED=packed,
            E8M0=self.coding.scale_type == "e8m0",
            OFFSETS=search.offsets if search else None,
            NATIVE=has_native_fp8(self.weights.device),
            BLOCKS=tile.weights // width,
        )

    def launch_for_int4(self, scales: Tensor) -> None:
        count, rows, columns = self.weights.shape
        width = self.coding.block[1]
        search = self.rounding.search
        tile = _INT4_SEARCH_TILE if search else _INT4_ABSMAX_TILE
        self._launch(
            kernels.encode_int4,
            (triton.cdiv(rows * columns, tile.weights), count),
            tile.warps,
            codes=self.codes.view(torch.int32),
            scales=scales.view(torch.int16),
            block_count=rows * columns // width,
            WIDTH=width,
            OFFSETS=search.offsets if search else None,
            BLOCKS=tile.weights // width,
        )

    def launch_for_tiles(self, scales: Tensor | None) -> None:
        count, rows, columns = self.weights.shape
        height, width = self.coding.block or _SQUARE_TILE_SHAPE
        self._launch(
            kernels.encode_tiles,
            (triton.cdiv(columns, width), triton.cdiv(rows, height), count),
            _SQUARE_TILE_WARPS,
            global_scales=self.global_scale,
            codes=as_bytes(self.codes),
            scales=scales,
            rows=rows,
            columns=columns,
            HEIGHT=height,
            WIDTH=width,
            POWER_OF_TWO=self.rounding.power_of_two,
            NATIVE=has_native_fp8(self.weights.device),
        )

    def _launch(self, kernel: Any, grid: tuple[int, ...], warps: int, **arguments: object) -> None:
        _launch(
            kernel,
            grid,
            warps,
            weights=self.weights,
            flags=self.flags,
            flag=self.flag,
            stride=self.weights.stride(0),
            **arguments,
        )


def encode(
    weights: Tensor,
    coding: Coding,
    rounding: Rounding,
    global_scale: Tensor | None,
    flags: Tensor | None = None,
    flag: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Return the packed codes and the block scales.

    With `flags`, the same pass sets `flags[flag]` if it meets a NaN or an infinity. Under a global scale it leaves
    that to `amax`.
    """
    if not _FACTS.supports(coding, rounding) or has_partial_runs(weights, coding):
        if flags is not None:
            amax(weights, flags, flag)
        return torch_backend.encode(weights, coding, rounding, global_scale)

    weights = contiguous_matrices(weights)
    codes, scales = empty_outputs(weights, coding)
    encoding = _Encoding(
        weights=weights,
        coding=coding,
        rounding=rounding,
        global_scale=global_scale,
        flags=flags,
        flag=flag,
        codes=codes,
    )
    if scales is None or coding.block[0] > 1:
        encoding.launch_for_tiles(scales)
    elif coding.block[1] == 0:
        encoding.launch_for_rows(scales)
    elif coding.element is INT4:
        encoding.launch_for_int4(scales)
    else:
        encoding.launch_for_runs(scales)
    return codes, scales


def measure(weights: Tensor, quantized: QuantizedTensor) -> Deviation:
    coding = quantized.coding
    if not _FACTS.supports(coding) or has_partial_runs(weights, coding) or quantized.zero_points is not None:
        return torch_backend.measure(weights, quantized)

    weights = contiguous_matrices(weights)
    count, rows, columns = weights.shape
    height, width = coding.block_of(rows, columns)
    run = run_length(coding)
    runs_per_program = _MEASURE_TILE.weights // run
    program_count = triton.cdiv(rows * triton.cdiv(columns, run), runs_per_program)
    figures = weights.new_empty((count, program_count, 4), dtype=torch.float32)
    share = half_step_share(coding)
    row_peaks = None
    if share is not None and width > run:
        row_peaks = torch.linalg.vector_norm(weights, torch.inf, dim=2).float().contiguous()
    _launch(
        kernels.measure,
        (program_count, count),
        _MEASURE_TILE.warps,
        weights=weights,
        codes=as_bytes(quantized.codes).contiguous(),
        table=coding.element.byte_values(weights.device),
        multipliers=quantized.multipliers().contiguous(),
        row_peaks=row_peaks,
        figures=figures,
        stride=weights.stride(0),
        rows=rows,
        columns=columns,
        height=height,
        width=width,
        error_bound=quantized.format.error_bound,
        HALF_STEP_SHARE=share,
        PER_BYTE=coding.element.codes_per_byte,
        RUN=run,
        RUNS=runs_per_program,
    )
    return Deviation.of_parts(figures)


@cache
def has_native_fp8(device: torch.device) -> bool:
    """Return whether to use the GPU's conversion to E4M3. SM89 has one, but Triton rounds twice there, through FP16."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _launch(kernel: Any, grid: tuple[int, ...], warps: int, weights: Tensor, **arguments: object) -> None:
    try:
        with torch.cuda.device_of(weights):
            # Fusing a multiply with an add would round differently from the other back ends.
            kernel[grid](weights, **arguments, num_warps=warps, enable_fp_fusion=False)
    except Exception as error:
        # An absent compiler, a wrong CC and absent headers each raise another type, so the origin decides.
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if "triton.runtime.build" not in modules:
            raise
        raise MoeconvError(
            f"Triton cannot build its launcher ({error!s:.100}). It needs a C compiler, Python's headers and a "
            "writable TRITON_CACHE_DIR. Install gcc and python3-dev, or quantize with --backend torch."
        ) from error
