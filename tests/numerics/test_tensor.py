from dataclasses import replace

import pytest
import torch

from moeconv.models import stacking
from moeconv.models.families.family import Stacking
from moeconv.numerics.backends import BACKENDS, load_backend
from moeconv.numerics.recode import choose_matrices, recode_together
from moeconv.numerics.rounding import Rounding
from tests.support.weights import assert_same_bytes, every_scheme, gaussian, quantized


def with_zero_points(name, rows=256, columns=256, seed=0):
    stack = quantized(gaussian(2, rows, columns, seed=seed), name)
    generator = torch.Generator().manual_seed(seed)
    return replace(stack, zero_points=torch.randint(-3, 4, stack.block_scales.shape, generator=generator).char())


@every_scheme
def test_a_large_stack_decodes_in_pieces_as_it_does_whole(fmt, rounding, monkeypatch):
    stack = quantized(gaussian(2, 300, 160), fmt, rounding)
    whole = stack.decode()
    monkeypatch.setattr("moeconv.numerics.tensor._CPU_PIECE", 5000)
    assert torch.equal(stack.decode(), whole)


@pytest.mark.parametrize("piece", [5000, 2**19])
@pytest.mark.parametrize(("rows", "columns"), [(256, 256), (136, 160)])
def test_a_zero_point_is_subtracted_before_the_scale(rows, columns, piece, monkeypatch):
    monkeypatch.setattr("moeconv.numerics.tensor._CPU_PIECE", piece)
    stack = with_zero_points("fp8-block", rows, columns)
    blocks = (slice(None), torch.arange(rows)[:, None] // 128, torch.arange(columns) // 128)
    expected = (stack.codes.float() - stack.zero_points[blocks]) * stack.block_scales[blocks]
    assert torch.equal(stack.decode(), expected)


def test_zero_points_follow_their_blocks():
    stack = with_zero_points("fp8-block")
    other = with_zero_points("fp8-block", seed=1)
    values = stack.decode()
    assert torch.equal(stack.map(lambda part: part[1:]).decode(), values[1:])
    assert torch.equal(stack.rows(slice(128, 256)).decode(), values[:, 128:])
    assert torch.equal(stack.transposed().decode(), values.mT)
    assert torch.equal(stacking.concatenate([stack, other]).decode(), torch.cat([values, other.decode()]))
    mixed = choose_matrices(torch.tensor([True, False]), stack, other)
    assert torch.equal(mixed.decode(), torch.stack([values[0], other.decode()[1]]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_zero_points_survive_splitting_and_joining(interleaved):
    stack = with_zero_points("mxfp4", rows=8)
    layout = Stacking(interleaved=interleaved)
    halves = stacking.split(layout, stack)
    assert_same_bytes(stacking.join(layout, halves["gate"], halves["up"]), stack)


def test_zero_points_are_never_dropped():
    stack = with_zero_points("mxfp4", rows=8)
    with pytest.raises(ValueError, match="different parts"):
        stacking.concatenate([replace(stack, zero_points=None), stack])
    (recoded,) = recode_together([stack], [stack.decode()], stack.format, Rounding(), load_backend("cpu"))
    assert_same_bytes(recoded, quantized(stack.decode(), stack.format, Rounding()))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_compiled_back_ends_measure_with_the_zero_points(backend):
    stack = with_zero_points("mxfp4", rows=8).map(lambda part: part.to(BACKENDS[backend].devices[0]))
    assert not load_backend(backend).measure(stack.decode(), stack).squared_error.any()
