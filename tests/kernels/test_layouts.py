from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moeconv
from moeconv.kernels import steps
from moeconv.kernels.packing import Packing
from moeconv.kernels.table import KERNELS
from moeconv.numerics.tensor import QuantizedTensor
from tests.support.experts import RELU2, SWIGLU, digest, fixed_bytes, fixed_experts
from tests.support.layout_cases import CASES, known_answers, our_digest
from tests.support.simulated_kernels import unshuffle, unswizzle
from tests.support.weights import FORMATS, gaussian, quantized


def every_tensor(experts):
    fields = (
        vars(value).values() if isinstance(value, QuantizedTensor) else [value] for value in vars(experts).values()
    )
    return [(each.shape, digest([each])) for values in fields for each in values if isinstance(each, torch.Tensor)]


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_flashinfers(case):
    assert our_digest(case) == known_answers()[case]


@pytest.mark.parametrize("name", KERNELS)
@given(hidden=st.integers(1, 9), intermediate=st.integers(1, 9), gated=st.booleans())
def test_unpacking_inverts_packing_at_any_size(name, hidden, intermediate, gated):
    kernel = KERNELS[name]
    experts = fixed_experts(kernel.weights, 32 * hidden, 32 * intermediate, gated)
    biases = {
        f"{key}_bias": gaussian(2, stack.shape[1]).to(kernel.layout.bias_dtype)
        for key, stack in experts.projections.items()
    }
    experts = replace(experts, **biases)
    packing = Packing.of(kernel.layout, experts)
    packed = packing.pack(experts)
    assert every_tensor(packing.unpack(packed)) == every_tensor(experts)
    outline = packing.outline(2, biases=True, input_scales=False)
    assert {key: (each.dtype, each.shape) for key, each in outline.items()} == {
        key: (each.dtype, each.shape) for key, each in packed.items()
    }


@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation", "first", "second"),
    [(2880, 2880, SWIGLU, (5888, 3072), (2944, 2944)), (2688, 1856, RELU2, (1920, 2816), (2688, 1920))],
)
def test_padding_at_real_sizes(hidden, intermediate, activation, first, second):
    outline = Packing(KERNELS["T3"].layout, FORMATS["mxfp8"], activation, hidden, intermediate).outline(1, False, False)
    assert (outline["fc1_weight"].shape[1:], outline["fc2_weight"].shape[1:]) == (first, second)


def test_a_step_on_a_view_with_an_odd_offset():
    stack = fixed_bytes("view", (2, 64, 35), torch.uint8)[:, :, 3:]
    assert torch.equal(unshuffle(steps.SHUFFLE_32.apply(stack), gated=False), stack)


@pytest.mark.parametrize("kernel", ["cutlass", "trtllm"])
def test_the_dense_gemms_layout(kernel):
    weight = quantized(gaussian(1, 160, 256), "mxfp8")
    arguments = moeconv.pack_mxfp8_linear(weight.codes[0], weight.block_scales[0], kernel=kernel).arguments
    parts = arguments["b"].T[None].view(torch.uint8), unswizzle(arguments["b_descale"][None], 160, 8)
    restored = [unshuffle(part, gated=False) if kernel == "trtllm" else part for part in parts]
    assert digest(restored) == digest([weight.codes, weight.block_scales])
    with pytest.raises(moeconv.MoeconvError, match="takes widths from 128"):
        moeconv.pack_mxfp8_linear(weight.codes[0, :64], weight.block_scales[0, :64], kernel=kernel)
