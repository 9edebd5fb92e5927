"""A dialect can repack a weight's bytes, as GPTQ and AWQ do, and not only rename its tensors."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv.models.dialects.native import Native
from moeconv.models.dialects.registry import DIALECTS
from tests.support.checkpoints import EXPERT, assert_same_tensors, load


def transposed(tensor):
    return tensor._replace(shape=tensor.shape[::-1])


class Transposing(Native):
    """Stores codes as `[in, out]`."""

    def tensors(self, scheme, module, shape):
        parts = super().tensors(scheme, module, shape)
        return parts | {"codes": transposed(parts["codes"])}

    def recognize(self, scheme, codes, tensors):
        weight = super().recognize(scheme, transposed(codes), tensors)
        return weight and replace(weight, parts=weight.parts | {"codes": codes})

    def load_part(self, weight, part, stored):
        return stored.mT if part == "codes" else stored

    def store_part(self, weight, part, values):
        return values.mT if part == "codes" else values


@pytest.fixture
def usual(converted):
    return converted("mxfp8", dialect="modelopt")


def test_a_transposing_dialect_writes_reads_and_converts(qwen, usual, tmp_path, monkeypatch):
    monkeypatch.setitem(DIALECTS, "native", Transposing())
    moeconv.quantize(qwen, tmp_path / "written", format="mxfp8", dialect="native")
    name = f"{EXPERT}.up_proj.weight"
    assert torch.equal(load(tmp_path / "written")[name].view(torch.uint8), load(usual)[name].view(torch.uint8).T)
    assert moeconv.verify(tmp_path / "written", source=qwen).sound
    moeconv.convert(tmp_path / "written", tmp_path / "moved", dialect="modelopt")
    assert_same_tensors(load(tmp_path / "moved"), load(usual))
