"""ModelOpt's FP8 per channel, which is read and never written."""

import pytest
import torch

import moeconv
from tests.support.checkpoints import decode, load, qwen_config, qwen_tensors
from tests.support.findings import fault_codes
from tests.support.other_dialects import fp8_rows
from tests.support.published import declare, quantize, unquantized_linears, with_scales
from tests.support.releases import Release


def test_no_engine_loads_its_experts_until_convert_has_moved_them(qwen, tmp_path):
    release = Release(qwen_config(), qwen_tensors())
    quantize(release, r"_proj\.weight$", fp8_rows, with_scales("weight_scale"))
    config = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    folder = declare(release, config | {"ignore": unquantized_linears(release)}).save(tmp_path / "source")
    assert fault_codes(moeconv.verify(folder, source=qwen, device="cpu")) == {"unsupported"}

    report = moeconv.convert(folder, tmp_path / "moved", engine="vllm")
    assert (report.format, report.dialect) == ("fp8-channel", "compressed-tensors")
    moved = load(tmp_path / "moved")
    for name, values in release.values.items():
        assert torch.equal(decode(moved, name.removesuffix(".weight")).float(), values), name
    assert moeconv.verify(tmp_path / "moved", source=qwen, device="cpu").sound


def test_it_is_not_written(qwen):
    with pytest.raises(moeconv.MoeconvError, match="Use --dialect compressed-tensors"):
        moeconv.quantize(qwen, format="fp8-channel", dialect="modelopt", dry_run=True)
