"""The compiled Triton kernels give the bytes that torch gives on a CPU, and measure as it does.

Triton's interpreter cannot show a fused multiply-add, an inexact division or the order of a sum across threads. Each
case compiles a kernel, so there are few. `tests/numerics` has the rest, and runs on a GPU too.
"""

import pytest
import torch

from moeconv.numerics.backends import load_backend
from moeconv.numerics.rounding import Rounding
from tests.support.weights import FORMATS, assert_same_bytes, awkward, gaussian, near_ties, quantized


def assert_encodes_as_torch(weights, fmt, rounding):
    assert_same_bytes(quantized(weights.cuda(), fmt, rounding, "triton"), quantized(weights, fmt, rounding, "torch"))


@pytest.mark.parametrize(
    ("name", "rounding_name", "dtype", "columns"),
    [
        ("int4", "search", torch.bfloat16, 2048),
        ("int4", "absmax", torch.bfloat16, 2048),
        ("int4-g128", "search", torch.bfloat16, 2048),
        ("int4-g128", "absmax", torch.bfloat16, 2048),
        ("int8", "absmax", torch.bfloat16, 2048),
        ("fp8-channel", "absmax", torch.bfloat16, 2048),
        ("nvfp4", "search", torch.bfloat16, 2048),
        ("int4-g64", "absmax", torch.float16, 192),
        ("int8", "absmax", torch.float32, 150),
        ("fp8-channel", "absmax", torch.float16, 7168),
    ],
    ids=str,
)
def test_bytes_equal_the_reference(name, rounding_name, dtype, columns):
    rounding = Rounding.for_format(FORMATS[name], rounding_name)
    assert_encodes_as_torch(awkward(dtype, columns=columns), name, rounding)


def test_near_ties_of_a_search_fall_as_in_the_reference():
    fmt = FORMATS["int4-g128"]
    assert_encodes_as_torch(near_ties(fmt, rows=512), fmt, Rounding.for_format(fmt))


@pytest.mark.parametrize("name", ["int4", "int4-g128", "int8"])
def test_measures_agree(name):
    weights = awkward(columns=2048)[:7]
    result = quantized(weights, name, Rounding(), "torch")
    result.codes.view(torch.uint8)[:, 3, :16] = 0x77
    actual = load_backend("triton").measure(weights.cuda(), result.map(torch.Tensor.cuda))
    expected = load_backend("torch").measure(weights, result)
    assert (expected.excess > 0).sum() >= 4
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_a_value_that_is_not_finite_shows_in_a_scale_and_in_the_flag(name):
    flags = torch.zeros(3, dtype=torch.int32, device="cuda")
    for flag, value in enumerate([1.0, torch.nan, -torch.inf]):
        weights = gaussian(2, 16, 2048).cuda()
        weights[1, 2, 37] = value
        _, scales = load_backend("triton").encode(weights, FORMATS[name].coding, Rounding(), None, flags, flag)
        assert scales.isfinite().flatten(1).all(1).tolist() == [True, flag == 0]
    assert flags.tolist() == [0, 1, 1]
