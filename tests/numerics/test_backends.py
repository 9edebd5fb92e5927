"""The compiled back ends give the torch back end's bytes and measurements."""

import importlib.util
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeconv.numerics.backends import BACKENDS, load_backend
from moeconv.numerics.formats import all_formats
from moeconv.numerics.rounding import Rounding
from tests.support.weights import (
    assert_same_bytes,
    awkward,
    every_readable_scheme,
    every_scheme,
    gaussian,
    near_ties,
    quantized,
    raw,
)

COMPILED = ["cpu", "triton"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
VECTORS = [
    pytest.param(fmt, vector, backend, id=f"{fmt.name}-{index}-{backend}")
    for fmt in all_formats().values()
    for index, vector in enumerate(fmt.vectors)
    for backend in ["torch", *COMPILED]
]


def placed(weights, backend):
    return weights.to(BACKENDS[backend].devices[0])


def is_slow(rounding, backend):
    """Return whether this is a search in Triton's interpreter."""
    return rounding.search and backend == "triton" and not torch.cuda.is_available()


def width_for(fmt, least):
    """Return the least width from `least` on that the format allows."""
    return math.ceil(least / fmt.hidden_multiple) * fmt.hidden_multiple


def spoil_some_codes(result):
    """Make a stretch of each matrix wrong, so that the excess over the bound is not zero."""
    result.codes.view(torch.uint8)[:, 3, :16] = 0x77


@pytest.mark.parametrize(("fmt", "vector", "backend"), VECTORS)
def test_known_answers(fmt, vector, backend):
    weights = torch.zeros(1, 1, 128, dtype=torch.bfloat16)
    weights[0, 0, : len(vector["weights"])] = torch.tensor(vector["weights"])
    result = quantized(placed(weights, backend), fmt, Rounding(), backend)
    expected = bytes.fromhex(vector["codes"])
    assert bytes(raw(result.codes)[: len(expected)].tolist()) == expected
    if result.block_scales is not None:
        scales = result.block_scales if result.block_scales.itemsize > 1 else raw(result.block_scales)
        assert scales.flatten()[0] == vector["block_scale"]
    if result.global_scale is not None:
        assert result.global_scale == vector["global_scale"]


@every_scheme
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", COMPILED)
def test_bytes_equal_the_reference(fmt, rounding, dtype, backend):
    if is_slow(rounding, backend) and dtype != torch.bfloat16:
        pytest.skip("slow in the interpreter, and only the load differs")
    weights = awkward(dtype, columns=width_for(fmt, 160))
    if is_slow(rounding, backend):
        weights = torch.cat([weights[:, :2], weights[:, 126:132]], 1)
    actual = quantized(placed(weights, backend), fmt, rounding, backend)
    assert_same_bytes(actual, quantized(weights, fmt, rounding, "torch"))


@every_readable_scheme
@given(rows=st.integers(1, 200), blocks=st.integers(1, 9), exponent=st.integers(-40, 20), seed=st.integers(0, 99))
def test_cpu_equals_the_reference_at_any_shape_and_size(fmt, rounding, rows, blocks, exponent, seed):
    columns = blocks * max(fmt.hidden_multiple, 15)
    weights = gaussian(2, rows, columns, seed=seed, scale=2.0**exponent)
    assert_same_bytes(quantized(weights, fmt, rounding), quantized(weights, fmt, rounding, "torch"))


@every_scheme
@pytest.mark.parametrize("backend", COMPILED)
def test_views_of_a_stacked_tensor(fmt, rounding, backend):
    width = width_for(fmt, 64)
    stacked = placed(gaussian(2, 16, width), backend)
    for view in (stacked[:, 8:], stacked[:, 1::2], stacked.view(2, width, 16).mT):
        expected = quantized(view.contiguous().cpu(), fmt, rounding, "torch")
        assert_same_bytes(quantized(view, fmt, rounding, backend), expected)


@every_readable_scheme
def test_a_matrix_split_over_threads(fmt, rounding):
    weights = gaussian(1, 2200, width_for(fmt, 32))
    result = quantized(weights, fmt, rounding)
    assert_same_bytes(result, quantized(weights, fmt, rounding, "torch"))
    actual = load_backend("cpu").measure(weights, result)
    expected = load_backend("torch").measure(weights, result)
    torch.testing.assert_close(actual.squared_error, expected.squared_error, rtol=1e-4, atol=0)


@every_scheme
@pytest.mark.parametrize("backend", COMPILED)
def test_measures_agree(fmt, rounding, backend):
    weights = awkward(columns=width_for(fmt, 160))[:7]
    result = quantized(weights, fmt, rounding)
    spoil_some_codes(result)
    actual = load_backend(backend).measure(placed(weights, backend), result.map(lambda part: placed(part, backend)))
    expected = load_backend("torch").measure(weights, result)
    assert (expected.excess > 0).sum() >= 4
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-30)


@every_readable_scheme
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_cpu_encodes_and_measures_every_readable_coding(fmt, rounding, dtype):
    weights = awkward(dtype, columns=width_for(fmt, 150))
    result = quantized(weights, fmt, rounding)
    assert_same_bytes(result, quantized(weights, fmt, rounding, "torch"))
    spoil_some_codes(result)
    actual = load_backend("cpu").measure(weights, result)
    expected = load_backend("torch").measure(weights, result)
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("name", ["int4", "int4-g64", "int4-g128"])
@pytest.mark.parametrize("backend", COMPILED)
def test_near_ties_of_a_search_fall_as_in_the_reference(name, backend):
    """In a block that two scales fit equally well, only the order of the sum decides."""
    weights = near_ties(all_formats()[name], rows=48)
    assert_same_bytes(
        quantized(placed(weights, backend), name, backend=backend), quantized(weights, name, backend="torch")
    )


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("kind", ["float16", "negative float32", "zero points", "a partial group"])
def test_integers_from_other_tools_are_measured(kind, backend):
    weights = gaussian(2, 8, 80 if kind == "a partial group" else 96)
    result = quantized(placed(weights, backend), "int4", Rounding(), backend).map(torch.Tensor.cpu)
    assert_same_bytes(result, quantized(weights, "int4", Rounding(), "torch"))
    if kind == "float16":
        result = replace(result, block_scales=result.block_scales.half())
    elif kind == "negative float32":
        weights = -weights
        result = replace(result, block_scales=-result.block_scales.float())
    elif kind == "zero points":
        result = replace(result, zero_points=torch.ones_like(result.block_scales))
    actual = load_backend(backend).measure(placed(weights, backend), result.map(lambda part: placed(part, backend)))
    expected = (result.decode() - weights).double().square().sum((1, 2))
    torch.testing.assert_close(actual.squared_error, expected, rtol=1e-4, atol=0)
    assert (actual.excess > 0).tolist() == [kind == "zero points"] * 2


@pytest.mark.parametrize("backend", COMPILED)
def test_the_shipped_formats_do_not_fall_back_on_torch(backend):
    calibrated = {fmt.calibrated for fmt in all_formats().values()}
    for fmt in all_formats().values():
        if fmt.source_only and fmt.name not in calibrated:  # it is only ever copied or decoded
            continue
        assert BACKENDS[backend].supports(fmt.coding), fmt.name
        assert BACKENDS[backend].supports(fmt.coding, Rounding.for_format(fmt)), fmt.name


def test_the_cpu_kernels_run_where_no_cache_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError(locator.get_cache_path())

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    spec = importlib.util.find_spec("moeconv.numerics.backends.cpu_kernels")
    kernels = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernels)
    assert kernels.amax_bits(torch.arange(32, dtype=torch.int32).view(torch.uint32).numpy()) == 31
