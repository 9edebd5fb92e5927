"""Faults in codes and scales that show without a source."""

import pytest
import torch

import moeconv
from tests.support.checkpoints import edited
from tests.support.corpus import UP, VALUES, Case
from tests.support.edits import change_all, scale, set_byte, zero_bytes
from tests.support.findings import fault_codes, warning_codes
from tests.support.static_fp8 import make_static


@pytest.mark.parametrize("name", VALUES)
def test_the_values_show_exactly_these_faults(converted, name, tmp_path):
    case = VALUES[name]
    assert fault_codes(moeconv.verify(case.build(converted, tmp_path))) == {case.code, *case.also}


@pytest.mark.parametrize(
    ("code", "case"),
    [
        ("expert-zero", Case(None, "mxfp8", zero_bytes(f"{UP}.weight$"))),
        ("second-rounding", Case(None, "fp8", scale(f"{UP}.weight_scale", 1.1))),
        ("scale-subnormal", Case(None, "nvfp4", set_byte(f"{UP}.weight_scale", 3))),
        ("input-scale-unset", Case(None, "nvfp4", change_all("input_scale", torch.ones_like))),
        ("input-scales-differ", Case(None, "nvfp4", scale(f"{UP}.input_scale", 2))),
    ],
)
def test_a_warning_leaves_it_valid(converted, code, case, tmp_path):
    result = moeconv.verify(case.build(converted, tmp_path))
    assert result.sound
    assert warning_codes(result) == {code}


def test_unequal_input_scales_are_a_fault_where_the_engines_compare_them(converted, tmp_path):
    static = make_static(converted("fp8"), tmp_path / "static")
    moeconv.convert(static, tmp_path / "converted", dialect="compressed-tensors")
    unequal = edited(tmp_path / "converted", tmp_path / "unequal", scale(f"{UP}.input_scale", 2))
    assert fault_codes(moeconv.verify(unequal)) == {"input-scales-differ"}
