"""Numba loops over one contiguous matrix, whose width is a multiple of a vector's 16 lanes.

Weights arrive as unsigned integers, which are BF16's or FP32's bits. Magnitudes are compared as bits too, so a NaN
is the largest. Values that are typed `Vector` come from `cpu_vectors`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit

from moeconv.numerics.backends.cpu_vectors import (
    LANES,
    filled,
    from_bits,
    largest,
    load,
    look_up,
    store,
    store_nibbles,
    to_bits,
    to_floats,
    total,
    where,
)
from moeconv.numerics.deviation import SQUARED_STEP_SLACK
from moeconv.numerics.scales import E4M3_MAX, E4M3_MIN_NORMAL, E4M3_ONE, E8M0_MAX, MIN_FLOAT_SCALE

Array = np.ndarray[Any, Any]
Vector = Any

NO_SCALE, F32_SCALE, POWER_OF_TWO_SCALE, E8M0_SCALE, E4M3_SCALE, BF16_SCALE = range(6)

# These are masks of a float32's fields, and the bits of 1.0.
_MAGNITUDE = 0x7FFFFFFF
_EXPONENT = 0x7F800000
_MANTISSA = 0x007FFFFF
_ONE = 0x3F800000
# Adding this rounds a small float32 to an integer, ties to even, and leaves its two's complement in the low bits.
_INTEGER_SHIFTER = 1.5 * 2**23

# Helpers are compiled without reference counting, which would cost two atomic operations for each array passed.
_inlined = njit(error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _compiled(function: Callable[..., Any]) -> Any:
    kernel = njit(nogil=True, error_model="numpy")(function)
    # With a read-only installation and no writable home, numba has nowhere to cache. Each run then compiles anew.
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


@_inlined
def _load_float_bits(weights: Array, index: int) -> Vector:
    """Load 16 weights as the bits of float32 values."""
    return load(weights, index) << (32 - 8 * weights.itemsize)


@_inlined
def _small_float_codes(values: Vector, mantissa_bits: int, min_exponent: int, limit: float) -> Vector:
    """Return the codes of a small float type that are nearest to the magnitudes of `values`.

    Adding a float whose last place is one step of the small type makes the hardware round to even.
    """
    clamped = min(to_bits(values) & _MAGNITUDE, to_bits(filled(limit)))
    lowest_exponent = (min_exponent + 127) << 23
    exponent = max(clamped & _EXPONENT, lowest_exponent)
    shifter = exponent + ((23 - mantissa_bits) << 23)
    steps = to_bits(from_bits(clamped) + from_bits(shifter)) - shifter
    return steps + ((exponent - lowest_exponent) >> (23 - mantissa_bits))


@_inlined
def _e4m3_magnitude_codes(values: Vector) -> Vector:
    return _small_float_codes(values, 3, -6, 448.0)


@_inlined
def _e2m1_magnitude_codes(values: Vector) -> Vector:
    return _small_float_codes(values, 1, 0, 6.0)


@_inlined
def _shifted_integers(values: Vector, half_range: int) -> Vector:
    """Return the nearest integers from `-half_range` to `half_range - 1`, with `_INTEGER_SHIFTER` added."""
    return min(max(values, -half_range), half_range - 1) + _INTEGER_SHIFTER


@_inlined
def _round_to_bfloat16(bits: Vector) -> Vector:
    """Round the bits of float32 values to BF16's precision, ties to even."""
    return (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000


@_inlined
def _absmax_scales(amax_bits: Vector, scale_kind: int, largest_element: Any, global_scale: Any) -> Vector:
    """Return the scales of 16 blocks as they are stored: as codes, or as the bits of float32 values."""
    if scale_kind == E8M0_SCALE:
        # A mantissa above the largest element's carries into the exponent.
        exponents = (amax_bits - to_bits(filled(largest_element)) + _MANTISSA + _ONE) >> 23
        return min(max(exponents, 0), E8M0_MAX)
    if scale_kind == E4M3_SCALE:
        wanted = from_bits(amax_bits) / (largest_element * global_scale)
        is_zero = (to_bits(wanted) & _MAGNITUDE) < 1
        return where(is_zero, E4M3_ONE, max(_e4m3_magnitude_codes(wanted), 1))
    bits = to_bits(max(from_bits(amax_bits) / largest_element, MIN_FLOAT_SCALE))
    if scale_kind == POWER_OF_TWO_SCALE:
        bits = (bits + _MANTISSA) & _EXPONENT
    if scale_kind == BF16_SCALE:
        bits = _round_to_bfloat16(bits)
    return where(amax_bits < 1, _ONE, bits)


@_inlined
def _scale_values(stored: Vector, scale_kind: int) -> Vector:
    if scale_kind == E8M0_SCALE:
        return from_bits(max(stored << 23, 1 << 22))  # the code 0 is a subnormal float32
    if scale_kind == E4M3_SCALE:
        subnormal = to_floats(stored) * 2.0**-9
        normal = from_bits((stored + (120 << 3)) << 20)  # the exponents' biases differ by 120
        return where(stored < E4M3_MIN_NORMAL, subnormal, normal)
    return from_bits(stored)


@_inlined
def _squared_error(tile: Array, row: int, inverse: Vector) -> Vector:
    """Return the squared distances from one scaled row of the tile to the nearest E2M1 values."""
    scaled = from_bits(load(tile, row * LANES)) * inverse
    clamped = min(scaled, 6.0)
    shifter = from_bits(max(to_bits(clamped) & _EXPONENT, _ONE) + (22 << 23))
    error = scaled - ((clamped + shifter) - shifter)
    return error * error


@_inlined
def _error_of_four_rows(tile: Array, row: int, inverse: Vector) -> Vector:
    first_pair = _squared_error(tile, row, inverse) + _squared_error(tile, row + 1, inverse)
    second_pair = _squared_error(tile, row + 2, inverse) + _squared_error(tile, row + 3, inverse)
    return first_pair + second_pair


@_inlined
def _searched_scales(tile: Array, absmax: Vector, scale_kind: int, global_scale: Any, offsets: Array) -> Vector:
    """Return the best scale for each of 16 blocks. Errors are added pair by pair, as the torch back end adds them."""
    lowest, highest = (E4M3_MIN_NORMAL, E4M3_MAX) if scale_kind == E4M3_SCALE else (0, E8M0_MAX)
    start = min(max(absmax, lowest), highest)
    start_inverse = 1 / (_scale_values(start, scale_kind) * global_scale)
    best = absmax
    least_error = filled(np.inf)
    for offset in offsets:
        candidate = min(max(start + offset, lowest), highest)
        divisor = _scale_values(candidate, scale_kind) * global_scale
        inverse = 1 / divisor
        ratio = divisor * start_inverse
        error = filled(0.0)
        for row in range(0, len(tile), 16):
            first_half = _error_of_four_rows(tile, row, inverse) + _error_of_four_rows(tile, row + 4, inverse)
            second_half = _error_of_four_rows(tile, row + 8, inverse) + _error_of_four_rows(tile, row + 12, inverse)
            error = error + (first_half + second_half)
        error = error * (ratio * ratio)
        best = where(error < least_error, candidate, best)
        least_error = min(error, least_error)
    return best


@_inlined
def _int4_squared_error(tile: Array, row: int, inverse: Vector) -> Vector:
    scaled = from_bits(load(tile, row * LANES)) * inverse
    error = scaled - (_shifted_integers(scaled, 8) - _INTEGER_SHIFTER)
    return error * error


@_inlined
def _int4_error_of_four_rows(tile: Array, row: int, inverse: Vector) -> Vector:
    first_pair = _int4_squared_error(tile, row, inverse) + _int4_squared_error(tile, row + 1, inverse)
    second_pair = _int4_squared_error(tile, row + 2, inverse) + _int4_squared_error(tile, row + 3, inverse)
    return first_pair + second_pair


@_inlined
def _int4_error_of_eight_rows(tile: Array, row: int, inverse: Vector) -> Vector:
    return _int4_error_of_four_rows(tile, row, inverse) + _int4_error_of_four_rows(tile, row + 4, inverse)


@_inlined
def _int4_error(tile: Array, inverse: Vector) -> Vector:
    """Sum the errors of 32, 64 or 128 rows pair by pair. No loop here has more than two turns."""
    error = filled(0.0)
    for start_of_64 in range(0, len(tile), 64):
        error_of_64 = filled(0.0)
        for start_of_32 in range(start_of_64, min(start_of_64 + 64, len(tile)), 32):
            error_of_32 = filled(0.0)
            for row in range(start_of_32, start_of_32 + 32, 16):
                first_half = _int4_error_of_eight_rows(tile, row, inverse)
                error_of_32 = error_of_32 + (first_half + _int4_error_of_eight_rows(tile, row + 8, inverse))
            error_of_64 = error_of_64 + error_of_32
        error = error + error_of_64
    return error


@_inlined
def _searched_int4_scales(tile: Array, absmax: Vector, offsets: Array) -> Vector:
    """Return the best BF16 scale for each of 16 blocks, as the bits of a float32."""
    start_inverse = 1 / from_bits(absmax)
    best = absmax
    least_error = filled(np.inf)
    for offset in offsets:
        candidate = _round_to_bfloat16(to_bits(max(from_bits(absmax) * (1 + offset / 32), MIN_FLOAT_SCALE)))
        ratio = from_bits(candidate) * start_inverse
        error = _int4_error(tile, 1 / from_bits(candidate)) * (ratio * ratio)
        best = where(error < least_error, candidate, best)
        least_error = min(error, least_error)
    return best


@_inlined
def _fill_tile(weights: Array, row: int, first_block: int, tile: Array, mask: int) -> None:
    """Copy the masked bits of up to 16 blocks of a row into the columns of `tile`, so that each lane has a block."""
    width = len(tile)
    shift = 32 - 8 * weights.itemsize
    for lane in range(min(weights.shape[1] // width - first_block, LANES)):
        # Unsigned indices spare numba its test for negative ones.
        start = np.uint64((first_block + lane) * width)
        for index in range(width):
            tile[index, lane] = (weights[row, start + np.uint64(index)] << shift) & mask


@_inlined
def _block_amax_bits(weights: Array, row_starts: range, first_column: int, end_column: int) -> Any:
    amax = filled(0)
    for row_start in row_starts:
        for index in range(row_start + first_column, row_start + end_column, LANES):
            amax = max(amax, _load_float_bits(weights, index) & _MAGNITUDE)
    return largest(amax)


@_inlined
def _encode_row(weights: Array, row_start: int, width: int, divisors: Array, codes: Array) -> None:
    columns = weights.shape[1]
    packed = codes.shape[1] < columns
    block = 0
    block_end = row_start + width
    for index in range(row_start, row_start + columns, LANES):
        if index == block_end:
            block += 1
            block_end += width
        values = from_bits(_load_float_bits(weights, index))
        scaled = values / divisors[np.uint64(block)]
        if packed:
            store_nibbles(codes, index >> 1, _e2m1_magnitude_codes(scaled) | where(values < 0, filled(8), 0))
        else:
            store(codes, index, _e4m3_magnitude_codes(scaled) | ((to_bits(scaled) >> 24) & 0x80))


@_inlined
def _encode_integer_row(weights: Array, row_start: int, width: int, inverses: Array, codes: Array) -> None:
    columns = weights.shape[1]
    packed = codes.shape[1] < columns
    block = 0
    block_end = row_start + width
    for index in range(row_start, row_start + columns, LANES):
        if index == block_end:
            block += 1
            block_end += width
        scaled = from_bits(_load_float_bits(weights, index)) * inverses[np.uint64(block)]
        if packed:
            store_nibbles(codes, index >> 1, (to_bits(_shifted_integers(scaled, 8)) + 8) & 0xF)
        else:
            store(codes, index, to_bits(_shifted_integers(scaled, 128)))


@_compiled
def amax_bits(weights: Array) -> Any:
    """Return the largest magnitude, as the bits of a float32."""
    amax = filled(0)
    for index in range(0, weights.size, LANES):
        amax = max(amax, _load_float_bits(weights, index) & _MAGNITUDE)
    return largest(amax)


@_compiled
def encode(
    weights: Array,
    height: int,
    width: int,
    integers: bool,
    scale_kind: int,
    largest_element: Any,
    global_scale: Any,
    offsets: Array,
    codes: Array,
    scales: Array,
) -> None:
    """Fill `codes` and `scales`, both as bytes, one row of `height` by `width` blocks at a time.

    The codes are INT4 or E2M1 if `codes` is narrower than `weights`, and otherwise INT8 or E4M3. Empty `offsets` mean
    absmax.
    """
    rows, columns = weights.shape
    block_count = (columns + width - 1) // width
    # These have a vector of room to spare, because whole vectors are loaded and stored.
    block_amax = np.zeros(block_count + LANES, np.int32)
    stored_words = np.empty(block_count + LANES, np.int32)
    factors = np.empty(block_count + LANES, np.float32)  # integers multiply by these, and floats divide
    tile = np.zeros((width if len(offsets) else 0, LANES), np.int32)
    stored_halves = stored_words.view(np.uint16)
    stored_bytes = stored_words.view(np.uint8)

    for top in range(0, rows, height):
        row_starts = range(top * columns, min(top + height, rows) * columns, columns)
        if scale_kind != NO_SCALE:
            for block in range(block_count):
                end_column = min((block + 1) * width, columns)
                block_amax[block] = _block_amax_bits(weights, row_starts, block * width, end_column)

        for first_block in range(0, block_count, LANES):
            stored = _absmax_scales(load(block_amax, first_block), scale_kind, largest_element, global_scale)
            if len(offsets) and integers:
                _fill_tile(weights, top, first_block, tile, -1)
                stored = _searched_int4_scales(tile, stored, offsets)
            elif len(offsets):
                _fill_tile(weights, top, first_block, tile, _MAGNITUDE)
                stored = _searched_scales(tile, stored, scale_kind, global_scale, offsets)
            divisors = _scale_values(stored, scale_kind) * global_scale
            store(factors, first_block, 1 / divisors if integers else divisors)
            if scale_kind in (E8M0_SCALE, E4M3_SCALE):
                store(stored_bytes, first_block, stored)
            elif scale_kind == BF16_SCALE:
                store(stored_halves, first_block, stored >> 16)
            else:
                store(stored_words, first_block, stored)
        for index in range(scales.shape[1]):
            scales[top // height, index] = stored_bytes[index]

        for row_start in row_starts:
            if integers:
                _encode_integer_row(weights, row_start, width, factors, codes)
            else:
                _encode_row(weights, row_start, width, factors, codes)


@_compiled
def measure(
    weights: Array,
    codes: Array,
    table: Array,
    multipliers: Array,
    height: int,
    width: int,
    run_length: int,
    error_bound: Any,
    half_step_share: Any,
    figures: Array,
) -> None:
    """Decode through `table`, and write the four figures of a `Deviation` into `figures`.

    `half_step_share` is 0 unless the codes are integers, whose blocks lie within one row.
    """
    rows, columns = weights.shape
    code_shift = table.itemsize // 8  # 1 where a byte holds two codes, and 0 where it holds one
    run_starts = np.arange(0, columns, run_length)
    block_of_run = np.minimum(run_starts // width, multipliers.shape[1] - 1).astype(np.uint32)
    total_error = 0.0
    total_energy = 0.0
    excess = np.float32(0)
    amax = filled(0)
    half_step = filled(0.0)
    for row in range(rows):
        row_start = row * columns
        block_row = row // height
        row_error = filled(0.0)
        row_energy = filled(0.0)
        for run in range(len(block_of_run)):
            scale = multipliers[block_row, block_of_run[run]]
            if half_step_share and (run == 0 or width == run_length):
                block_end = min(run * run_length + width, columns)
                peak = _block_amax_bits(weights, range(row_start, row_start + 1), run * run_length, block_end)
                half_step = from_bits(filled(peak)) * half_step_share
            run_excess = filled(0.0)
            step_excess = filled(0.0)
            run_end = row_start + min((run + 1) * run_length, columns)
            for index in range(row_start + run * run_length, run_end, LANES):
                bits = _load_float_bits(weights, index)
                source = from_bits(bits)
                difference = look_up(table, codes, index >> code_shift) * scale - source
                error = difference * difference
                energy = source * source
                row_error = row_error + error
                row_energy = row_energy + energy
                run_excess = run_excess + (error - energy * (error_bound * error_bound))
                if half_step_share:
                    step_excess = step_excess + (error - min(energy, half_step * half_step) * SQUARED_STEP_SLACK)
                amax = max(amax, bits & _MAGNITUDE)
            excess = max(excess, total(run_excess))
            if half_step_share:
                excess = max(excess, total(step_excess))
        total_error += total(row_error)
        total_energy += total(row_energy)
    figures[0] = total_error
    figures[1] = total_energy
    figures[2] = excess
    figures.view(np.int32)[3] = largest(amax)
