"""Triton kernels over a stack of matrices. The last grid axis is the matrix.

`NATIVE` selects the GPU's own E4M3 conversion and fused multiply-add. Without it, on GPUs before SM90
and in Triton's interpreter, integer arithmetic and true division give the same bytes.

A NaN or an infinity gives a scale that is not finite. It also sets `flags[flag]`, unless `flags` is None.
"""

import triton
import triton.language as tl

from moeconv.numerics import scales as scale_limits

E4M3_ONE = tl.constexpr(scale_limits.E4M3_ONE)
E4M3_MIN_NORMAL = tl.constexpr(scale_limits.E4M3_MIN_NORMAL)
E4M3_MAX = tl.constexpr(scale_limits.E4M3_MAX)
E8M0_MAX = tl.constexpr(scale_limits.E8M0_MAX)
MIN_FLOAT_SCALE = tl.constexpr(scale_limits.MIN_FLOAT_SCALE)
EXPONENT = tl.constexpr(0x7F800000)
MANTISSA = tl.constexpr(0x007FFFFF)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
E8M0_NAN = tl.constexpr(255)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _widen(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:  # a shift keeps subnormals everywhere
        return _float(values.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        return values.to(tl.float32)


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """These sort as the magnitudes do, with a NaN above infinity. A GPU's maximum of floats would skip the NaN."""
    return _bits(values) & MAGNITUDE


@triton.jit
def _float_scale(peak_bits: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """The float32 scale of E4M3 codes, from the bits of their block's largest magnitude."""
    peak = _float(peak_bits)
    scale = tl.maximum(tl.div_rn(peak, 448.0), MIN_FLOAT_SCALE)
    if POWER_OF_TWO:
        scale = _float((_bits(scale) + MANTISSA) & EXPONENT)
    scale = tl.where(peak_bits == 0, 1.0, scale)
    return tl.where(peak_bits >= EXPONENT, peak, scale)


@triton.jit
def _divide(values: tl.tensor, divisor: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The correctly rounded quotient. One exact residual corrects the product with the reciprocal."""
    if NATIVE:
        inverse = tl.div_rn(1.0, divisor)
        quotient = values * inverse
        # Multiplying by -1 keeps the sign of a zero, which Triton's negation does not.
        return tl.fma(tl.fma(quotient, divisor, values * -1.0), inverse * -1.0, quotient)
    else:
        return tl.div_rn(values, divisor)


@triton.jit
def _small_float(magnitude: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr) -> tl.tensor:
    """The nearest code. Adding a float whose last place is one step makes the hardware round to even."""
    FLOOR: tl.constexpr = (MIN_EXPONENT + 127) << 23
    binade = _float(_bits(tl.maximum(magnitude, 2.0**MIN_EXPONENT)) & EXPONENT)
    steps = _bits(tl.fma(binade, 2.0 ** (23 - MANTISSA_BITS), magnitude))
    below = (_bits(binade) >> (23 - MANTISSA_BITS)) - (FLOOR >> (23 - MANTISSA_BITS))
    return (steps + below) & 0xFF


@triton.jit
def _e4m3(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        code = _small_float(tl.minimum(tl.abs(values), 448.0), 3, -6)
        return (code | (_bits(values) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def _scale_value(code: tl.tensor, E8M0: tl.constexpr) -> tl.tensor:
    if E8M0:
        return _float(tl.maximum(code << 23, 1 << 22))
    else:
        return tl.where(code >= 8, _float((code + (120 << 3)) << 20), code.to(tl.float32) * 2.0**-9)


@triton.jit
def _inverse(code: tl.tensor, step: tl.tensor, E8M0: tl.constexpr) -> tl.tensor:
    if E8M0:
        return _scale_value(254 - code, True)
    else:
        return tl.div_rn(1.0, step)


@triton.jit
def _halve(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)


@triton.jit
def _search(
    magnitudes: tl.tensor, start: tl.tensor, outer: tl.tensor, E8M0: tl.constexpr, OFFSETS: tl.constexpr
) -> tl.tensor:
    LOWEST: tl.constexpr = 0 if E8M0 else E4M3_MIN_NORMAL
    HIGHEST: tl.constexpr = E8M0_MAX if E8M0 else E4M3_MAX
    first = tl.maximum(start, LOWEST)
    for index in tl.static_range(len(OFFSETS)):
        code = tl.minimum(tl.maximum(first + OFFSETS[index], LOWEST), HIGHEST)
        step = _scale_value(code, E8M0) * outer
        inverse = _inverse(code, step, E8M0)
        scaled = magnitudes * inverse[:, None]
        clamped = tl.minimum(scaled, 6.0)
        binade = _float(_bits(tl.maximum(clamped, 1.0)) & EXPONENT)
        miss = scaled - tl.fma(binade, -(2.0**22), tl.fma(binade, 2.0**22, clamped))
        # Pair by pair, as the other back ends add.
        error = (
            tl.sum(_halve(_halve(_halve(miss * miss))), 1)
            if magnitudes.shape[1] == 16
            else (tl.sum(_halve(_halve(_halve(_halve(miss * miss)))), 1))
        )
        if index == 0:
            unit, best = inverse, code
            least = error * ((step * unit) * (step * unit))
        else:
            error *= (step * unit) * (step * unit)
            best = tl.where(error < least, code, best)
            least = tl.minimum(error, least)
    return best


@triton.jit(do_not_specialize=["flag"])
def scan(weights: tl.tensor, flags: tl.tensor, flag: int, size: int, TILE: tl.constexpr) -> None:
    """Only sets the flag, for a flat tensor of any length."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    peak_bits = tl.max(_magnitude_bits(_widen(tl.load(weights + at, at < size, other=0.0))))
    tl.store(flags + flag, 1, peak_bits >= EXPONENT)


@triton.jit(do_not_specialize=["flag"])
def amax(
    weights: tl.tensor, flags: tl.tensor, flag: int, peaks: tl.tensor, stride: int, size: int, TILE: tl.constexpr
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = _widen(tl.load(weights + matrix * stride + at, at < size, other=0.0))
    peak_bits = tl.max(_magnitude_bits(values))
    tl.atomic_max(peaks + matrix, peak_bits, sem="relaxed")
    if flags is not None:
        tl.store(flags + flag, 1, peak_bits >= EXPONENT)


@triton.jit(do_not_specialize=["flag"])
def encode_runs(
    weights: tl.tensor,
    flags: tl.tensor,
    flag: int,
    global_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: int,
    blocks: int,
    WIDTH: tl.constexpr,
    PACKED: tl.constexpr,
    E8M0: tl.constexpr,
    OFFSETS: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Formats whose block is a run of one row. Packed codes are stored as 32-bit words."""
    matrix = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < blocks
    at = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = _widen(tl.load(weights + matrix * stride + at, inside[:, None], other=0.0))
    magnitudes = tl.abs(values)
    peak_bits = tl.max(_magnitude_bits(values), 1)

    if E8M0:
        outer = 1.0
        # A mantissa above the largest element's (1.5 or 1.75) carries into the exponent.
        CARRY: tl.constexpr = 0x3FFFFF - (2 << 23) if PACKED else 0x1FFFFF - (8 << 23)
        code = tl.maximum((peak_bits + CARRY) >> 23, 0)
    else:
        outer = tl.load(global_scales + matrix)
        wanted = _divide(_float(peak_bits), 6.0 * outer, NATIVE)
        code = tl.where(wanted == 0, E4M3_ONE, tl.maximum(_small_float(tl.minimum(wanted, 448.0), 3, -6), 1))
    if OFFSETS is not None:
        code = _search(magnitudes, code, outer, E8M0, OFFSETS)
    if E8M0:
        stored = tl.where(peak_bits >= EXPONENT, E8M0_NAN, code).to(tl.uint8)
        tl.store(scales + matrix * blocks + block, stored, inside)
        if flags is not None:
            # Each block stores for itself, which spares a reduction over the program's warps.
            tl.store(flags + flag + tl.zeros_like(block), 1, stored == E8M0_NAN)
    else:
        tl.store(scales + matrix * blocks + block, code.to(tl.uint8), inside)

    if E8M0:
        scaled = values * _scale_value(254 - code, True)[:, None]
    else:
        scaled = _divide(values, (_scale_value(code, False) * outer)[:, None], NATIVE)
    if PACKED:
        nibbles = _small_float(tl.minimum(tl.abs(scaled), 6.0), 1, 0) | tl.where(values < 0, 8, 0)
        words = tl.sum(tl.reshape(nibbles, (BLOCKS * WIDTH // 8, 8)) << 4 * tl.arange(0, 8)[None, :], 1)
        word = tl.program_id(0) * (BLOCKS * WIDTH // 8) + tl.arange(0, BLOCKS * WIDTH // 8)
        tl.store(codes + matrix * blocks * (WIDTH // 8) + word, words, word < blocks * (WIDTH // 8))
    else:
        tl.store(codes + matrix * blocks * WIDTH + at, _e4m3(scaled, NATIVE), inside[:, None])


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
    """E4M3 under a float32 scale: one per tile, or one per matrix when `scales` is None."""
    matrix = tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    values = _widen(tl.load(weights + matrix * stride + (row * columns + column), inside, other=0.0))
    if scales is None:
        scale = tl.load(global_scales + matrix)
    else:
        peak_bits = tl.max(_magnitude_bits(values))
        scale = _float_scale(peak_bits, POWER_OF_TWO)
        if flags is not None:
            tl.store(flags + flag, 1, peak_bits >= EXPONENT)
        tile = (matrix * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.store(scales + tile, scale)
    encoded = _e4m3(_divide(values, scale, NATIVE), NATIVE)
    tl.store(codes + matrix * rows * columns + (row * columns + column), encoded, inside)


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
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """E4M3 under a float32 scale per row. Rows are read twice, in `STEPS` pieces, so they may have any width."""
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    largest = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for step in range(STEPS):
        column = step * WIDTH + tl.arange(0, WIDTH)[None, :]
        inside = (row < rows) & (column < columns)
        values = _widen(tl.load(weights + matrix * stride + (row * columns + column), inside, other=0.0))
        largest = tl.maximum(largest, _magnitude_bits(values))
    peak_bits = tl.max(largest, 1)[:, None]
    scale = _float_scale(peak_bits, POWER_OF_TWO)
    tl.store(scales + matrix * rows + row, scale, row < rows)
    if flags is not None:
        tl.store(flags + flag + tl.zeros_like(row), 1, peak_bits >= EXPONENT)
    for step in range(STEPS):
        column = step * WIDTH + tl.arange(0, WIDTH)[None, :]
        inside = (row < rows) & (column < columns)
        values = _widen(tl.load(weights + matrix * stride + (row * columns + column), inside, other=0.0))
        encoded = _e4m3(_divide(values, scale, NATIVE), NATIVE)
        tl.store(codes + matrix * rows * columns + (row * columns + column), encoded, inside)


@triton.jit
def measure(
    weights: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    multipliers: tl.tensor,
    figures: tl.tensor,
    stride: int,
    rows: int,
    columns: int,
    height: int,
    width: int,
    bound: float,
    PER_BYTE: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Decode through `table` and write the four figures of a `Deviation` for `RUNS` runs."""
    matrix = tl.program_id(1).to(tl.int64)
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    row, first = run // tl.cdiv(columns, RUN), run % tl.cdiv(columns, RUN) * RUN
    column = first + tl.arange(0, RUN)[None, :]
    inside, at = (row < rows) & (column < columns), row * columns + column
    source = _widen(tl.load(weights + matrix * stride + at, inside, other=0.0))
    byte = tl.load(codes + matrix * (rows * columns // PER_BYTE) + at // PER_BYTE, inside, other=0)
    block = (matrix * tl.cdiv(rows, height) + row // height) * tl.cdiv(columns, width) + first // width
    scale = tl.load(multipliers + block, row < rows, other=0.0)
    miss = tl.load(table + byte.to(tl.int32) * PER_BYTE + at % PER_BYTE) * scale - source
    error, energy = tl.sum(miss * miss, 1), tl.sum(source * source, 1)
    out = figures + (matrix * tl.num_programs(0) + tl.program_id(0)) * 4
    tl.store(out, tl.sum(error))
    tl.store(out + 1, tl.sum(energy))
    tl.store(out + 2, tl.maximum(tl.max(error - bound * bound * energy), 0.0))
    tl.store(out + 3, _float(tl.max(_magnitude_bits(source))))
