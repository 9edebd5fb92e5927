"""ModelOpt's own results. docs/formats.md lists the differences that these tests allow."""

import pytest
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor

import moeconv
from moeconv.numerics.rounding import Rounding
from tests.support.checkpoints import assert_same_tensors, load
from tests.support.weights import assert_same_bytes, awkward, gaussian, quantized, raw


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("index", [0, 1, 2, 3, 4, 5, 8])
def test_nvfp4_absmax_is_bit_exact(dtype, index):
    matrix = awkward(dtype)[index]
    codes, block_scales, global_scale = NVFP4QTensor.quantize(matrix, 16)
    ours = quantized(matrix[None], "nvfp4", Rounding())
    assert torch.equal(raw(ours.global_scale), raw(global_scale))
    assert torch.equal(raw(ours.block_scales), raw(block_scales))
    assert torch.equal(raw(ours.codes), raw(codes._quantized_data))


@pytest.mark.parametrize("name", ["fp8", "fp8-block", "mxfp8"])
def test_eight_bit_formats_are_bit_exact(name):
    weights = awkward()[[0, 1, 3, 4]]
    assert_same_bytes(quantized(weights, name), quantized(weights, name, Rounding(), "modelopt"))


def test_mxfp4_differs_only_in_ties_and_the_sign_of_zero():
    weights = gaussian(1, 256, 256)
    ours, theirs = (quantized(weights, "mxfp4", Rounding(), backend) for backend in ("cpu", "modelopt"))
    assert torch.equal(ours.block_scales, theirs.block_scales)
    assert not torch.equal(ours.decode(), theirs.decode())
    assert torch.equal((ours.decode() - weights).abs(), (theirs.decode() - weights).abs())


def test_the_modelopt_back_end_writes_the_same_checkpoint(qwen, converted, tmp_path):
    report = moeconv.quantize(qwen, tmp_path / "out", format="nvfp4", backend="modelopt", device="cpu")
    assert (report.backend, report.rounding) == ("modelopt", "absmax")
    assert_same_tensors(load(tmp_path / "out"), load(converted("nvfp4", rounding="absmax")))
