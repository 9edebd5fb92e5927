"""The weight check and `verify --source` on integers: honest rounding passes, and planted faults do not."""

from dataclasses import replace

import pytest
import torch

from moeconv import GateError
from moeconv.numerics.backends import load_backend
from moeconv.numerics.gptq import round_with_hessian
from moeconv.numerics.tensor import QuantizedTensor
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.weights import check_weights
from tests.support.weights import FORMATS, gaussian, quantized

OURS = ["int4", "int4-g64", "int4-g128", "int8"]
# The bits of a code, and the width of a group, which is 0 for a whole row.
THEIRS = [(4, 32), (4, 128), (4, 0), (8, 0)]


def heavy_tailed(rows=96, columns=512):
    """Return one matrix whose rows and columns vary in size, with a few large weights and some dead rows."""
    weights = gaussian(1, rows, columns).float()
    weights *= (gaussian(rows, 1, seed=1, scale=0.4) + gaussian(columns, seed=2, scale=0.3)).exp()
    weights[0, 3::16, 5] = 0.8
    weights[0, :2] *= 1e-20
    return weights.bfloat16()


def check(weights, stack):
    return check_weights({"up": weights}, {"up": stack}, load_backend("cpu"), lambda key, _: key)


def under_scales(weights, fmt, scales, zero_points=None):
    """Round each weight to its nearest code under these scales."""
    element = fmt.coding.element
    steps = weights.float().unflatten(2, (scales.shape[2], -1)) / scales.float()[..., None]
    if zero_points is not None:
        steps += zero_points[..., None]
    return QuantizedTensor(fmt, element.pack(element.encode(steps.flatten(2), 1.0)), scales, None, zero_points)


def as_another_tool(weights, bits, width, rule):
    fmt = FORMATS["int4" if bits == 4 else "int8"]
    fmt = replace(fmt, coding=replace(fmt.coding, block=(1, width)))
    groups = weights.float().unflatten(2, (-1, width or weights.shape[2]))
    lowest, highest = groups.amin(3).clamp(max=0), groups.amax(3).clamp(min=0)
    half_range = 2 ** (bits - 1)
    if rule == "asymmetric":
        scales = ((highest - lowest) / (2 * half_range - 1)).clamp(min=1e-5).half().float()
        return under_scales(weights, fmt, scales, (-half_range - lowest / scales).round())
    peaks = torch.maximum(highest, -lowest)
    scales = {
        "symmetric": peaks / (half_range - 1),
        "clipped": torch.minimum(peaks, peaks.median() + peaks * (0.5 if bits == 4 else 0.9)) / half_range,
        "signed": peaks / half_range,
    }[rule].clamp(min=1e-5)
    if rule == "signed":  # The largest magnitude gets the lowest code, so half of the scales are negative.
        scales = scales.where(-lowest > highest, -scales)
    return under_scales(weights, fmt, scales.half().float())


@pytest.mark.parametrize("name", OURS)
def test_heavy_tails_pass_both_checks(name):
    weights = heavy_tailed()
    stack = quantized(weights, name)
    assert check(weights, stack)
    assert not disagreeing(stack, weights)


@pytest.mark.parametrize("name", OURS)
def test_a_scale_that_is_too_large_does_not_excuse_itself(name):
    weights = heavy_tailed()
    scales = quantized(weights, name).block_scales
    scales[0, 70, -1] *= 3
    with pytest.raises(GateError, match=f"further off than half a step of {name}"):
        check(weights, under_scales(weights, FORMATS[name], scales))


@pytest.mark.parametrize("name", OURS)
def test_rounding_down_is_caught(name):
    weights = gaussian(1, 16, 256)
    scales = quantized(weights, name).block_scales
    half_steps = scales.float().repeat_interleave(256 // scales.shape[2], 2) / 2
    with pytest.raises(GateError, match="does not decode"):
        check(weights, under_scales(weights - half_steps, FORMATS[name], scales))


def test_an_outlier_costs_int8_its_row_and_hides_no_fault():
    weights = gaussian(1, 16, 256)
    weights[0, 3, 5] = 1e5
    stack = quantized(weights, "int8")
    assert not stack.codes[0, 3, 32:].any()
    assert check(weights, stack)
    assert not disagreeing(stack, weights)

    stack.codes[0, 9, 100] ^= 0x10
    with pytest.raises(GateError, match="does not decode"):
        check(weights, stack)


@pytest.mark.parametrize("outlier", [3, 1e5])
def test_outliers_that_flush_most_rows_of_int8_are_named(outlier):
    weights = gaussian(1, 16, 256)
    weights[0, :12, 5] = outlier
    stack = quantized(weights, "int8")
    with pytest.raises(GateError, match=r"up is lost in int8: up holds an outlier of \S+ at \[0, 5\]"):
        check(weights, stack)
    assert disagreeing(stack, weights)


@pytest.mark.parametrize("name", OURS)
def test_gptq_agrees_with_its_source(name):
    weights = heavy_tailed(columns=256)
    mixing = gaussian(256, 256, seed=3, scale=1).float() * torch.logspace(0, -1.5, 256)[:, None]
    hessian = mixing.T @ mixing
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(256)
    assert not disagreeing(round_with_hessian(weights.float(), hessian[None], FORMATS[name]), weights)


@pytest.mark.parametrize(("bits", "width"), THEIRS)
@pytest.mark.parametrize("rule", ["symmetric", "asymmetric", "signed", "clipped"])
def test_other_tools_agree_with_their_source(bits, width, rule):
    weights = torch.cat([heavy_tailed(), gaussian(1, 96, 512, scale=1e-7)])
    assert not disagreeing(as_another_tool(weights, bits, width, rule), weights).any()


@pytest.mark.parametrize(("bits", "width"), THEIRS)
@pytest.mark.parametrize(
    "fault",
    ["zero points off by one", "zero points of other rows", "scales too large", "a lost row", "a doubled scale"],
)
def test_faults_of_other_tools_are_caught(bits, width, fault):
    weights = heavy_tailed()
    stack = as_another_tool(weights, bits, width, "asymmetric")
    if fault == "zero points off by one":
        stack.zero_points.add_(1)
    elif fault == "zero points of other rows":
        stack.zero_points.copy_(stack.zero_points.flip(1))
    elif fault == "scales too large":
        stack.block_scales.mul_(1.15)
    elif fault == "a lost row":
        stack.block_scales[0, 70] = 0
    else:
        stack.block_scales[0, 70, -1] *= 2
    assert disagreeing(stack, weights)
