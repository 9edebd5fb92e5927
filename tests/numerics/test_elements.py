"""Every element and scale type rounds and encodes in agreement with its own table of values."""

import pytest
import torch

from moeconv import MoeconvError
from moeconv.numerics.elements import E4M3, ELEMENTS
from moeconv.numerics.formats import Coding, Search
from moeconv.numerics.scales import SCALE_TYPES
from moeconv.storage.tensors import TORCH_DTYPES

every_element = pytest.mark.parametrize("element", ELEMENTS.values(), ids=ELEMENTS)


@every_element
def test_rounding_finds_the_nearest_value_and_a_tie_goes_to_the_even_code(element):
    table = torch.tensor(element.code_values())
    grid = table[table.isfinite()].unique()
    midpoints = (grid[1:] + grid[:-1]) / 2
    beside_midpoints = [midpoints.nextafter(grid[0]), midpoints.nextafter(grid[-1])]
    values = torch.cat([grid, midpoints, *beside_midpoints, grid * 3]).repeat(2)

    rounded = element.round(values)
    least_distances = (values.double()[:, None] - grid.double()).abs().amin(1)
    assert torch.equal((rounded.double() - values.double()).abs(), least_distances)
    assert torch.equal(element.decode(element.pack(element.encode(values, 1.0))), rounded)
    assert not (element.encode(midpoints, 1.0) % 2).any()


def test_the_e4m3_table_is_what_torch_means_by_those_bytes():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    torch.testing.assert_close(E4M3.decode(codes), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scale_type", SCALE_TYPES.values(), ids=SCALE_TYPES)
def test_a_reader_gets_the_scale_that_the_encoder_divided_by(scale_type):
    block_amax = torch.cat([torch.zeros(1), torch.logspace(-44, 38, 2000)])
    stored = scale_type.candidates(scale_type.absmax(block_amax, E4M3, torch.tensor(1.0)), (0, -2, 3))
    assert torch.equal(scale_type.decode(stored), scale_type.divisors(stored))


@pytest.mark.parametrize(
    "number_type", [*ELEMENTS.values(), *SCALE_TYPES.values()], ids=lambda kind: type(kind).__name__
)
def test_the_dtype_in_headers_is_the_one_in_memory(number_type):
    assert TORCH_DTYPES[number_type.stored_dtype] == number_type.torch_dtype
    assert number_type.stored_dtype in number_type.accepted_dtypes


def test_mistakes_in_a_format_are_named():
    with pytest.raises(MoeconvError, match="element type 'e5m2' is unknown"):
        Coding("e5m2")
    with pytest.raises(MoeconvError, match="scale type 'f8' is unknown"):
        Coding("e4m3", block=(1, 32), scale_type="f8")
    with pytest.raises(MoeconvError, match="Put 0 first"):
        Search(offsets=(-1, 0))
