import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeconv.numerics.gptq import round_with_hessian
from tests.support.weights import FORMATS, gaussian, quantized, relative_error

FOUR_BIT = pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])


@FOUR_BIT
@settings(max_examples=10)
@given(blocks=st.integers(1, 9), seed=st.integers(0, 99))
def test_inputs_without_structure_give_the_plain_search(name, blocks, seed):
    weights = gaussian(2, 8, 32 * blocks, seed=seed, dtype=torch.float32)
    weights[1, 3] = 0
    result = round_with_hessian(weights, torch.eye(32 * blocks).expand(2, -1, -1), FORMATS[name])
    assert torch.equal(result.decode(), quantized(weights, name).decode())


@FOUR_BIT
def test_weighing_and_feedback_each_lower_the_outputs_error(name):
    mixing = gaussian(160, 160, seed=1, scale=1).float() * torch.logspace(0, -1.5, 160)[:, None]
    inputs = (
        gaussian(2000, 160, seed=2, scale=1).float() @ mixing * torch.logspace(0, 1, 160)[torch.arange(160) * 37 % 160]
    )
    weights, moments = gaussian(1, 64, 160).float(), (inputs.T @ inputs)[None]
    results = [
        quantized(weights, name),
        *(round_with_hessian(weights, moments, FORMATS[name], each) for each in (False, True)),
    ]
    plain, weighted, fed_back = (relative_error(each.decode() @ inputs.T, weights @ inputs.T) for each in results)
    assert fed_back < 0.7 * weighted and weighted < plain
