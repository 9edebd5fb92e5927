"""Checkpoints that other tools write decode to the values which those tools give, and raise no false alarm."""

import pytest
import torch

import moeconv
from tests.support.checkpoints import EXPERT, load, read_json
from tests.support.findings import fault_codes
from tests.upstream.other_tools import OUTPUTS, make

UP = f"{EXPERT}.up_proj"


def assert_decodes_to(folder, expected, source, tmp_path):
    moeconv.dequantize(folder, tmp_path / "bf16", device="cpu")
    # They round some products in BF16, where we round once.
    torch.testing.assert_close(load(tmp_path / "bf16")[f"{UP}.weight"].float(), expected.float(), rtol=2**-7, atol=0)
    findings = moeconv.verify(folder, source=source, device="cpu").findings
    assert not [finding for finding in findings if finding.severity == "fault"]


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "FP8_DYNAMIC", "MXFP8", "NVFP4A16", "MXFP4A16"])
def test_llm_compressor(qwen, scheme, tmp_path):
    llmcompressor = pytest.importorskip("llmcompressor")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    folder = tmp_path / "quantized"
    ignore = ["re:.*mlp.gate$", "re:.*embed_tokens", "re:.*norm", "lm_head"]
    llmcompressor.model_free_ptq(qwen, folder, scheme=scheme, ignore=ignore, device="cpu")
    config = read_json(folder)["quantization_config"]
    parts = {name.removeprefix(f"{UP}."): value for name, value in load(folder).items() if name.startswith(f"{UP}.")}
    group = QuantizationScheme.model_validate(next(iter(config["config_groups"].values())))
    expected = BaseCompressor.get_value_from_registry(config["format"]).decompress(parts, group)["weight"]
    assert_decodes_to(folder, expected, qwen, tmp_path)


@pytest.mark.parametrize("preset", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG", "MXFP8_DEFAULT_CFG"])
def test_modelopt(family, preset, tmp_path):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor
    from transformers import AutoModelForCausalLM

    source = family("qwen3_moe")[0]
    folder = tmp_path / "quantized"
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, experts_implementation="eager")
    ids = torch.randint(128, (4, 32), generator=torch.Generator().manual_seed(0))
    export_hf_checkpoint(mtq.quantize(model, getattr(mtq, preset), lambda model: model(ids)), export_dir=folder)
    stored = load(folder)
    tensor_class = getattr(qtensor, f"{preset.partition('_')[0]}QTensor")
    scales = {"scale": stored[f"{UP}.weight_scale"]}
    if f"{UP}.weight_scale_2" in stored:
        scales |= {"double_scale": stored[f"{UP}.weight_scale_2"], "block_sizes": {-1: 16}}
    weight = tensor_class(torch.Size([128, 256]), torch.float32, stored[f"{UP}.weight"])
    expected = weight.dequantize(torch.float32, **scales)
    assert_decodes_to(folder, expected, source, tmp_path)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return tmp_path_factory.mktemp("other-tools")


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_real_output_has_only_its_real_faults(zoo, outputs, name):
    output = OUTPUTS[name]
    pytest.importorskip(output.package)
    source, folder = make(name, zoo(output.model_type), outputs)
    assert fault_codes(moeconv.verify(folder, device="cpu")) == set(output.faults)
    assert fault_codes(moeconv.verify(folder, source=source, device="cpu")) == set(output.faults)
