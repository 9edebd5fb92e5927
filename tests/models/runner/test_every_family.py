"""The runner is held to transformers' own model of each family. `--all-families` runs all of them."""

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.models.model import Model, open_model
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.generation import generate
from moeconv.models.runner.rehearsal import Rehearsal
from moeconv.models.runner.runner import Runner
from moeconv.storage.tensors import CPU
from tests.support.checkpoints import edited, load, read_json, save
from tests.support.lively import lively, load_in_transformers, logits_in_transformers, skip_unless_all_families
from tests.support.published import FORMS
from tests.support.weights import relative_error

IDS = torch.randint(3, 64, (3, 12), generator=torch.Generator().manual_seed(0))
# Read from transformers' source: the families whose experts' output is not simply added to the hidden states.
SANDWICH_NORMS = "afmoe axk1 beam diffusion_gemma ergo flex_olmo gemma4 kolibri1 kolibri1_1 muse_spark"
HYPER_CONNECTIONS = "deepseek_v4 glm5_next hy_v4 hy_v4_vl qwen4_exp qwen4_moe"
CONVOLUTIONS = "inkling2 inkling2_loop inkling_mm_model"
OTHERS = "llama4 minimax zaya"  # weighted inputs of two experts, a normed residual, and a gain for each channel
INDIRECT = f"{SANDWICH_NORMS} {HYPER_CONNECTIONS} {CONVOLUTIONS} {OTHERS}".split()
GAINS = {"cohere2_moe": 0.5, "minimax_m3_vl": 2, "openai_privacy_filter": 2}


def runner_for(folder):
    model = open_model(folder)
    return Runner(model, CPU, StreamedExperts(model, CPU))


def logits_of(runner):
    return runner.logits(runner.hidden_states(IDS).last_hidden_state)


def test_it_predicts_and_writes_as_transformers_does(zoo, model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("moeconv.models.runner.batching._TOKENS_AT_ONCE", 24)
    source = lively(zoo(model_type), tmp_path / "source")
    runner, reference = runner_for(source), load_in_transformers(source)
    held = []

    def watch(_index, _hidden, run):
        # A weight that is not loaded is on the meta device, or is one number repeated.
        held.extend(
            name for name, weight in runner.module.named_parameters() if not weight.is_meta and weight.stride(0)
        )
        return run()

    runner.wrap_layer = watch
    expected = logits_in_transformers(reference, IDS)
    assert relative_error(logits_of(runner), expected) < 2e-5
    assert runner.vocabulary_size == expected.shape[-1]
    assert not [name for name in held if name.startswith(("layers.", "blocks.", "embed_tokens.", "embeddings."))]
    if runner.kind != "causal":
        assert model_type in ("diffusion_gemma", "openai_privacy_filter")
        return

    steps = []

    def choose(logits):
        steps.append(logits)
        return logits.argmax(1)

    prompts = [IDS[0].tolist(), IDS[1, :5].tolist()]
    padded = prompts[1] + generate(runner, prompts, 2, choose)[1]
    expected = logits_in_transformers(reference, torch.tensor([padded]))[0, -3:-1]
    # MiniMax-M1 stores its decay twice, for a prompt and for a step, and the two are rounded apart.
    assert relative_error(torch.stack(steps, 1)[1], expected) < (2e-2 if model_type == "minimax" else 1e-4)


def test_quantized_output_predicts_as_its_decoded_copy_does_in_transformers(request, zoo, model_type, tmp_path):
    if model_type != "qwen3_5_moe":
        skip_unless_all_families(request)
    if model_type in ("inkling_mm_model", "muse_spark"):
        pytest.skip("it is written only as NVFP4, which test_own_stacks.py evaluates")
    source = lively(zoo(model_type), tmp_path / "source")
    moeconv.quantize(source, tmp_path / "out", format="mxfp4", rounding="absmax", device="cpu")  # BF16 holds it exactly
    moeconv.dequantize(tmp_path / "out", tmp_path / "decoded", device="cpu")
    expected = logits_in_transformers(load_in_transformers(tmp_path / "decoded"), IDS)
    assert relative_error(logits_of(runner_for(tmp_path / "out")), expected) < 2e-5


def test_a_rehearsal_shows_where_the_experts_add_straight_to_the_hidden_states(zoo, model_type):
    model = open_model(zoo(model_type))
    expected = {} if model_type in INDIRECT else {layer.index: GAINS.get(model_type, 1) for layer, _ in model.routed}
    assert Rehearsal(model, CPU).residual_gains == pytest.approx(expected)


@pytest.mark.parametrize("form", ["deepseek-v4", "glm-5-fp8", "qwen3.5", "qwen4-fp8", "minimax-m3-mxfp8"])
def test_a_published_form_predicts_as_its_values_do_in_transformers(request, zoo, form, tmp_path):
    if form != "deepseek-v4":
        skip_unless_all_families(request)
    release = FORMS[form](lambda model_type: lively(zoo(model_type), tmp_path / model_type))
    release.save(tmp_path / "published")
    # transformers gets the numbers that the codes stand for, in float32.
    scales = (".scale", "weight_scale_inv", "weight_scale")
    tensors = {name: tensor for name, tensor in load(tmp_path / "published").items() if not name.endswith(scales)}
    config = {key: value for key, value in read_json(tmp_path / "published").items() if key != "quantization_config"}
    save(tmp_path / "plain", tensors | release.values, config)
    expected = logits_in_transformers(load_in_transformers(tmp_path / "plain"), IDS)
    assert relative_error(logits_of(runner_for(tmp_path / "published")), expected) < 2e-5


def test_an_ngram_table_is_read_one_piece_at_a_time(zoo, monkeypatch):
    runner = runner_for(zoo("qwen4_exp"))
    pieces = [name for name in runner.model.weights if ".ngram_embedding." in name]
    read = []
    read_weight = Model.read
    monkeypatch.setattr(Model, "read", lambda self, name, device: read.append(name) or read_weight(self, name, device))
    runner.hidden_states(IDS)
    assert read == pieces and len(pieces) == 2
    assert not any("ngram_embedding" in name for name in runner.module.state_dict())


def test_a_text_model_whose_head_transformers_has_only_beside_a_tower(zoo, tmp_path):
    whole = lively(zoo("step3p7"), tmp_path / "whole")
    tensors = {name: tensor for name, tensor in load(whole).items() if name.startswith(("model.", "lm_head."))}
    save(tmp_path / "text", tensors, read_json(whole)["text_config"])
    assert read_json(tmp_path / "text")["model_type"] == "step3p5"
    assert torch.equal(logits_of(runner_for(tmp_path / "text")), logits_of(runner_for(whole)))


@pytest.mark.parametrize("form", ["deepseek-v4.1", "kimi-k3", "mimo-v2.5-fp8", "mistral-large-3", "step-5"])
def test_a_model_that_only_the_engines_have_is_refused_with_what_works(request, zoo, form, texts, tmp_path):
    if form != "step-5":
        skip_unless_all_families(request)
    source = tmp_path / "source"
    FORMS[form](zoo).save(source)
    with pytest.raises(MoeconvError, match=r"has no model .* without --calibration"):
        moeconv.quantize(source, tmp_path / "out", format="nvfp4", calibration=texts[0], device="cpu")
    assert not (tmp_path / "out").exists()
    with pytest.raises(MoeconvError, match="--server"):
        moeconv.evaluate(source, source=source, text=texts[0], device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.update({"model.layers.1.mlp.extra.weight": torch.ones(4, 4)}), "no place for .*extra"),
        (lambda tensors: tensors.pop("model.layers.1.self_attn.k_norm.weight"), "needs .*k_norm.*no such tensor"),
        (lambda tensors: tensors.pop("lm_head.weight"), "needs lm_head.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight gives \[3\]"),
    ],
)
def test_a_checkpoint_that_is_not_transformers_model_is_refused(family, change, message, tmp_path):
    with pytest.raises(MoeconvError, match=message):
        runner_for(edited(family("qwen3_moe")[0], tmp_path / "changed", change))


def test_a_config_that_asks_for_a_huge_tower_is_refused(family, tmp_path):
    def deepen(config):
        config["vision_config"]["depth"] = 10**9

    with pytest.raises(MoeconvError, match="far more modules"):
        runner_for(edited(family("qwen3_vl_moe")[0], tmp_path / "changed", config=deepen))
