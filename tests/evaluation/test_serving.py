import pytest
import torch

from moeconv.numerics.activations import round_activations
from tests.support.weights import FORMATS, gaussian, relative_error


@pytest.mark.parametrize(
    ("name", "error"), [("fp8", 0.026), ("fp8-block", 0.026), ("mxfp8", 0.027), ("nvfp4", 0.095), ("mxfp4", 0)]
)
def test_the_error_of_simulated_activations(name, error):
    values = gaussian(3, 20, 192, scale=1).float()
    static_scale = torch.tensor([0.01]) if name == "nvfp4" else None
    rounded = round_activations(FORMATS[name], values, static_scale)
    assert relative_error(rounded, values) == pytest.approx(error, rel=0.1)
