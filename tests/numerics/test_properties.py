"""What must hold for the weights of any format, after they are quantized or moved to another format."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeconv import GateError
from moeconv.numerics.backends import load_backend
from moeconv.numerics.elements import INT4
from moeconv.numerics.recode import recode_together
from moeconv.numerics.rounding import Rounding
from moeconv.verification.checks.runs import has_local_scales
from moeconv.verification.checks.weights import check_weights
from tests.support.weights import FORMATS, awkward, every_scheme, gaussian, quantized, relative_error

CPU = load_backend("cpu")


def passes_weight_check(weights, result):
    return check_weights({"up": weights}, {"up": result}, CPU, lambda name, index: f"{name} {index}")


@every_scheme
def test_hard_matrices_stay_within_the_bound(fmt, rounding):
    weights = awkward()
    result = quantized(weights, fmt, rounding)
    assert passes_weight_check(weights, result)
    assert result.decode().isfinite().all()
    assert not result.decode()[6].any()


@every_scheme
@given(values=st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=32), filler=st.floats(0, 1))
def test_any_block_stays_within_the_bound(fmt, rounding, values, filler):
    weights = torch.full((1, 1, 128), filler * max(map(abs, values)))
    weights[0, 0, : len(values)] = torch.tensor(values)
    try:
        assert passes_weight_check(weights, quantized(weights, fmt, rounding))
    except GateError as refusal:
        # Under a shared scale, one weight can flush most of so small a matrix.
        assert "outlier" in str(refusal) and not has_local_scales(fmt.coding)
        assert filler < 0.03


@every_scheme
@given(seed=st.integers(0, 99), exponent=st.integers(-12, 12))
def test_a_sign_or_a_power_of_two_passes_through(fmt, rounding, seed, exponent):
    weights = gaussian(1, 8, 128, seed=seed)
    is_symmetric = fmt.coding.element is not INT4  # -7.5 steps round to -8, and 7.5 to 7
    factor = (-1 if is_symmetric else 1) * 2.0**exponent
    scaled = quantized(weights * factor, fmt, rounding).decode()
    assert torch.equal(scaled, quantized(weights, fmt, rounding).decode() * factor)


@pytest.mark.parametrize(("name", "most"), [("nvfp4", 0.082), ("mxfp4", 0.112)])
def test_search_beats_absmax(name, most):
    weights = gaussian(1, 256, 512)
    search = relative_error(quantized(weights, name).decode(), weights)
    absmax = relative_error(quantized(weights, name, Rounding()).decode(), weights)
    assert search < most < 0.97 * absmax


@pytest.mark.parametrize(
    ("source", "power_of_two", "target"),
    [("fp8-block", True, "mxfp8"), ("mxfp4", False, "mxfp8"), ("mxfp4", False, "nvfp4"), ("nvfp4", False, "nvfp4a16")],
)
def test_exact_conversions(source, power_of_two, target):
    weights = gaussian(2, 136, 160) * 2.0 ** torch.arange(-4, 4).repeat(17)[:, None]
    before = quantized(weights, source, Rounding.for_format(FORMATS[source], power_of_two=power_of_two))
    (after,) = recode_together([before], [before.decode()], FORMATS[target], Rounding.for_format(FORMATS[target]), CPU)
    assert torch.equal(after.decode(), before.decode())


def test_mxfp4_out_of_nvfp4s_range_is_rounded_again():
    weights = gaussian(2, 4, 64)
    weights[1, 0] *= 2.0**-20
    before = quantized(weights, "mxfp4")
    fmt = FORMATS["nvfp4"]
    (after,) = recode_together([before], [before.decode()], fmt, Rounding.for_format(fmt), CPU)
    assert [torch.equal(*pair) for pair in zip(after.decode(), before.decode(), strict=True)] == [True, False]
    assert passes_weight_check(before.decode(), after)
