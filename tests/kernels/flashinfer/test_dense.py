import pytest
import torch

import moeconv
from tests.support.experts import digest
from tests.support.simulated_kernels import unshuffle, unswizzle
from tests.support.weights import gaussian, quantized


@pytest.mark.parametrize("kernel", ["cutlass", "trtllm", "trtllm-dense-mxfp8"])
def test_the_dense_gemms_layout(kernel):
    weight = quantized(gaussian(1, 160, 256), "mxfp8")
    arguments = moeconv.pack_mxfp8_linear(weight.codes[0], weight.block_scales[0], kernel=kernel).arguments
    codes = arguments["b"].T[None].view(torch.uint8)
    scales = unswizzle(arguments["b_descale"][None], 160, 8)
    if kernel != "cutlass":
        codes = unshuffle(codes, gated=False)
        scales = unshuffle(scales, gated=False)
    assert digest([codes, scales]) == digest([weight.codes, weight.block_scales])
    with pytest.raises(moeconv.MoeconvError, match="takes widths from 128"):
        moeconv.pack_mxfp8_linear(weight.codes[0, :64], weight.block_scales[0, :64], kernel=kernel)
