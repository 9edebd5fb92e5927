"""A real export of ModelOpt's FP8 per channel decodes as ModelOpt decodes it, before and after `convert`."""

import torch

import moeconv
from moeconv.models.model import open_model
from tests.support.checkpoints import load
from tests.support.findings import fault_codes
from tests.upstream.other_tools import modelopt


def test_it_decodes_as_in_modelopt(speaking, tmp_path):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    source, folder = speaking("qwen3_moe"), tmp_path / "modelopt"
    modelopt(source, folder, "FP8_PER_CHANNEL_PER_TOKEN_CFG")
    assert fault_codes(moeconv.verify(folder, source=source, device="cpu")) == {"unsupported"}
    moeconv.convert(folder, tmp_path / "moved", dialect="compressed-tensors")
    assert moeconv.verify(tmp_path / "moved", source=source, device="cpu").sound

    stored, models = load(folder), [open_model(folder), open_model(tmp_path / "moved")]
    quantized = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]
    assert any(".experts." in name for name in quantized)
    for name in quantized:
        weight = FP8QTensor(stored[name].shape, torch.float32, stored[name])
        expected = weight.dequantize(torch.float32, scale=stored[f"{name}_scale"][:, None])
        for model in models:
            assert torch.equal(model.read(name), expected), name
