"""Real exports of AMD's Quark decode as Quark decodes them, and Quark reads what we write."""

import pytest
import torch

import moeconv
from moeconv.models.model import open_model
from moeconv.numerics.activations import round_activations
from tests.support.checkpoints import EXPERT, load, quantization_config
from tests.support.findings import fault_codes, warning_codes
from tests.support.weights import gaussian

quark = pytest.importorskip("quark.torch")

MODULES = (f"{EXPERT}.up_proj", f"{EXPERT}.down_proj", "model.layers.0.self_attn.k_proj")


def prepared(source):
    """transformers' model, with a linear for each expert and projection."""
    from quark.torch.utils.llm import preprocess_for_quantization
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, experts_implementation="eager")
    preprocess_for_quantization(model)
    return model


def export(source, folder, **settings):
    """Returns the values with which Quark's own quantized model computes."""
    quantizer = quark.ModelQuantizer(quark.LLMTemplate.get("qwen3_moe").get_config(**settings))
    ids = torch.randint(8, 64, (4, 32), generator=torch.Generator().manual_seed(0))
    model = quantizer.quantize_model(prepared(source), torch.utils.data.DataLoader(ids, batch_size=len(ids)))
    with torch.no_grad():
        linears = {name: model.get_submodule(name) for name in MODULES}
        values = {name: linear.get_quant_weight(linear.weight).clone() for name, linear in linears.items()}
    quark.export_safetensors(quantizer.freeze(model), folder)
    return values


@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "mxfp4"},
        {"scheme": "mxfp4_weight_only"},
        {"scheme": "mxfp4_fp8"},
        {"scheme": "fp8", "kv_cache_scheme": "fp8"},
        {"scheme": "ptpc_fp8"},
        {"scheme": "mxfp4", "layer_config": {"*self_attn*": "ptpc_fp8"}},
    ],
    ids=str,
)
def test_an_export_decodes_to_quarks_values(family, settings, tmp_path):
    source = family("qwen3_moe")[0]
    expected = export(source, tmp_path / "quark", **settings)
    assert not fault_codes(moeconv.verify(tmp_path / "quark", source=source, device="cpu"))
    moeconv.dequantize(tmp_path / "quark", tmp_path / "bf16", device="cpu")
    decoded = load(tmp_path / "bf16")
    for name, values in expected.items():
        assert torch.equal(decoded[f"{name}.weight"], values), name


def test_smoothing_is_no_fault(family, tmp_path):
    source = family("qwen3_moe")[0]
    export(source, tmp_path, scheme="ptpc_fp8", algorithm="autosmoothquant")
    verification = moeconv.verify(tmp_path, source=source, device="cpu")
    assert not fault_codes(verification)
    assert "scales-folded" in warning_codes(verification)


@pytest.mark.parametrize(("scheme", "word"), [("int4_wo_32", "int4"), ("nvfp4", "fp4"), ("mxfp6_e2m3", "fp6_e2m3")])
def test_its_other_types_are_named(family, scheme, word, tmp_path):
    export(family("qwen3_moe")[0], tmp_path, scheme=scheme)
    with pytest.raises(moeconv.MoeconvError, match=rf"quark \({word} .* cannot read"):
        moeconv.verify(tmp_path)


def test_quark_loads_our_output_with_our_values(family, converted):
    folder = converted("mxfp4", "qwen3_moe", dialect="quark", attention="same")
    model = quark.import_model_from_safetensors(prepared(family("qwen3_moe")[0]), str(folder))
    ours = open_model(folder)
    for name in MODULES:
        linear = model.get_submodule(name)
        assert torch.equal(linear.weight_quantizer(linear.weight).float(), ours.read(f"{name}.weight")), name


def test_our_config_is_quarks_own_for_mxfp4(converted):
    from quark.torch.quantization.config.config import QConfig

    ours = QConfig.from_dict(quantization_config(converted("mxfp4", dialect="quark")))
    assert ours.global_quant_config == quark.LLMTemplate.get("qwen3_moe").get_config(scheme="mxfp4").global_quant_config


def test_eval_rounds_activations_as_quark_does(family, converted):
    folder = converted("mxfp4", "qwen3_moe", dialect="quark", attention="same")
    linear = quark.import_model_from_safetensors(prepared(family("qwen3_moe")[0]), str(folder)).get_submodule(
        MODULES[0]
    )
    tokens = gaussian(200, 256, scale=1)
    fmt = open_model(folder).weights[f"{MODULES[0]}.weight"].scheme.served_format
    assert torch.equal(round_activations(fmt, tokens.float(), None), linear.input_quantizer(tokens).float())
