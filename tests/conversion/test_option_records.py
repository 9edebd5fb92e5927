"""The options refuse what contradicts itself when they are made, and a dry run needs no torch."""

import subprocess
import sys
from typing import get_args

import pytest

from moeconv import MoeconvError
from moeconv.conversion.options import CalibrationOptions, KernelOptions, Validation
from moeconv.verification.checks.kernel_check import VALIDATIONS


@pytest.mark.parametrize(
    ("record", "values", "message"),
    [
        (CalibrationOptions, {"generated_samples": 0}, "--generated-samples needs text"),
        (CalibrationOptions, {"text": "a.txt", "generated_samples": -1}, "is negative"),
        (KernelOptions, {"validate": "kernal"}, "Did you mean kernel"),
    ],
)
def test_a_record_validates_itself(record, values, message):
    with pytest.raises(MoeconvError, match=message):
        record(**values)


def test_the_typed_validations_are_the_real_ones():
    assert set(get_args(Validation)) == set(VALIDATIONS)


def test_a_dry_run_on_a_cpu_imports_no_torch(qwen, converted, tmp_path):
    program = """
import sys, moeconv
source, quantized, output = sys.argv[1:]
report = moeconv.quantize(source, output, format="nvfp4", device="cpu", dry_run=True)
assert report.device == report.backend == "cpu" and report.fingerprint and report.compatibility
moeconv.convert(quantized, output, dialect="compressed-tensors", dry_run=True)
moeconv.dequantize(quantized, output, device="cpu", dry_run=True)
print(sorted({"torch", "numba", "triton"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", program, qwen, converted("nvfp4"), tmp_path]
    assert subprocess.check_output(command, text=True).strip() == "[]"
