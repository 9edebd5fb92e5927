"""Names and shapes that disagree with the config."""

import json
import re
from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.models.model import open_model, read_model
from moeconv.verification.checkpoint.completeness import check_completeness, coverage
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.structure import check_structure
from tests.support.checkpoints import edited
from tests.support.edits import add, change_all, configure, drop, rename
from tests.support.findings import fault_codes, warning_codes

LAYER = "model.layers.1"
NESTED = "model.language_model."


def in_text_config(**settings):
    return lambda config: config["text_config"].update(settings)


def pad_rows(ending, rows):
    return change_all(ending, lambda tensor: torch.nn.functional.pad(tensor, (0, 0, 0, rows)))


def as_text_config(config):
    text = config["text_config"]
    config.clear()
    config.update(text, architectures=["ForCausalLM"])


def text_model_names(tensors):
    drop("visual")(tensors)
    rename(NESTED, "model.")(tensors)


def verified(family, name, folder, tensors=None, config=None, **options):
    edited(family(name)[0], folder, tensors, config)
    (folder / "preprocessor_config.json").write_text("{}")
    return moeconv.verify(folder, headers_only=True, **options)


FAULTS = {
    "a prefix three times": ("qwen3_5_moe", rename(NESTED, "model." + 3 * "language_model."), None, {"wrong-prefix"}),
    "text names under a vision config": ("qwen3_5_moe", text_model_names, None, {"wrong-prefix"}),
    "vision names under a text config": ("qwen3_moe", rename("model.", NESTED), None, {"wrong-prefix"}),
    "the same in Llama 4": ("llama4", drop("vision_model"), as_text_config, {"wrong-prefix", "tensor-unexpected"}),
    "a wrapper's prefix": ("mixtral", rename("model.", "module.model."), None, {"wrong-prefix"}),
    "one layer's prefix": ("deepseek_v3", rename("model.layers.0", "base.layers.0"), None, {"wrong-prefix"}),
    "padded embeddings": ("qwen3_moe", pad_rows("embed_tokens.weight", 128), None, {"tensor-shape"}),
    "a padded head": ("qwen3_5_moe", pad_rows("lm_head.weight", 128), None, {"tensor-shape"}),
    "padded latent rows": ("deepseek_v3", pad_rows("with_mqa.weight", 64), None, {"tensor-shape"}),
    "another head count": ("mixtral", None, configure(num_key_value_heads=4), {"tensor-shape"}),
    "a head width that is derived": (
        "mixtral",
        None,
        configure(head_dim=None, num_attention_heads=8),
        {"tensor-shape"},
    ),
    "another count of linear heads": ("qwen3_next", None, configure(linear_num_value_heads=8), {"tensor-shape"}),
    "another dense width": ("deepseek_v3", None, configure(intermediate_size=64), {"tensor-shape"}),
    "a second shared expert declared": ("glm4_moe", None, configure(n_shared_experts=2), {"tensor-shape"}),
    "a list too long": (
        "qwen3_5_moe",
        None,
        lambda c: c["text_config"]["layer_types"].append("full_attention"),
        {"config-invalid"},
    ),
    "a list too short": ("gpt_oss", None, lambda config: config["layer_types"].pop(), {"config-invalid"}),
    "kinds of layer exchanged": (
        "qwen3_next",
        None,
        lambda config: config["layer_types"].reverse(),
        {"tensor-missing", "tensor-unexpected"},
    ),
    "too many dense layers declared": (
        "deepseek_v3",
        None,
        configure(first_k_dense_replace=2),
        {"tensor-missing", "tensor-unexpected"},
    ),
    "biases declared": ("qwen3_moe", None, configure(attention_bias=True), {"tensor-missing"}),
    "no sinks": ("gpt_oss", drop("sinks"), None, {"tensor-missing"}),
    "no indexer": ("deepseek_v32", drop("indexer"), None, {"tensor-missing"}),
    "no routing bias": ("minimax_m2", drop("correction_bias"), None, {"tensor-missing"}),
    "a stray tensor": ("qwen3_moe", add(f"{LAYER}.mlp.adapter.weight", torch.ones(2, 2)), None, {"tensor-unexpected"}),
    "a value head": ("mixtral", add("v_head.summary.weight", torch.ones(1, 256)), None, {"tensor-unexpected"}),
}

SOUND = {
    "vision names that the engines map": ("qwen3_5_moe", drop("visual"), as_text_config),
    "vLLM's own prefix": ("qwen3_5_moe", rename(NESTED, "language_model.model."), None),
    "a text class with a nested config": ("qwen3_5_moe", text_model_names, configure(architectures=["ForCausalLM"])),
    "rotary buffers": ("qwen3_moe", add(f"{LAYER}.self_attn.rotary_emb.inv_freq", torch.ones(32)), None),
    "a cache scale": ("qwen3_moe", add(f"{LAYER}.self_attn.k_proj.k_scale", torch.ones(())), None),
    "a quantizer's bias": ("qwen3_moe", add(f"{LAYER}.self_attn.o_proj.bias", torch.zeros(256)), None),
    "a flat convolution": ("qwen3_next", change_all("conv1d.weight", lambda weight: weight[:, 0]), None),
    "a key that the config lacks": ("deepseek_v3", None, lambda config: config.pop("v_head_dim")),
    "a switch that only engines read": ("minimax_m2", drop("correction_bias"), configure(use_routing_bias=False)),
    "a narrower key": ("mixtral", None, configure(num_key_value_heads=4, swa_num_key_value_heads=2)),
    "a stray tensor that the loaders skip": ("gpt_oss", add(f"{LAYER}.note", torch.ones(2)), None),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_found(family, case, tmp_path):
    name, tensors, config, codes = FAULTS[case]
    assert fault_codes(verified(family, name, tmp_path, tensors, config)) == codes


@pytest.mark.parametrize("case", SOUND)
def test_what_only_looks_odd_is_sound(family, case, tmp_path):
    name, tensors, config = SOUND[case]
    assert fault_codes(verified(family, name, tmp_path, tensors, config)) == set()


def test_a_name_that_one_engine_maps_is_no_fault_there(family, tmp_path):
    result = verified(family, "qwen3_5_moe", tmp_path, text_model_names, engine="sglang")
    assert result.sound
    assert "wrong-prefix" in warning_codes(result)


def test_a_wrong_shape_is_explained_by_the_config(family, tmp_path):
    findings = verified(family, "deepseek_v3", tmp_path, pad_rows("with_mqa.weight", 64)).findings
    assert findings[0].detail == (
        "It is [256, 256], and the config calls for [192, 256]: "
        "kv_lora_rank = 128, qk_rope_head_dim = 64, hidden_size = 256."
    )


def test_a_quantized_weight_counts_with_its_logical_shape(converted, tmp_path):
    folder = converted("mxfp4", recipe="qwen3-mxfp8")
    model = open_model(folder)
    assert model.weights[f"{LAYER}.self_attn.o_proj.weight"].format
    assert "Not checked" not in coverage(model)
    changed = edited(folder, tmp_path, None, configure(num_attention_heads=2))
    (finding,) = (each for each in moeconv.verify(changed, headers_only=True).findings if each.code == "tensor-shape")
    assert f"{LAYER}.self_attn.o_proj.weight" in finding.tensors


def test_a_faulty_source_is_not_converted(qwen, tmp_path):
    source = edited(qwen, tmp_path / "source", pad_rows("lm_head.weight", 128))
    with pytest.raises(MoeconvError, match="vocab_size = 64"):
        moeconv.quantize(source, tmp_path / "output", format="fp8", dry_run=True)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("qwen3_vl_moe", None, "in a tower, such as model.visual"),
        ("deepseek_v3", lambda config: config.pop("v_head_dim"), "4 whose shape the config does not decide"),
        ("qwen3_moe", configure(model_type="novel_moe"), "no skeleton for this family"),
        ("qwen3_vl_moe", configure(model_type="novel_vl"), "the prefix of the names"),
    ],
)
def test_what_was_not_checked_is_named(family, name, config, words, tmp_path):
    assert words in verified(family, name, tmp_path, None, config).checks[0].detail


def faults_in(checkpoint, check=check_structure):
    findings = Findings()
    try:
        check(read_model(checkpoint), findings)
    except MoeconvError as error:
        return {str(error)}
    findings.discard("routing-bias-narrowed")
    return {f"{each.code}: {each.tensor}" for each in findings.judged_by(["vllm"]) if each.severity == "fault"}


@pytest.mark.parametrize("form", ["deepseek-v4", "deepseek-v4.1", "kimi-k3", "mistral-large-3", "step-5"])
def test_a_release_is_held_to_its_own_names_and_keys(published, form):
    checkpoint = open_model(published(form)[0]).checkpoint
    assert faults_in(checkpoint, check_completeness) == set()
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.endswith("norm.weight")}
    assert any("tensor-missing" in fault for fault in faults_in(replace(checkpoint, tensors=tensors)))
    config = json.loads(json.dumps(checkpoint.config).replace('"vocab_size": 256', '"vocab_size": 128'))
    assert any("tensor-shape" in fault for fault in faults_in(replace(checkpoint, config=config)))


# The tensors that can be lost or reshaped unnoticed, by family.
BEYOND_THE_SKELETON = {
    "axk1": "correction_bias",  # its release has none
    "deepseek_ocr2": "view_seperator",
    "hy_v4": "hc_scale",
    "hy_v4_vl": "hc_scale",
    "inkling2": "attn_res",
    "inkling2_loop": "attn_res",
    "lara_mini": "linear_attn.in_proj",
    "llama4": "multi_modal_projector",
    "qwen4_exp": "ple_embedding",
    "unlimited_ocr": "image_newline|view_seperator",
}


def test_any_lost_or_misshapen_tensor_is_caught(zoo, model_type, request):
    """Run with `-s --all-families` to see the share that is not."""
    model = open_model(zoo(model_type))
    checkpoint = model.checkpoint
    assert faults_in(checkpoint) == set()

    names = [name for name in checkpoint.tensors if not model.family.is_in_tower(name)]
    names = [name for name in names if not re.search(r"\.experts\.[1-9]", name)]
    if not request.config.getoption("--all-families"):
        names = names[::7]
    missed = []
    for name in names:
        tensor = checkpoint.tensors[name]
        others = {other: info for other, info in checkpoint.tensors.items() if other != name}
        damaged = {"lost": others}
        for axis, size in enumerate(tensor.shape):
            shape = (*tensor.shape[:axis], size + 3, *tensor.shape[axis + 1 :])
            damaged[f"axis {axis}"] = others | {name: tensor._replace(shape=shape)}
        missed += [
            (name, how) for how, tensors in damaged.items() if not faults_in(replace(checkpoint, tensors=tensors))
        ]
    print(f"\n{model_type}: {len({name for name, _ in missed})} of {len(names)} tensors escape")
    excused = BEYOND_THE_SKELETON.get(model_type)
    assert [case for case in missed if not (excused and re.search(excused, case[0]))] == []
