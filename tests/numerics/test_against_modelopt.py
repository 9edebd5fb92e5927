"""Compares with ModelOpt's own results. docs/formats.md lists the differences that these tests allow."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from tests.support.checkpoints import assert_same_tensors, load
from tests.support.weights import FORMATS, assert_same_bytes, awkward, gaussian, quantized, raw

qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("index", [0, 1, 2, 3, 4, 5, 8])
def test_nvfp4_absmax_is_bit_exact(dtype, index):
    matrix = awkward(dtype)[index]
    codes, block_scales, global_scale = qtensor.NVFP4QTensor.quantize(matrix, 16)
    result = quantized(matrix[None], "nvfp4", Rounding())
    assert torch.equal(raw(result.global_scale), raw(global_scale))
    assert torch.equal(raw(result.block_scales), raw(block_scales))
    assert torch.equal(raw(result.codes), raw(codes._quantized_data))


@pytest.mark.parametrize("name", ["fp8", "fp8-block", "fp8-channel", "mxfp8"])
def test_eight_bit_formats_are_bit_exact(name):
    weights = awkward()[[0, 1, 3, 4]]
    assert_same_bytes(quantized(weights, name), quantized(weights, name, Rounding(), "modelopt"))


def test_mxfp4_differs_only_in_ties_and_the_sign_of_zero():
    weights = gaussian(1, 256, 256)
    result = quantized(weights, "mxfp4", Rounding(), "cpu")
    modelopt_result = quantized(weights, "mxfp4", Rounding(), "modelopt")
    assert torch.equal(result.block_scales, modelopt_result.block_scales)
    assert not torch.equal(result.decode(), modelopt_result.decode())
    assert torch.equal((result.decode() - weights).abs(), (modelopt_result.decode() - weights).abs())


def test_torch_does_not_stand_in_for_modelopt():
    fmt = replace(FORMATS["mxfp4"], coding=Coding("e2m1", block=(1, 32), scale_type="f32"))
    with pytest.raises(moeconv.MoeconvError, match="cannot write this format"):
        quantized(gaussian(1, 4, 32), fmt, Rounding(), "modelopt")


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_integers_are_refused_while_planning(qwen, name, tmp_path):
    with pytest.raises(moeconv.MoeconvError, match=f"cannot write {name}. Leave out --backend modelopt"):
        moeconv.quantize(qwen, tmp_path / "out", format=name, backend="modelopt", device="cpu", dry_run=True)


def test_the_modelopt_back_end_writes_the_same_checkpoint(qwen, converted, tmp_path):
    report = moeconv.quantize(qwen, tmp_path / "out", format="nvfp4", backend="modelopt", device="cpu")
    assert (report.backend, report.rounding) == ("modelopt", "absmax")
    assert_same_tensors(load(tmp_path / "out"), load(converted("nvfp4", rounding="absmax")))
