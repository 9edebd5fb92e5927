import pytest
import torch

from moeconv.numerics.activations import round_activations
from moeconv.numerics.formats import all_formats
from moeconv.numerics.rounding import Rounding
from tests.support.weights import gaussian, quantized


@pytest.mark.parametrize(
    ("name", "static_scale", "expected"),
    [
        ("fp8-block", None, [112, 112, 112]),  # each has the scale of its own 128 columns
        ("fp8-channel", None, [112, 0, 112]),  # the second shares its token's scale
        ("fp8", None, [112, 0, 0]),  # all share the batch's scale
        ("fp8-static", 2.0**17, [56, 0, 0]),  # the first is clipped
    ],
)
def test_which_activations_share_a_float_scale(name, static_scale, expected):
    tokens = torch.zeros(2, 130)
    positions = ([0, 0, 1], [0, 129, 5])
    sizes = torch.tensor([2.0**20, 2.0**-4, 2.0**-4])
    tokens[positions] = 112 * sizes
    scale = None if static_scale is None else torch.tensor([static_scale])
    rounded = round_activations(all_formats()[name], tokens, scale)
    torch.testing.assert_close(rounded[positions] / sizes, torch.tensor(expected).float())


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_under_byte_scales_activations_are_rounded_as_absmax_rounds_weights(name):
    tokens = gaussian(1, 6, 64, dtype=torch.float32)
    as_weights = quantized(tokens, name, Rounding(), "torch")
    rounded = round_activations(all_formats()[name], tokens.view(2, 3, 64), as_weights.global_scale)
    assert torch.equal(rounded, as_weights.decode().view(2, 3, 64))


@pytest.mark.parametrize(("name", "token_count"), [("nvfp4a16", 3), ("mxfp4", 3), ("fp8", 0)])
def test_unquantized_or_absent_activations_stay_as_they_are(name, token_count):
    tokens = gaussian(token_count, 64, dtype=torch.float32)
    assert round_activations(all_formats()[name], tokens, None) is tokens
