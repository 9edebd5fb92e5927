"""Triton kernels over a stack of matrices. The last grid axis is the matrix, and `stride` is the step between two.

A NaN or an infinity gives a scale that is not finite. It also sets `flags[flag]`, unless `flags` is None.
"""

import triton
import triton.language as tl

from moeconv.numerics.backends.triton_math import (
    E8M0_NAN,
    SQUARED_STEP_SLACK,
    amax_of,
    divide,
    e4m3_codes,
    e4m3_scale_codes,
    e4m3_values,
    e8m0_inverses,
    e8m0_scale_codes,
    float_scale,
    int4_codes,
    int8_codes,
    is_not_finite,
    load_as_float32,
    maximum_keeping_nan,
    round_to_bfloat16,
    searched_int4_scales,
    searched_scale_codes,
    small_float_codes,
    to_bits,
)


@triton.jit(do_not_specialize=["flag"])
def amax(
    weights: tl.tensor, flags: tl.tensor, flag: int, amax_bits: tl.tensor, stride: int, size: int, TILE: tl.constexpr
) -> None:
    """Raise each matrix's entry of `amax_bits`, which starts at zero, to the bits of its largest magnitude."""
    matrix = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tile_amax = amax_of(load_as_float32(weights + matrix * stride + index, index < size), None)
    tl.atomic_max(amax_bits + matrix, to_bits(tile_amax), sem="relaxed")
    if flags is not None:
        tl.store(flags + flag, 1, is_not_finite(tile_amax))


@triton.jit(do_not_specialize=["flag"])
def encode_runs(
    weights: tl.tensor,
    flags: tl.tensor,
    flag: int,
    global_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: int,
    block_count: int,
    WIDTH: tl.constexpr,
    PACKED: tl.constexpr,
    E8M0: tl.constexpr,
    OFFSETS: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Encode `BLOCKS` blocks that are runs of one row, under E8M0 scales or else under E4M3 and a global scale.

    The codes are E2M1 in 32-bit words if `PACKED`, and otherwise E4M3. `OFFSETS` is None for absmax.
    """
    matrix = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < block_count
    index = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = load_as_float32(weights + matrix * stride + index, inside[:, None])
    block_amax = amax_of(values, 1)

    if E8M0:
        global_scale = 1.0
        scale_codes = e8m0_scale_codes(block_amax, PACKED)
    else:
        global_scale = tl.load(global_scales + matrix)
        scale_codes = e4m3_scale_codes(block_amax, global_scale, NATIVE)
    if OFFSETS is not None:
        scale_codes = searched_scale_codes(tl.abs(values), scale_codes, global_scale, E8M0, OFFSETS)
    stored_scales = scale_codes.to(tl.uint8)
    tl.store(scales + matrix * block_count + block, stored_scales, inside)

    if E8M0:
        if flags is not None:
            # Each block stores for itself, which spares a reduction over the program's warps.
            tl.store(flags + flag + tl.zeros_like(block), 1, stored_scales == E8M0_NAN)
        scaled = values * e8m0_inverses(scale_codes)[:, None]
    else:
        scaled = divide(values, (e4m3_values(scale_codes) * global_scale)[:, None], NATIVE)

    if PACKED:
        nibbles = small_float_codes(tl.minimum(tl.abs(scaled), 6.0), 1, 0) | tl.where(values < 0, 8, 0)
        _store_nibbles(codes, nibbles, matrix, block_count)
    else:
        tl.store(codes + matrix * block_count * WIDTH + index, e4m3_codes(scaled, NATIVE), inside[:, None])


@triton.jit(do_not_specialize=["flag"])
def encode_int4(
    weights: tl.tensor,
    flags: tl.tensor,
    flag: int,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: int,
    block_count: int,
    WIDTH: tl.constexpr,
    OFFSETS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Encode `BLOCKS` blocks that are runs of one row as INT4 in 32-bit words. `scales` takes the bits of BF16."""
    matrix = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < block_count
    index = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = load_as_float32(weights + matrix * stride + index, inside[:, None])
    block_amax = amax_of(values, 1)

    scale = round_to_bfloat16(float_scale(block_amax, 7.5, False))
    if OFFSETS is not None:
        scale = searched_int4_scales(values, scale, OFFSETS)
    # Rounding a NaN's bits may carry it into a zero.
    stored_scales = (to_bits(tl.where(is_not_finite(block_amax), block_amax, scale)) >> 16).to(tl.int16)
    tl.store(scales + matrix * block_count + block, stored_scales, inside)
    if flags is not None:
        tl.store(flags + flag + tl.zeros_like(block), 1, is_not_finite(block_amax))
    _store_nibbles(codes, int4_codes(values * tl.div_rn(1.0, scale)[:, None]), matrix, block_count)


@triton.jit
def _store_nibbles(codes: tl.tensor, nibbles: tl.tensor, matrix: tl.tensor, block_count: int) -> None:
    """Store this program's 4-bit codes `[blocks, width]`, eight to a word."""
    WORDS_PER_BLOCK: tl.constexpr = nibbles.shape[1] // 8
    WORDS: tl.constexpr = nibbles.shape[0] * WORDS_PER_BLOCK
    words = tl.sum(tl.reshape(nibbles, (WORDS, 8)) << (4 * tl.arange(0, 8)[None, :]), 1)
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    tl.store(codes + matrix * block_count * WORDS_PER_BLOCK + word, words, word < block_count * WORDS_PER_BLOCK)


@triton.jit(do_not_specialize=["flag"])
def encode_tiles(
    weights: tl.tensor,
    flags: tl.tensor,
    flag: int,
    global_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: int,
    rows: int,
    columns: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Encode a tile as E4M3 under its own float32 scale, or under the global scale if `scales` is None."""
    matrix = tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    index = row * columns + column
    values = load_as_float32(weights + matrix * stride + index, inside)
    if scales is None:
        scale = tl.load(global_scales + matrix)
    else:
        tile_amax = amax_of(values, None)
        scale = float_scale(tile_amax, 448.0, POWER_OF_TWO)
        if flags is not None:
            tl.store(flags + flag, 1, is_not_finite(tile_amax))
        tile = (matrix * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.store(scales + tile, scale)
    encoded = e4m3_codes(divide(values, scale, NATIVE), NATIVE)
    tl.store(codes + matrix * rows * columns + index, encoded, inside)


@triton.jit(do_not_specialize=["flag"])
def encode_rows(
    weights: tl.tensor,
    flags: tl.tensor,
    flag: int,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: int,
    rows: int,
    columns: int,
    INTEGER: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Encode rows as INT8 or E4M3 under a float32 scale each.

    They come in `STEPS` pieces, so any width will do. The first piece stays in registers, and the rest are read twice.
    """
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    sources = weights + matrix * stride + (row * columns + column)
    targets = codes + matrix * rows * columns + (row * columns + column)
    first_inside = (row < rows) & (column < columns)
    first_values = load_as_float32(sources, first_inside)
    row_amax = amax_of(first_values, 1)[:, None]
    for step in range(1, STEPS):
        values = load_as_float32(sources + step * WIDTH, (row < rows) & (step * WIDTH + column < columns))
        row_amax = maximum_keeping_nan(row_amax, amax_of(values, 1)[:, None])

    scale = float_scale(row_amax, 127.0 if INTEGER else 448.0, POWER_OF_TWO)
    tl.store(scales + matrix * rows + row, scale, row < rows)
    if flags is not None:
        tl.store(flags + flag + tl.zeros_like(row), 1, is_not_finite(row_amax))

    tl.store(targets, _byte_codes(first_values, scale, INTEGER, NATIVE), first_inside)
    for step in range(1, STEPS):
        inside = (row < rows) & (step * WIDTH + column < columns)
        values = load_as_float32(sources + step * WIDTH, inside)
        tl.store(targets + step * WIDTH, _byte_codes(values, scale, INTEGER, NATIVE), inside)


@triton.jit
def _byte_codes(values: tl.tensor, scale: tl.tensor, INTEGER: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    if INTEGER:
        return int8_codes(values * tl.div_rn(1.0, scale))
    else:
        return e4m3_codes(divide(values, scale, NATIVE), NATIVE)


@triton.jit
def measure(
    weights: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    multipliers: tl.tensor,
    row_peaks: tl.tensor,
    figures: tl.tensor,
    stride: int,
    rows: int,
    columns: int,
    height: int,
    width: int,
    error_bound: float,
    HALF_STEP_SHARE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Decode `RUNS` runs of `RUN` weights through `table`, and write the four figures of a `Deviation` for them.

    `HALF_STEP_SHARE` is None unless the codes are integers. It is a share of `row_peaks`, or without those of the run's
    own largest magnitude.
    """
    matrix = tl.program_id(1).to(tl.int64)
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    runs_per_row = tl.cdiv(columns, RUN)
    row = run // runs_per_row
    first_column = run % runs_per_row * RUN
    column = first_column + tl.arange(0, RUN)[None, :]
    inside = (row < rows) & (column < columns)
    index = row * columns + column

    source = load_as_float32(weights + matrix * stride + index, inside)
    byte = tl.load(codes + matrix * (rows * columns // PER_BYTE) + index // PER_BYTE, inside, other=0)
    block = (matrix * tl.cdiv(rows, height) + row // height) * tl.cdiv(columns, width) + first_column // width
    scale = tl.load(multipliers + block, row < rows, other=0.0)
    difference = tl.load(table + byte.to(tl.int32) * PER_BYTE + index % PER_BYTE) * scale - source
    error = tl.sum(difference * difference, 1)
    squares = source * source
    energy = tl.sum(squares, 1)
    allowed = error_bound * error_bound * energy
    if HALF_STEP_SHARE is not None:
        if row_peaks is None:
            peak = amax_of(source, 1)[:, None]
        else:
            peak = tl.load(row_peaks + matrix * rows + row, row < rows, other=0.0)
        half_step = peak * HALF_STEP_SHARE
        allowed = tl.minimum(allowed, tl.sum(tl.minimum(squares, half_step * half_step), 1) * SQUARED_STEP_SLACK)

    own_figures = figures + (matrix * tl.num_programs(0) + tl.program_id(0)) * 4
    tl.store(own_figures, tl.sum(error))
    tl.store(own_figures + 1, tl.sum(energy))
    tl.store(own_figures + 2, tl.maximum(tl.max(error - allowed), 0.0))
    tl.store(own_figures + 3, amax_of(source, None))
