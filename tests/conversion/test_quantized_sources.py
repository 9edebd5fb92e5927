"""Sources that are quantized already: `dequantize`, `convert`, and `quantize` into another format."""

import pytest
import torch
from torch.nn.functional import pad

import moeconv
from moeconv import MoeconvError
from moeconv.engines.registry import ENGINES, SERVING_ENGINES
from moeconv.models.dialects.scheme import schemes_of
from tests.support.checkpoints import EXPERT, assert_same_tensors, decode, edited, load, quantization_config
from tests.support.edits import drop, set_byte, stack_experts
from tests.support.weights import FORMATS, raw, relative_error

UP = f"{EXPERT}.up_proj"
FORMATS_AND_DIALECTS = sorted(
    {
        (name, scheme.dialect)
        for name, fmt in FORMATS.items()
        for scheme in schemes_of(fmt)
        if not scheme.read_only and any(ENGINES[engine].scheme_rule(scheme).loads for engine in SERVING_ENGINES)
    }
)
ATTENTION = "model.layers.0.self_attn.kv_a_proj_with_mqa"  # 192 rows, so it ends in a partial block


@pytest.fixture(scope="module")
def deepseek_fp8(family, tmp_path_factory):
    """As DeepSeek releases it: every projection in FP8 blocks, and no skip list."""

    def quantize(tensors):
        for name in [name for name in tensors if "proj" in name]:
            rows, columns = tensors[name].shape
            tiles = pad(tensors[name].float(), (0, 0, 0, -rows % 128)).view(-1, 128, columns // 128, 128)
            scales = tiles.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (tiles / scales).view(-1, columns)[:rows].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0]

    declared = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = tmp_path_factory.mktemp("deepseek-fp8")
    return edited(
        family("deepseek_v3")[0], folder, quantize, lambda config: config.update(quantization_config=declared)
    )


@pytest.mark.parametrize(("fmt", "dialect"), FORMATS_AND_DIALECTS)
def test_every_scheme_dequantizes(qwen, converted, fmt, dialect, tmp_path):
    source = converted(fmt, dialect=dialect)
    report = moeconv.dequantize(source, tmp_path)
    output = load(tmp_path)
    assert (report.source.formats, report.source.dialect) == ([fmt], dialect)
    assert output.keys() == load(qwen).keys()
    assert relative_error(output[f"{UP}.weight"], decode(load(source), UP)) < 0.002
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert not (tmp_path / "hf_quant_config.json").exists()


@pytest.mark.parametrize(("fmt", "dialect"), FORMATS_AND_DIALECTS)
def test_convert_keeps_every_code(converted, fmt, dialect, tmp_path):
    moeconv.convert(converted(fmt), tmp_path, dialect=dialect)
    actual, expected = load(tmp_path), load(converted(fmt, dialect=dialect))
    assert quantization_config(tmp_path) == quantization_config(converted(fmt, dialect=dialect))
    assert_same_tensors(actual, expected)


def test_convert_inverts_global_scales_back(converted, tmp_path):
    moeconv.convert(converted("nvfp4", dialect="compressed-tensors"), tmp_path, engine="trtllm")
    for name, tensor in load(converted("nvfp4")).items():
        torch.testing.assert_close(load(tmp_path)[name].float(), tensor.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("source", "options", "target", "fidelity"),
    [
        ("fp8-block", {"power_of_two_scales": True}, "mxfp8", "exact"),
        ("mxfp4", {}, "nvfp4", "exact"),
        ("mxfp4", {}, "mxfp8", "exact"),
        ("nvfp4a16", {"dialect": "compressed-tensors"}, "nvfp4", "exact"),
        ("fp8-block", {"power_of_two_scales": False}, "mxfp8", "rounded twice"),
        ("fp8", {}, "nvfp4", "rounded twice"),
        ("nvfp4", {}, "mxfp4", "rounded twice"),
    ],
)
def test_the_report_says_whether_a_conversion_is_exact(converted, source, options, target, fidelity, tmp_path):
    report = moeconv.quantize(converted(source, **options), tmp_path, format=target)
    error = relative_error(decode(load(tmp_path), UP), decode(load(converted(source, **options)), UP))
    assert {layer.fidelity for layer in report.layers} == {fidelity}
    if fidelity == "exact":
        assert error < 1e-7
    else:
        assert 1e-7 <= error < 0.15


def test_fp8_attention_is_decoded_for_another_format(deepseek_fp8, tmp_path):
    moeconv.quantize(deepseek_fp8, tmp_path, recipe="deepseek-nvfp4")
    output = load(tmp_path)
    assert output[f"{ATTENTION}.weight"].dtype == torch.bfloat16
    assert relative_error(output[f"{ATTENTION}.weight"], decode(load(deepseek_fp8), ATTENTION)) < 0.002
    assert ATTENTION in quantization_config(tmp_path)["ignore"]
    assert not any(name.endswith("_inv") for name in output)


def test_fp8_attention_is_kept_and_declared_in_its_own_format(deepseek_fp8, tmp_path):
    moeconv.quantize(deepseek_fp8, tmp_path, format="fp8-block")
    assert_same_tensors(load(tmp_path), load(deepseek_fp8))
    assert quantization_config(tmp_path)["ignored_layers"] == ["lm_head", "model.layers.1.mlp.gate"]


def test_fp8_with_a_scale_for_each_row(qwen, converted, tmp_path):
    def by_row(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name] = tensors[name].expand(len(tensors[name.removesuffix("_scale")]), 1)

    def declare(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["strategy"] = "channel"

    source = edited(converted("fp8", dialect="compressed-tensors"), tmp_path / "in", by_row, declare)
    assert moeconv.verify(source, source=qwen).sound
    assert moeconv.quantize(source, tmp_path / "out", format="mxfp8").source.formats == ["fp8-channel"]
    assert relative_error(decode(load(tmp_path / "out"), UP), load(qwen)[f"{UP}.weight"]) < 0.04


def test_input_scales_are_carried_over(whole_nvfp4, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('format = "nvfp4"\nattention = "same"\ndialect = "compressed-tensors"')
    assert moeconv.quantize(whole_nvfp4, tmp_path / "out", recipe=recipe).input_scales == "from the source"
    before, after = load(whole_nvfp4), load(tmp_path / "out")
    for module in (UP, f"{EXPERT}.down_proj", "model.layers.0.self_attn.o_proj"):
        assert before[f"{module}.input_scale"] * after[f"{module}.input_global_scale"] == pytest.approx(1)


def test_convert_moves_attention_too(whole_nvfp4, tmp_path):
    moeconv.convert(whole_nvfp4, tmp_path, dialect="compressed-tensors")
    module = "model.layers.0.self_attn.q_proj"
    assert torch.equal(load(tmp_path)[f"{module}.weight_packed"], load(whole_nvfp4)[f"{module}.weight"])
    assert moeconv.verify(tmp_path, source=whole_nvfp4).sound


def test_fused_fp8_experts_are_taken_apart(converted, tmp_path):
    fused = edited(converted("fp8-block", "qwen3_5_moe"), tmp_path / "fused", stack_experts)
    moeconv.convert(fused, tmp_path / "out", dialect="compressed-tensors")
    assert_same_tensors(
        load(tmp_path / "out"), load(converted("fp8-block", "qwen3_5_moe", dialect="compressed-tensors"))
    )


def test_fused_and_transposed_fp8_experts(converted, tmp_path):
    def stack_and_transpose(tensors):
        stack_experts(tensors)
        tensors |= {name: value.mT for name, value in tensors.items() if ".experts." in name}

    canonical = converted("fp8-block", "qwen3_vl_moe")
    moeconv.convert(edited(canonical, tmp_path / "fused", stack_and_transpose), tmp_path / "out", dialect="native")
    assert_same_tensors(load(tmp_path / "out"), load(canonical))


def test_convert_says_when_input_scales_are_missing(converted, tmp_path):
    report = moeconv.convert(converted("nvfp4a16", dialect="compressed-tensors"), tmp_path / "a", dialect="modelopt")
    assert "no input scales" in report.warnings[0]
    with pytest.raises(MoeconvError, match="has no input scale"):
        moeconv.convert(edited(converted("nvfp4"), tmp_path / "b", drop("input_scale")), tmp_path / "c", engine="vllm")


def test_gpt_oss_stays_stacked_and_interleaved(family, converted, tmp_path):
    name, folder = "model.layers.0.mlp.experts.gate_up_proj", converted("mxfp4", "gpt_oss")
    source, output = load(family("gpt_oss")[0]), load(folder)
    assert output[f"{name}_blocks"].shape == (4, 512, 8, 16)
    assert torch.equal(raw(output[f"{name}_bias"]), raw(source[f"{name}_bias"]))
    one_expert = {"x.weight": output[f"{name}_blocks"][1].flatten(1), "x.weight_scale": output[f"{name}_scales"][1]}
    assert relative_error(decode(one_expert, "x"), source[name][1].T) < 0.12
    with pytest.raises(MoeconvError, match="loads only as mxfp4"):
        moeconv.quantize(folder, tmp_path, format="nvfp4")


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (lambda tensors: tensors.pop(f"{UP}.weight_scale"), None, f"{UP}.weight: these tensors look quantized"),
        (set_byte(f"{UP}.weight", 0x7F), None, "holds a NaN"),
        (None, lambda config: config.pop("quantization_config"), "no quantization"),
        (None, lambda config: config.update(quantization_config={"quant_method": "awq"}), "quantized as awq"),
    ],
)
def test_a_source_that_cannot_be_decoded(converted, tensors, config, message, tmp_path):
    with pytest.raises(MoeconvError, match=message):
        moeconv.dequantize(edited(converted("mxfp8"), tmp_path / "in", tensors, config), tmp_path / "out")


def test_an_unquantized_model_has_nothing_to_convert(qwen, tmp_path):
    with pytest.raises(MoeconvError, match="no quantized weights"):
        moeconv.convert(qwen, tmp_path, dialect="modelopt")
