"""The arithmetic that the Triton kernels share.

`NATIVE` selects the GPU's own E4M3 conversion and fused multiply-add. Without it, on GPUs before SM90 and in Triton's
interpreter, integer arithmetic and true division give the same bytes.
"""

import triton
import triton.language as tl

from moeconv.numerics import deviation, scales

# Kernels can read only those globals that are marked as constants.
E4M3_ONE = tl.constexpr(scales.E4M3_ONE)
E4M3_MIN_NORMAL = tl.constexpr(scales.E4M3_MIN_NORMAL)
E4M3_MAX = tl.constexpr(scales.E4M3_MAX)
E8M0_MAX = tl.constexpr(scales.E8M0_MAX)
E8M0_NAN = tl.constexpr(255)
MIN_FLOAT_SCALE = tl.constexpr(scales.MIN_FLOAT_SCALE)
SQUARED_STEP_SLACK = tl.constexpr(deviation.SQUARED_STEP_SLACK)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# These are masks of a float32's fields.
EXPONENT = tl.constexpr(0x7F800000)
MANTISSA = tl.constexpr(0x007FFFFF)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
# Adding this rounds a small float32 to an integer, ties to even, and leaves its two's complement in the low bits.
INTEGER_SHIFTER = tl.constexpr(1.5 * 2**23)


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_as_float32(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Load weights of any float type, with zeros outside the mask."""
    values = tl.load(pointers, inside, other=0.0)
    if values.dtype == tl.bfloat16:  # a shift keeps subnormals everywhere
        return from_bits(values.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        return values.to(tl.float32)


@triton.jit
def maximum_keeping_nan(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax_of(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the largest magnitude along an axis, or of all if it is None. Unlike `tl.max`, this keeps a NaN."""
    if INTERPRETED:
        # The interpreter runs a custom reduction value by value. Bits sort as magnitudes do, with a NaN on top.
        return from_bits(tl.max(to_bits(values) & MAGNITUDE, AXIS))
    else:
        # On a GPU, comparing bits takes an extra instruction and an extra register for each weight.
        return tl.reduce(tl.abs(values), AXIS, maximum_keeping_nan)


@triton.jit
def is_not_finite(amax: tl.tensor) -> tl.tensor:
    return to_bits(amax) >= EXPONENT


@triton.jit
def divide(values: tl.tensor, divisor: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return the correctly rounded quotient. One exact residual corrects the product with the reciprocal."""
    if NATIVE:
        inverse = tl.div_rn(1.0, divisor)
        quotient = values * inverse
        # Multiplying by -1 keeps the sign of a zero, which Triton's negation does not.
        return tl.fma(tl.fma(quotient, divisor, values * -1.0), inverse * -1.0, quotient)
    else:
        return tl.div_rn(values, divisor)


@triton.jit
def small_float_codes(magnitudes: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr) -> tl.tensor:
    """Return the nearest codes. Adding a float whose last place is one step makes the hardware round to even."""
    LOWEST_EXPONENT: tl.constexpr = (MIN_EXPONENT + 127) << 23
    SHIFT: tl.constexpr = 23 - MANTISSA_BITS
    power_of_two_below = from_bits(to_bits(tl.maximum(magnitudes, 2.0**MIN_EXPONENT)) & EXPONENT)
    steps = to_bits(tl.fma(power_of_two_below, 2.0**SHIFT, magnitudes))
    codes_below = (to_bits(power_of_two_below) >> SHIFT) - (LOWEST_EXPONENT >> SHIFT)
    return (steps + codes_below) & 0xFF


@triton.jit
def e4m3_codes(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitude_codes = small_float_codes(tl.minimum(tl.abs(values), 448.0), 3, -6)
        return (magnitude_codes | ((to_bits(values) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def int4_codes(values: tl.tensor) -> tl.tensor:
    return to_bits(_clamp(values, -8.0, 7.0) + (INTEGER_SHIFTER + 8)) & 0xF


@triton.jit
def int8_codes(values: tl.tensor) -> tl.tensor:
    return to_bits(_clamp(values, -128.0, 127.0) + INTEGER_SHIFTER).to(tl.uint8)


@triton.jit
def _clamp(values: tl.tensor, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(values, LOWEST), HIGHEST)


@triton.jit
def round_to_bfloat16(values: tl.tensor) -> tl.tensor:
    """Round finite float32 values to BF16's precision, ties to even. Triton's interpreter would cast differently."""
    bits = to_bits(values)
    return from_bits((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000)


@triton.jit
def float_scale(amax: tl.tensor, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """Return the float32 scale that brings `amax` to the element's `LARGEST`. It is not finite if `amax` is not."""
    scale = tl.maximum(tl.div_rn(amax, LARGEST), MIN_FLOAT_SCALE)
    if POWER_OF_TWO:
        scale = from_bits((to_bits(scale) + MANTISSA) & EXPONENT)
    scale = tl.where(amax == 0, 1.0, scale)
    return tl.where(is_not_finite(amax), amax, scale)


@triton.jit
def e8m0_scale_codes(amax: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    """Return the absmax scales of E2M1 codes if `PACKED`, and otherwise of E4M3 codes."""
    # A mantissa above that of the largest element, 1.5 * 2**2 or 1.75 * 2**8, carries into the exponent.
    CARRY: tl.constexpr = 0x3FFFFF - (2 << 23) if PACKED else 0x1FFFFF - (8 << 23)
    codes = tl.maximum((to_bits(amax) + CARRY) >> 23, 0)
    return tl.where(is_not_finite(amax), E8M0_NAN, codes)


@triton.jit
def e4m3_scale_codes(amax: tl.tensor, global_scale: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return the absmax scales of E2M1 codes."""
    wanted = divide(amax, 6.0 * global_scale, NATIVE)
    return tl.where(wanted == 0, E4M3_ONE, tl.maximum(small_float_codes(tl.minimum(wanted, 448.0), 3, -6), 1))


@triton.jit
def e8m0_values(codes: tl.tensor) -> tl.tensor:
    return from_bits(tl.maximum(codes << 23, 1 << 22))  # the code 0 is a subnormal float32


@triton.jit
def e8m0_inverses(codes: tl.tensor) -> tl.tensor:
    return e8m0_values(254 - codes)


@triton.jit
def e4m3_values(codes: tl.tensor) -> tl.tensor:
    normal = from_bits((codes + (120 << 3)) << 20)  # the exponents' biases differ by 120
    return tl.where(codes >= E4M3_MIN_NORMAL, normal, codes.to(tl.float32) * 2.0**-9)


@triton.jit
def _add_neighbours(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)


@triton.jit
def _pairwise_sum(values: tl.tensor) -> tl.tensor:
    """Sum rows pair by pair, as the torch back end does. Their length is a power of two."""
    if values.shape[1] == 2:
        return tl.sum(values, 1)
    else:
        return _pairwise_sum(_add_neighbours(values))


@triton.jit
def searched_scale_codes(
    magnitudes: tl.tensor, absmax_codes: tl.tensor, global_scale: tl.tensor, E8M0: tl.constexpr, OFFSETS: tl.constexpr
) -> tl.tensor:
    """Return the scale under which each row of `magnitudes` has the least squared error as E2M1.

    The first offset is 0. A block that is not finite keeps its absmax scale, since none of its errors is the lesser.
    """
    LOWEST: tl.constexpr = 0 if E8M0 else E4M3_MIN_NORMAL
    HIGHEST: tl.constexpr = E8M0_MAX if E8M0 else E4M3_MAX
    start = tl.maximum(absmax_codes, LOWEST)
    for index in tl.static_range(len(OFFSETS)):
        candidate = tl.minimum(tl.maximum(start + OFFSETS[index], LOWEST), HIGHEST)
        if E8M0:
            divisor = e8m0_values(candidate)
            inverse = e8m0_inverses(candidate)
        else:
            divisor = e4m3_values(candidate) * global_scale
            inverse = tl.div_rn(1.0, divisor)
        scaled = magnitudes * inverse[:, None]
        clamped = tl.minimum(scaled, 6.0)
        power_of_two_below = from_bits(to_bits(tl.maximum(clamped, 1.0)) & EXPONENT)
        nearest = tl.fma(power_of_two_below, -(2.0**22), tl.fma(power_of_two_below, 2.0**22, clamped))
        difference = scaled - nearest
        error = _pairwise_sum(difference * difference)
        # Errors are in units of the first candidate, so that tiny weights do not underflow when squared.
        if index == 0:
            start_inverse = inverse
            ratio = divisor * start_inverse
            best = start
            least_error = error * (ratio * ratio)
        else:
            ratio = divisor * start_inverse
            error *= ratio * ratio
            best = tl.where(error < least_error, candidate, best)
            least_error = tl.minimum(error, least_error)
    return best


@triton.jit
def searched_int4_scales(values: tl.tensor, absmax_scales: tl.tensor, OFFSETS: tl.constexpr) -> tl.tensor:
    """Return the BF16 scale, as a float32, under which each row of `values` has the least squared error as INT4."""
    for index in tl.static_range(len(OFFSETS)):
        if index == 0:
            candidate = absmax_scales
        else:
            candidate = round_to_bfloat16(tl.maximum(absmax_scales * (1 + OFFSETS[index] / 32), MIN_FLOAT_SCALE))
        inverse = tl.div_rn(1.0, candidate)
        scaled = values * inverse[:, None]
        difference = scaled - ((_clamp(scaled, -8.0, 7.0) + INTEGER_SHIFTER) - INTEGER_SHIFTER)
        error = _pairwise_sum(difference * difference)
        if index == 0:
            start_inverse = inverse
            ratio = candidate * start_inverse
            best = candidate
            least_error = error * (ratio * ratio)
        else:
            ratio = candidate * start_inverse
            error *= ratio * ratio
            best = tl.where(error < least_error, candidate, best)
            least_error = tl.minimum(error, least_error)
    return best
