"""Numba loops over one contiguous matrix, a run of 16 weights at a time. Its width is a multiple of that.

Weights arrive as unsigned integers: BF16's or FP32's bits. Magnitudes are compared as bits, so a NaN is the largest.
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
from moeconv.numerics.scales import E4M3_MAX, E4M3_MIN_NORMAL, E4M3_ONE, E8M0_MAX, MIN_FLOAT_SCALE

Array = np.ndarray[Any, Any]

NO_SCALE, F32_SCALE, POWER_OF_TWO_SCALE, E8M0_SCALE, E4M3_SCALE = range(5)
_MAGNITUDE, _EXPONENT, _MANTISSA, _ONE = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF, 0x3F800000

# Without reference counting, which would cost two atomic operations for each array passed.
_inlined = njit(error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _compiled(function: Callable[..., Any]) -> Any:
    kernel = njit(nogil=True, error_model="numpy")(function)
    # With a read-only installation and no writable home, numba has nowhere to cache. Each run then compiles anew.
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


@_inlined
def _float_bits(weights: Array, at: int) -> Any:
    return load(weights, at) << (32 - 8 * weights.itemsize)


@_inlined
def _small_float(values: Any, mantissa_bits: int, min_exponent: int, limit: float) -> Any:
    """The codes nearest to the magnitudes.

    Adding a float whose last place is one step of the small format makes the hardware round to even.
    """
    clamped = min(to_bits(values) & _MAGNITUDE, to_bits(filled(limit)))
    floor = (min_exponent + 127) << 23
    exponent = max(clamped & _EXPONENT, floor)
    magic = exponent + ((23 - mantissa_bits) << 23)
    return to_bits(from_bits(clamped) + from_bits(magic)) - magic + ((exponent - floor) >> (23 - mantissa_bits))


@_inlined
def _absmax_scales(peaks: Any, kind: int, limit: Any, outer: Any) -> Any:
    """As they are stored: codes, or float32 bits."""
    if kind == E8M0_SCALE:  # a mantissa above the largest element's carries into the exponent
        return min(max((peaks - to_bits(filled(limit)) + _MANTISSA + _ONE) >> 23, 0), E8M0_MAX)
    if kind == E4M3_SCALE:
        wanted = from_bits(peaks) / (limit * outer)
        return where(to_bits(wanted) & _MAGNITUDE < 1, E4M3_ONE, max(_small_float(wanted, 3, -6, 448.0), 1))
    bits = to_bits(max(from_bits(peaks) / limit, MIN_FLOAT_SCALE))
    return where(peaks < 1, _ONE, (bits + _MANTISSA) & _EXPONENT if kind == POWER_OF_TWO_SCALE else bits)


@_inlined
def _scale_values(stored: Any, kind: int) -> Any:
    if kind == E8M0_SCALE:
        return from_bits(max(stored << 23, 1 << 22))
    if kind == E4M3_SCALE:
        return where(stored < E4M3_MIN_NORMAL, to_floats(stored) * 2.0**-9, from_bits((stored + (120 << 3)) << 20))
    return from_bits(stored)


@_inlined
def _miss(tile: Array, at: int, inverse: Any) -> Any:
    """The squared distance to the nearest E2M1 value."""
    scaled = from_bits(load(tile, at * LANES)) * inverse
    clamped = min(scaled, 6.0)
    magic = from_bits(max(to_bits(clamped) & _EXPONENT, _ONE) + (22 << 23))
    miss = scaled - ((clamped + magic) - magic)
    return miss * miss


@_inlined
def _miss4(tile: Array, at: int, inverse: Any) -> Any:
    first = _miss(tile, at, inverse) + _miss(tile, at + 1, inverse)
    return first + (_miss(tile, at + 2, inverse) + _miss(tile, at + 3, inverse))


@_inlined
def _searched(tile: Array, absmax: Any, kind: int, outer: Any, offsets: Array) -> Any:
    """The best of the candidates. Each column of `tile` is a block's magnitudes, summed in pairs as torch sums them."""
    lowest, highest = (E4M3_MIN_NORMAL, E4M3_MAX) if kind == E4M3_SCALE else (0, E8M0_MAX)
    first = min(max(absmax, lowest), highest)
    best, least, unit = absmax, filled(np.inf), 1 / (_scale_values(first, kind) * outer)
    for offset in offsets:
        candidate = min(max(first + offset, lowest), highest)
        step = _scale_values(candidate, kind) * outer
        inverse, error, ratio = 1 / step, filled(0.0), step * unit
        for at in range(0, len(tile), 16):
            half = _miss4(tile, at, inverse) + _miss4(tile, at + 4, inverse)
            error = error + (half + (_miss4(tile, at + 8, inverse) + _miss4(tile, at + 12, inverse)))
        error = error * (ratio * ratio)
        best, least = where(error < least, candidate, best), min(error, least)
    return best


@_inlined
def _fill_tile(weights: Array, row: int, first: int, tile: Array) -> None:
    width, shift = len(tile), 32 - 8 * weights.itemsize
    for lane in range(min(weights.shape[1] // width - first, LANES)):
        start = np.uint64((first + lane) * width)
        for at in range(width):
            tile[at, lane] = weights[row, start + np.uint64(at)] << shift & _MAGNITUDE


@_compiled
def amax_bits(weights: Array) -> Any:
    peak = filled(0)
    for at in range(0, weights.size, LANES):
        peak = max(peak, _float_bits(weights, at) & _MAGNITUDE)
    return largest(peak)


@_compiled
def encode(
    weights: Array,
    height: int,
    width: int,
    kind: int,
    limit: Any,
    outer: Any,
    offsets: Array,
    codes: Array,
    scales: Array,
) -> None:
    """Fill `codes` and `scales`, both as bytes, a band of `height` rows at a time. `limit` is the largest element."""
    rows, columns = weights.shape
    blocks, packed = -(-columns // width), codes.shape[1] < columns
    peaks, stored = np.zeros(blocks + LANES, np.int32), np.empty(blocks + LANES, np.int32)
    divisors, tile = np.empty(blocks + LANES, np.float32), np.zeros((width if len(offsets) else 0, LANES), np.int32)
    stored_bytes = stored.view(np.uint8)
    for top in range(0, rows, height):
        band = range(top * columns, min(top + height, rows) * columns, columns)
        for block in range(blocks if kind != NO_SCALE else 0):
            peak, end = filled(0), min((block + 1) * width, columns)
            for start in band:
                for at in range(start + block * width, start + end, LANES):
                    peak = max(peak, _float_bits(weights, at) & _MAGNITUDE)
            peaks[block] = largest(peak)

        for first in range(0, blocks, LANES):
            chosen = _absmax_scales(load(peaks, first), kind, limit, outer)
            if len(offsets):
                _fill_tile(weights, top, first, tile)
                chosen = _searched(tile, chosen, kind, outer, offsets)
            store(divisors, first, _scale_values(chosen, kind) * outer)
            if kind in (E8M0_SCALE, E4M3_SCALE):
                store(stored_bytes, first, chosen)
            else:
                store(stored, first, chosen)
        for at in range(scales.shape[1]):
            scales[top // height, at] = stored_bytes[at]

        for start in band:
            block, boundary = 0, start + width
            for at in range(start, start + columns, LANES):
                if at == boundary:
                    block, boundary = block + 1, boundary + width
                values = from_bits(_float_bits(weights, at))
                scaled = values / divisors[np.uint64(block)]
                if packed:
                    store_nibbles(codes, at >> 1, _small_float(scaled, 1, 0, 6.0) | (values < 0) & 8)
                else:
                    store(codes, at, _small_float(scaled, 3, -6, 448.0) | to_bits(scaled) >> 24 & 0x80)


@_compiled
def measure(
    weights: Array,
    codes: Array,
    table: Array,
    multipliers: Array,
    height: int,
    width: int,
    run_length: int,
    bound: Any,
    figures: Array,
) -> None:
    """Decode through `table` and write the four figures of a `Deviation`."""
    rows, columns = weights.shape
    packing = table.itemsize // 8
    block_at = np.minimum(np.arange(0, columns, run_length) // width, multipliers.shape[1] - 1).astype(np.uint32)
    total_error, total_energy, excess, peak = 0.0, 0.0, np.float32(0), filled(0)
    for row in range(rows):
        row_error, row_energy, start, band = filled(0.0), filled(0.0), row * columns, row // height
        for run in range(len(block_at)):
            scale, over = multipliers[band, block_at[run]], filled(0.0)
            for at in range(start + run * run_length, start + min((run + 1) * run_length, columns), LANES):
                bits = _float_bits(weights, at)
                source = from_bits(bits)
                miss = look_up(table, codes, at >> packing) * scale - source
                error, energy = miss * miss, source * source
                row_error, row_energy = row_error + error, row_energy + energy
                over, peak = over + (error - energy * (bound * bound)), max(peak, bits & _MAGNITUDE)
            excess = max(excess, total(over))
        total_error += total(row_error)
        total_energy += total(row_energy)
    figures[0], figures[1], figures[2] = total_error, total_energy, excess
    figures.view(np.int32)[3] = largest(peak)
