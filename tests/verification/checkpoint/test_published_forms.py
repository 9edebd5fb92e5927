"""The checks of the whole model, on the forms in which flagships are published."""

import pytest
import torch

import moeconv
from tests.support.checkpoints import edited, load
from tests.support.edits import set_byte
from tests.support.findings import fault_codes
from tests.support.published import FORMS


@pytest.fixture(scope="module")
def with_fp8_table(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published") / "qwen4-fp8"
    FORMS["qwen4-fp8"](zoo).save(folder)
    return folder


def test_a_lookup_table_is_checked_to_its_last_band(with_fp8_table, monkeypatch, tmp_path):
    monkeypatch.setattr("moeconv.models.dialects.stored._WEIGHTS_IN_A_BAND", 4096)
    assert moeconv.verify(with_fp8_table, source=with_fp8_table, device="cpu").sound

    (table,) = (name for name in load(with_fp8_table) if name.endswith("shard_1.weight"))
    cleared = edited(
        with_fp8_table, tmp_path / "cleared", lambda tensors: tensors[table].view(torch.uint8)[-8:].zero_()
    )
    assert "weights-differ" in fault_codes(moeconv.verify(cleared, source=with_fp8_table, device="cpu"))
    with_nan = edited(with_fp8_table, tmp_path / "nan", set_byte(table, 0x7F))
    assert "not-finite" in fault_codes(moeconv.verify(with_nan, device="cpu"))
