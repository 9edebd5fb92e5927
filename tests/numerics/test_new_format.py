"""A new format is one file, and one class if its element is new. This one exists only here."""

import pytest
import torch

from moeconv import MoeconvError
from moeconv.numerics.activations import round_activations
from moeconv.numerics.backends import BACKENDS, load_backend
from moeconv.numerics.elements import ELEMENTS, Element
from moeconv.numerics.formats import all_formats
from moeconv.numerics.gptq import round_with_hessian
from moeconv.numerics.quantizer import choose_quantizer
from moeconv.numerics.rounding import Rounding
from tests.support.weights import assert_same_bytes, gaussian, quantized, relative_error

TOY_FORMAT = """
summary = "Integers of 4 bits, with FP8 activations"
coding = { element_type = "toy", block = [1, WIDTH], scale_type = "f32" }
activations = "dynamic"
activation_coding = { element_type = "e4m3", block = [1, 0], scale_type = "f32" }
error_bound = 0.5
max_kl = 0.5
search = { offsets = [0, -2, -4, -6, -8] }
schemes = []
"""


class ToyInteger(Element):
    """The integers from -8 to 7, stored with an offset of 8."""

    bits = 4
    largest = 7.0
    stored_dtype = "U8"
    accepted_dtypes = ("U8",)
    torch_dtype_name = "uint8"

    def round(self, values):
        return values.round().clamp(-8, 7)

    def encode(self, weights, scales):
        return (self.round(weights / scales) + 8).byte()

    def code_values(self):
        return [float(value) for value in range(-8, 8)]


@pytest.fixture
def read_format(tmp_path, monkeypatch):
    monkeypatch.setitem(ELEMENTS, "toy", ToyInteger())

    def read(text):
        path = tmp_path / "toy.toml"
        path.write_text(text)
        with monkeypatch.context() as patch:
            patch.setattr("moeconv.schema.data_files", lambda folder: {"toy": path})
            return all_formats.__wrapped__()["toy"]

    return read


@pytest.fixture(params=[32, 96, 0], ids=["groups of 32", "groups of 96", "whole rows"])
def toy(request, read_format):
    return read_format(TOY_FORMAT.replace("WIDTH", str(request.param)))


def quantize_by_default(weights, fmt, rounding=None):
    quantizer = choose_quantizer("cpu", backend=None, rounding=rounding)
    assert quantizer.backend_name == "cpu"
    return quantizer.quantize({"up": weights}, {"up": weights}, fmt)["up"]


def test_absmax_gives_the_known_bytes(toy):
    weights = torch.zeros(1, 1, 192)
    weights[0, 0, :4] = torch.tensor([14.0, -14.0, 2.9, -5.0])
    result = quantize_by_default(weights, toy, "absmax")
    assert result.block_scales[0, 0, 0] == 2
    assert result.codes[0, 0, :3].tolist() == [0x1F, 0x69, 0x88]
    assert result.decode()[0, 0, :5].tolist() == [14, -14, 2, -4, 0]


def test_the_search_and_gptq_each_do_better(toy):
    weights = gaussian(2, 32, 192).float()
    absmax = quantize_by_default(weights, toy, "absmax").decode()
    searched = quantize_by_default(weights, toy).decode()
    assert relative_error(searched, weights) < 0.95 * relative_error(absmax, weights) < 0.13

    mixing = gaussian(192, 192, seed=1, scale=1).float() * torch.logspace(0, -1.5, 192)[:, None]
    inputs = gaussian(1000, 192, seed=2, scale=1).float() @ mixing
    fitted = round_with_hessian(weights, (inputs.T @ inputs).expand(2, -1, -1), toy).decode()
    outputs = weights @ inputs.T
    assert relative_error(fitted @ inputs.T, outputs) < 0.7 * relative_error(searched @ inputs.T, outputs)


def test_it_is_measured(toy):
    weights = gaussian(2, 8, 192).float()
    result = quantize_by_default(weights, toy)
    deviation = load_backend("cpu").measure(weights, result)
    squared_error = (result.decode() - weights).double().square().sum((1, 2))
    torch.testing.assert_close(deviation.squared_error, squared_error, rtol=1e-5, atol=0)
    assert not deviation.excess.any()

    result.codes[1, 3, :16] = 0
    assert (load_backend("cpu").measure(weights, result).excess > 0).tolist() == [False, True]


def test_triton_falls_back_on_torch_and_still_flags_a_nan(toy):
    triton = load_backend("triton")
    weights = gaussian(2, 8, 192).to(BACKENDS["triton"].devices[0])
    assert_same_bytes(quantized(weights, toy, backend="triton"), quantized(weights, toy, backend="torch"))

    flags = torch.zeros(2, dtype=torch.int32, device=weights.device)
    triton.encode(weights, toy.coding, Rounding(), None, flags, 0)
    weights[1, 2, 3] = torch.nan
    triton.encode(weights, toy.coding, Rounding(), None, flags, 1)
    assert flags.tolist() == [0, 1]


def test_its_activations_have_their_own_coding(toy):
    tokens = torch.tensor([[448.0, 17.0, -0.3], [896.0, 38.0, 1.0]])
    assert round_activations(toy, tokens, None).tolist() == [[448, 16, -0.3125], [896, 40, 1]]


def test_quantized_activations_need_a_coding(read_format):
    text = TOY_FORMAT.replace("WIDTH", "32").replace("activation_coding", "# activation_coding")
    with pytest.raises(MoeconvError, match="Add `activation_coding`"):
        read_format(text)
