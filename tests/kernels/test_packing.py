from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeconv.kernels import steps
from moeconv.kernels.packing import Packing
from moeconv.kernels.shapes import PackedShapes
from moeconv.kernels.table import KERNELS
from moeconv.numerics.tensor import QuantizedTensor
from moeconv.storage.tensors import TORCH_DTYPES
from tests.support.experts import RELU2, SWIGLU, digest, fixed_bytes, fixed_experts
from tests.support.layout_cases import CASES, known_answers
from tests.support.simulated_kernels import unshuffle
from tests.support.weights import FORMATS, gaussian


def shapes_and_digests(experts):
    values = []
    for value in vars(experts).values():
        if isinstance(value, QuantizedTensor):
            values.extend(vars(value).values())
        else:
            values.append(value)
    return [(value.shape, digest([value])) for value in values if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_the_bytes_are_flashinfers(case):
    assert case.packed_digest() == known_answers()[case.key]


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=lambda kernel: kernel.name)
@given(hidden=st.integers(1, 9), intermediate=st.integers(1, 9), gated=st.booleans())
def test_packing_gives_the_planned_tensors_and_unpacking_inverts_it(kernel, hidden, intermediate, gated):
    experts = fixed_experts(kernel.weights, 32 * hidden, 32 * intermediate, gated)
    biases = {
        f"{name}_bias": gaussian(2, stack.shape[1]).to(TORCH_DTYPES[kernel.layout.bias_dtype])
        for name, stack in experts.projections.items()
    }
    experts = replace(experts, input_scale=torch.ones(2), down_input_scale=torch.full((2,), 3.0), **biases)
    packing = Packing.of(kernel.layout, experts)
    packed = packing.pack(experts)
    assert shapes_and_digests(packing.unpack(packed)) == shapes_and_digests(experts)

    outline = packing.outline(2, biases=True, input_scales=True)
    planned = [(tensor.name, TORCH_DTYPES[tensor.dtype], tensor.shape) for tensor in outline]
    assert planned == [(name, tensor.dtype, tensor.shape) for name, tensor in packed.items()]


@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation", "fc1_shape", "fc2_shape"),
    [(2880, 2880, SWIGLU, (5888, 3072), (2944, 2944)), (2688, 1856, RELU2, (1920, 2816), (2688, 1920))],
)
def test_padding_at_real_sizes(hidden, intermediate, activation, fc1_shape, fc2_shape):
    layer = PackedShapes(KERNELS["T3"].layout, FORMATS["mxfp8"], activation, hidden, intermediate)
    shapes = {tensor.name: tensor.shape for tensor in layer.outline(1, biases=False, input_scales=False)}
    assert shapes["fc1_weight"] == (1, *fc1_shape)
    assert shapes["fc2_weight"] == (1, *fc2_shape)


def test_int4_is_padded_with_codes_that_mean_zero():
    experts = fixed_experts("int4", 32, 32, gated=True)
    packed = Packing.of(KERNELS["T7"].layout, experts).pack(experts)
    assert packed["fc2_weight"].shape == (2, 1, 256, 128)
    assert not packed["fc2_weight"][:, :, 32:].any() and not packed["fc2_weight"][..., 16:].any()


def test_a_step_on_a_view_with_an_odd_offset():
    stack = fixed_bytes("view", (2, 64, 35), torch.uint8)[:, :, 3:]
    assert torch.equal(unshuffle(steps.SHUFFLE_32.apply(stack), gated=False), stack)
