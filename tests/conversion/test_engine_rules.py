"""Rules whose breach loads in an engine, and then loses accuracy."""

import pytest
import torch

import moeconv
from moeconv.models.model import open_model
from moeconv.models.reference.moe import down_inputs
from tests.support.checkpoints import EXPERT, decode, edited, load, quantization_config, read_json
from tests.support.moe_block import load_block
from tests.support.weights import gaussian, relative_error


def scalars(tensors, suffix, *projections, layer="model.layers.1."):
    endings = tuple(f"{projection}_proj.{suffix}" for projection in projections)
    return [float(value) for name, value in tensors.items() if name.startswith(layer) and name.endswith(endings)]


@pytest.mark.parametrize(("fmt", "suffix"), [("nvfp4", "weight_scale_2"), ("fp8", "weight_scale")])
def test_gate_and_up_share_a_scale(qwen, fmt, suffix, tmp_path):
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.up_proj.weight"].mul_(8))
    moeconv.quantize(source, tmp_path / "out", format=fmt)
    output = load(tmp_path / "out")
    assert scalars(output, suffix, "gate") == scalars(output, suffix, "up")
    assert len(set(scalars(output, suffix, "gate"))) > 1
    assert relative_error(decode(output, f"{EXPERT}.up_proj"), load(source)[f"{EXPERT}.up_proj.weight"]) < 0.09


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4a16"])
def test_every_expert_has_its_layers_two_input_scales(converted, fmt):
    output = load(converted(fmt))
    gate_and_up = scalars(output, "input_scale", "gate", "up")
    down = scalars(output, "input_scale", "down")
    assert gate_and_up == [gate_and_up[0]] * 8
    assert down == [down[0]] * 4
    assert gate_and_up[0] not in (0.0, 1.0)
    assert down[0] not in (0.0, 1.0)


def test_input_scales_follow_the_layers_own_weights(qwen, converted, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"] *= 4
        for expert in range(4):
            tensors[f"model.layers.1.mlp.experts.{expert}.up_proj.weight"] *= 2

    after = moeconv.quantize(edited(qwen, tmp_path / "in", enlarge), tmp_path / "out", format="nvfp4").layers
    before = read_json(converted("nvfp4"), "moeconv-report.json")["layers"]
    assert after[0].input_scale == before[0]["input_scale"]
    assert after[0].down_input_scale == before[0]["down_input_scale"]
    assert after[1].input_scale == 4 * before[1]["input_scale"]
    assert after[1].down_input_scale == 32 * before[1]["down_input_scale"]


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "nemotron_h", "nemotron_h-latent"])
def test_estimated_input_scales_cover_what_the_norm_can_emit(family, converted, name):
    folder, reference = family(name)
    model = open_model(folder)
    layer, mlp = model.routed[-1]
    block = load_block(model, layer)
    norm = dict(reference.named_modules())[f"model.layers.{layer.index}.{model.family.norm}"]
    rows = block.routed.up[0].float()
    if block.latent:
        rows = rows @ block.latent[0]
    with torch.no_grad():  # the worst cases: all energy in one channel, or along one row
        tokens = norm(torch.cat([torch.eye(256), rows, gaussian(64, 256).float()]) * 100)
    if block.latent:
        tokens = tokens @ block.latent[0].T
    report = read_json(converted("nvfp4", name), "moeconv-report.json")
    reported = {entry["module"]: entry for entry in report["layers"]}
    peaks = tokens.abs().max(), down_inputs(block.routed, tokens[None]).abs().max()
    for peak, key in zip(peaks, ("input_scale", "down_input_scale"), strict=True):
        assert 1 <= reported[mlp.module][key] * 2688 / peak < 64


def test_nvfp4_block_scales_are_normal_and_positive(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.down_proj.weight"][:8].mul_(2.0**-16))
    moeconv.quantize(source, tmp_path / "out", format="nvfp4")
    assert load(tmp_path / "out")[f"{EXPERT}.down_proj.weight_scale"].float().min() == 2.0**-6


def test_power_of_two_block_scales(converted):
    def has_only_powers_of_two(folder):
        scales = [tensor for name, tensor in load(folder).items() if name.endswith("_inv")]
        return all((tensor.frexp().mantissa == 0.5).all() for tensor in scales)

    default = converted("fp8-block")
    assert has_only_powers_of_two(default)
    assert quantization_config(default)["scale_fmt"] == "ue8m0"

    without = converted("fp8-block", power_of_two_scales=False)
    assert not has_only_powers_of_two(without)
    assert "scale_fmt" not in quantization_config(without)


def test_the_two_modelopt_configs_agree(converted):
    config, file = quantization_config(converted("nvfp4")), read_json(converted("nvfp4"), "hf_quant_config.json")
    assert file == {
        "producer": {"name": "modelopt"},
        "quantization": {
            "quant_algo": "NVFP4",
            "group_size": 16,
            "kv_cache_quant_algo": None,
            "exclude_modules": config["ignore"],
            "torch_dtype": "bfloat16",
        },
    }


def test_the_skip_list_names_every_unquantized_linear_and_a_tied_head(converted):
    config = quantization_config(converted("mxfp8", "granitemoe"))
    linears = ["block_sparse_moe.router.layer", *(f"self_attn.{name}_proj" for name in "koqv")]
    expected = ["lm_head", *(f"model.layers.{layer}.{name}" for layer in (0, 1) for name in linears)]
    assert config["ignored_layers"] == config["modules_to_not_convert"] == expected


@pytest.mark.parametrize(
    ("name", "engine", "quantized"),
    [("glm4_moe", None, True), ("qwen3_next", None, True), ("glm4_moe", "vllm", False), ("qwen2_moe", None, False)],
)
def test_shared_experts_that_sglang_fuses_get_the_routed_format(converted, name, engine, quantized):
    folder = converted("mxfp8", name, engine=engine)
    assert any("shared_expert" in key and key.endswith("weight_scale") for key in load(folder)) == quantized
    command = read_json(folder, "moeconv-report.json")["serve"]["sglang"]
    assert ("--disable-shared-experts-fusion" in command) == (engine == "vllm")


@pytest.mark.parametrize(("fmt", "quantized"), [("nvfp4", False), ("nvfp4a16", False), ("mxfp8", True)])
@pytest.mark.parametrize("mtp_layer", ["model.layers.2", "mtp.layers.0"])
def test_mtp_layers(qwen, fmt, quantized, mtp_layer, tmp_path):
    def add(tensors):
        tensors |= {key.replace("model.layers.1", mtp_layer): value for key, value in tensors.items()}

    source = edited(qwen, tmp_path / "in", add, lambda config: config.update(num_nextn_predict_layers=1))
    moeconv.quantize(source, tmp_path / "out", format=fmt)
    module = f"{mtp_layer}.mlp.experts"
    config = quantization_config(tmp_path / "out")
    skipped = config.get("ignore") or config["ignored_layers"]
    assert (f"{module}.0.up_proj.weight_scale" in load(tmp_path / "out")) == quantized
    assert ({module, f"{module}.0.up_proj"} <= set(skipped)) != quantized


def test_declared_but_absent_mtp_layers_give_a_warning(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", config=lambda config: config.update(num_nextn_predict_layers=1))
    assert "MTP" in moeconv.quantize(source, tmp_path / "out", format="mxfp8").warnings[0]
