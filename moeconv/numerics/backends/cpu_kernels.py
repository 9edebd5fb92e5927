"""Numba loops over the rows of one matrix.

Weights arrive as unsigned integers: BF16's or FP32's bits. Every inner loop is branch-free and has no
carried float sum, so LLVM vectorizes it without changing a rounding.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import intrinsic

from moeconv.numerics.rounding import E4M3_MAX, E4M3_MIN_NORMAL, E4M3_ONE, E8M0_MAX, MIN_FLOAT_SCALE

Array = np.ndarray[Any, Any]
f32, i32 = np.float32, np.int32

NO_SCALE, F32_SCALE, POWER_OF_TWO_SCALE, E8M0_SCALE, E4M3_SCALE = range(5)
RUN = 16  # every block's width is a multiple of this
_MAGNITUDE, _EXPONENT, _MANTISSA = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF

_compiled = njit(cache=True, nogil=True, error_model="numpy")
_inlined = njit(cache=True, nogil=True, error_model="numpy", forceinline=True)


def _bitcast(source: str, target: str) -> Any:
    def typer(_context: Any, _value: Any) -> Any:
        from numba import types

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

        return getattr(types, target)(getattr(types, source)), emit

    return intrinsic(typer)


_as_float, _as_bits = _bitcast("int32", "float32"), _bitcast("float32", "int32")


@_inlined
def _small_float(magnitude: Any, mantissa_bits: int, min_exponent: int, largest: float) -> Any:
    """The code nearest to `magnitude`, which is float32 bits.

    Adding a float whose last place is one step of the small format makes the hardware round to even.
    """
    clamped = min(i32(magnitude), _as_bits(f32(largest)))
    floor = i32((min_exponent + 127) << 23)
    exponent = max(i32(clamped & _EXPONENT), floor)
    magic = i32(exponent + ((23 - mantissa_bits) << 23))
    steps = i32(_as_bits(_as_float(clamped) + _as_float(magic)) - magic)
    return i32(steps + (i32(exponent - floor) >> (23 - mantissa_bits)))


@_inlined
def _scale_value(code: Any, kind: int) -> Any:
    if kind == E8M0_SCALE:
        return _as_float(max(i32(code << 23), i32(1 << 22)))
    return _as_float(i32((code + (120 << 3)) << 20)) if code >= 8 else f32(code) * f32(2.0**-9)


@_inlined
def _widen(row: Array, shift: int, values: Array) -> None:
    for column in range(len(row)):
        values[column] = i32(i32(row[column]) << shift)


@_inlined
def _raise_peaks(values: Array, peaks: Array) -> None:
    for run in range(len(peaks)):
        peak = peaks[run]
        for at in range(RUN):
            peak = max(peak, i32(values[run * RUN + at] & _MAGNITUDE))
        peaks[run] = peak


@_compiled
def amax_bits(weights: Array, magnitude_mask: Any) -> Any:
    flat = weights.ravel()
    peak = weights.dtype.type(0)
    for at in range(len(flat)):
        peak = max(peak, weights.dtype.type(flat[at] & magnitude_mask))
    return peak


@_compiled
def _absmax_scales(peaks: Array, kind: int, largest: Any, outer: Any, stored: Array) -> None:
    """Each block's scale as it is stored: a code, or float32 bits."""
    if kind == E8M0_SCALE:
        # A mantissa above the largest element's carries into the exponent.
        shift = _MANTISSA - (_as_bits(largest) & _MANTISSA) - (_as_bits(largest) & _EXPONENT) + (127 << 23)
        for block in range(len(peaks)):
            stored[block] = min(max((peaks[block] + shift) >> 23, 0), E8M0_MAX)
    elif kind == E4M3_SCALE:
        for block in range(len(peaks)):
            wanted = _as_float(peaks[block]) / (largest * outer)
            code = max(_small_float(_as_bits(wanted) & _MAGNITUDE, 3, -6, 448.0), i32(1))
            stored[block] = E4M3_ONE if wanted == 0 else code
    else:
        for block in range(len(peaks)):
            bits = _as_bits(max(_as_float(peaks[block]) / largest, f32(MIN_FLOAT_SCALE)))
            if kind == POWER_OF_TWO_SCALE:
                bits = i32((bits + _MANTISSA) & _EXPONENT)
            stored[block] = _as_bits(f32(1)) if peaks[block] == 0 or kind == NO_SCALE else bits


@_inlined
def _miss(magnitude: Any, inverse: Any) -> Any:
    """The squared distance to the nearest E2M1 value."""
    scaled = magnitude * inverse
    clamped = min(_as_bits(scaled), _as_bits(f32(6)))
    magic = _as_float(i32(max(i32(clamped & _EXPONENT), _as_bits(f32(1))) + (22 << 23)))
    miss = scaled - ((_as_float(clamped) + magic) - magic)
    return miss * miss


@_inlined
def _miss4(lanes: Array, at: int, run: int, inverse: Any) -> Any:
    first = _miss(lanes[at, run], inverse) + _miss(lanes[at + 1, run], inverse)
    return first + (_miss(lanes[at + 2, run], inverse) + _miss(lanes[at + 3, run], inverse))


@_inlined
def _miss8(lanes: Array, at: int, run: int, inverse: Any) -> Any:
    return _miss4(lanes, at, run, inverse) + _miss4(lanes, at + 4, run, inverse)


@_compiled
def _search(values: Array, kind: int, outer: Any, offsets: Array, stored: Array, lanes: Array) -> None:
    """Replace each stored scale by the best candidate. Blocks are the SIMD lanes; they hold 16 or 32."""
    width, blocks = lanes.shape
    for at in range(width):
        for block in range(blocks):
            lanes[at, block] = _as_float(i32(values[block * width + at] & _MAGNITUDE))
    lowest, highest = (E4M3_MIN_NORMAL, E4M3_MAX) if kind == E4M3_SCALE else (0, E8M0_MAX)
    codes = np.empty((2, blocks), i32)
    floats = np.empty((5, blocks), f32)
    first, candidate = codes[0], codes[1]
    step, inverse, unit, error, least = floats[0], floats[1], floats[2], floats[3], floats[4]
    for block in range(blocks):
        first[block] = min(max(stored[block], lowest), highest)
    for index in range(len(offsets)):
        offset = offsets[index]
        for block in range(blocks):
            candidate[block] = min(max(i32(first[block] + offset), i32(lowest)), i32(highest))
            step[block] = _scale_value(candidate[block], kind) * outer
        for block in range(blocks):
            inverse[block] = f32(1) / step[block]
        if index == 0:
            for block in range(blocks):
                unit[block], least[block] = inverse[block], np.inf
        error[:] = 0
        for at in range(0, width, RUN):
            half = lanes[at : at + RUN]
            for block in range(blocks):
                error[block] += _miss8(half, 0, block, inverse[block]) + _miss8(half, 8, block, inverse[block])
        for block in range(blocks):
            ratio = step[block] * unit[block]
            total = error[block] * (ratio * ratio)
            stored[block] = candidate[block] if total < least[block] else stored[block]
            least[block] = total if total < least[block] else least[block]


@_compiled
def _encode_row(values: Array, divisors: Array, packed: bool, nibbles: Array, codes: Array) -> None:
    if packed:
        for column in range(len(nibbles)):
            value = _as_float(values[column])
            code = _small_float(_as_bits(value / divisors[column]) & _MAGNITUDE, 1, 0, 6.0)
            nibbles[column] = code | (8 if value < 0 else 0)
        pairs = nibbles.view(np.uint16)
        for byte in range(len(codes)):
            codes[byte] = pairs[byte] | pairs[byte] >> 4
    else:
        for column in range(len(codes)):
            scaled = _as_bits(_as_float(values[column]) / divisors[column])
            codes[column] = _small_float(scaled & _MAGNITUDE, 3, -6, 448.0) | (scaled >> 24) & 0x80


@_compiled
def encode(
    weights: Array,
    height: int,
    width: int,
    kind: int,
    largest: Any,
    outer: Any,
    offsets: Array,
    codes: Array,
    scales: Array,
) -> None:
    """Fill `codes` and `scales`, both as bytes, a band of `height` rows at a time."""
    rows, columns = weights.shape
    shift, blocks, runs_per_block = 32 - 8 * weights.itemsize, -(-columns // width), width // RUN
    values, divisors = np.zeros(blocks * width, i32), np.empty(blocks * width, f32)
    run_peaks, peaks, stored = np.empty(len(values) // RUN, i32), np.empty(blocks, i32), np.empty(blocks, i32)
    lanes, nibbles = np.empty((width, blocks), f32), np.empty(len(values), np.uint8)
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        run_peaks[:] = 0
        for row in range(top, bottom if kind != NO_SCALE else top):
            _widen(weights[row], shift, values)
            _raise_peaks(values, run_peaks)
        peaks[:] = 0
        for at in range(runs_per_block):
            for block in range(blocks):
                peaks[block] = max(peaks[block], run_peaks[block * runs_per_block + at])
        _absmax_scales(peaks, kind, largest, outer, stored)
        if len(offsets):
            _search(values, kind, outer, offsets, stored, lanes)
        band = scales[top // height]
        in_bytes = kind in (E8M0_SCALE, E4M3_SCALE)
        for block in range(blocks):
            divisor = (_scale_value(stored[block], kind) if in_bytes else _as_float(stored[block])) * outer
            for run in range(block * runs_per_block, (block + 1) * runs_per_block):
                for at in range(RUN):
                    divisors[np.uint64(run * RUN + at)] = divisor
        source = stored.view(np.uint8)
        for at in range(len(band)):
            band[at] = source[4 * at if in_bytes else at]
        for row in range(top, bottom):
            if height > 1 or kind == NO_SCALE:
                _widen(weights[row], shift, values)
            _encode_row(values, divisors, codes.shape[1] < columns, nibbles, codes[row])


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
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
    shift, padded = 32 - 8 * weights.itemsize, -(-columns // run_length) * run_length
    values, elements = np.zeros(padded, i32), np.zeros(padded, f32)
    scale, error, energy = (
        np.empty(padded // RUN, f32),
        np.empty(padded // RUN, f32),
        np.empty(padded // RUN, f32),
    )
    block_of_run = np.minimum(np.arange(padded // RUN) * RUN // width, multipliers.shape[1] - 1).astype(np.uint32)
    element_pairs, table_pairs = elements.view(np.uint64), table.view(np.uint64)
    total_error, total_energy, excess, peak = 0.0, 0.0, f32(0), i32(0)
    for row in range(rows):
        _widen(weights[row], shift, values)
        row_codes, row_multipliers = codes[row], multipliers[row // height]
        if len(row_codes) < columns:
            for byte in range(len(row_codes)):
                element_pairs[byte] = table_pairs[row_codes[byte]]
        else:
            for byte in range(len(row_codes)):
                elements[byte] = table[row_codes[byte]]
        for column in range(padded):
            peak = max(peak, i32(values[column] & _MAGNITUDE))
        for run in range(len(scale)):
            scale[run] = row_multipliers[block_of_run[run]]
        for run in range(len(scale)):
            run_error, run_energy = f32(0), f32(0)
            for at in range(RUN):
                source = _as_float(values[run * RUN + at])
                miss = elements[run * RUN + at] * scale[run] - source
                run_error += miss * miss
                run_energy += source * source
            error[run], energy[run] = run_error, run_energy
        total_error += error.sum()
        total_energy += energy.sum()
        for first in range(0, len(scale), run_length // RUN):
            over = f32(0)
            for run in range(first, first + run_length // RUN):
                over += error[run] - bound * bound * energy[run]
            excess = max(excess, over)
    figures[0], figures[1], figures[2], figures[3] = total_error, total_energy, excess, _as_float(peak)
