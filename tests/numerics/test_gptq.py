import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeconv import MoeconvError
from moeconv.numerics.gptq import round_with_hessian
from tests.support.weights import FORMATS, gaussian, quantized, relative_error

FOUR_BIT = pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4"])


@FOUR_BIT
@settings(max_examples=10)
@given(blocks=st.integers(1, 9), seed=st.integers(0, 99))
def test_inputs_without_structure_give_the_plain_search(name, blocks, seed):
    weights = gaussian(2, 8, 32 * blocks, seed=seed, dtype=torch.float32)
    weights[1, 3] = 0
    result = round_with_hessian(weights, torch.eye(32 * blocks).expand(2, -1, -1), FORMATS[name])
    assert torch.equal(result.decode(), quantized(weights, name).decode())


@FOUR_BIT
def test_weighting_and_the_update_each_lower_the_outputs_error(name):
    mixing = gaussian(160, 160, seed=1, scale=1).float() * torch.logspace(0, -1.5, 160)[:, None]
    shuffled_sizes = torch.logspace(0, 1, 160)[torch.arange(160) * 37 % 160]
    inputs = gaussian(2000, 160, seed=2, scale=1).float() @ mixing * shuffled_sizes
    weights = gaussian(1, 64, 160).float()
    hessians = (inputs.T @ inputs)[None]

    def output_error(result):
        return relative_error(result.decode() @ inputs.T, weights @ inputs.T)

    plain = output_error(quantized(weights, name))
    weighted = output_error(round_with_hessian(weights, hessians, FORMATS[name], update=False))
    updated = output_error(round_with_hessian(weights, hessians, FORMATS[name], update=True))
    assert weighted < plain
    assert updated < (0.8 if name == "int4" else 0.7) * weighted


def textbook_gptq(weights, hessian, scales):
    """Frantar et al.'s update through the inverse Hessian, in float64, for INT8 and the columns in order."""
    weights = weights.double().clone()
    factor = torch.linalg.cholesky(hessian.double().inverse(), upper=True)
    for column in range(weights.shape[1]):
        rounded = (weights[:, column] / scales).round().clamp(-128, 127) * scales
        error = (weights[:, column] - rounded) / factor[column, column]
        weights[:, column:] -= error[:, None] * factor[column, column:]
    return weights


def test_a_whole_row_under_one_scale_is_rounded_as_the_paper_does():
    inputs = gaussian(400, 80, seed=1, scale=1).float() @ (torch.eye(80) + gaussian(80, 80, seed=2, scale=0.1))
    inputs = inputs / inputs.norm(dim=0) * torch.linspace(2, 1, 80)  # so that the columns are taken in order
    weights = gaussian(1, 16, 80).float()
    result = round_with_hessian(weights, (inputs.T @ inputs)[None], FORMATS["int8"])
    expected = textbook_gptq(weights[0], inputs.T @ inputs, result.block_scales.flatten().double())
    torch.testing.assert_close(result.decode()[0].double(), expected, rtol=0, atol=1e-7)
    assert not torch.equal(result.decode(), quantized(weights, "int8").decode())


@pytest.mark.parametrize("name", ["fp8", "fp8-block"])
def test_a_format_whose_blocks_span_rows_is_refused(name):
    with pytest.raises(MoeconvError, match="rows of whole blocks"):
        round_with_hessian(gaussian(1, 8, 128), torch.eye(128)[None], FORMATS[name])
