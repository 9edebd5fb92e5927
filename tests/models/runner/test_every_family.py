"""The runner is held to transformers' own model of each family. `--all-families` runs all of them."""

import pytest
import torch

import moeconv
from moeconv.models.model import open_model
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.generation import generate
from moeconv.models.runner.rehearsal import Rehearsal
from moeconv.models.runner.runner import Runner
from moeconv.storage.tensors import CPU
from tests.support.lively import lively, load_in_transformers, logits_in_transformers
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
        held.extend(name for name, weight in runner.module.named_parameters() if not weight.is_meta and weight.stride(0))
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


def test_quantized_output_predicts_as_its_decoded_copy_does_in_transformers(zoo, model_type, tmp_path):
    source = lively(zoo(model_type), tmp_path / "source")
    moeconv.quantize(source, tmp_path / "out", format="mxfp4", rounding="absmax", device="cpu")  # BF16 holds it exactly
    moeconv.dequantize(tmp_path / "out", tmp_path / "decoded", device="cpu")
    expected = logits_in_transformers(load_in_transformers(tmp_path / "decoded"), IDS)
    assert relative_error(logits_of(runner_for(tmp_path / "out")), expected) < 2e-5


def test_a_rehearsal_shows_where_the_experts_add_straight_to_the_hidden_states(zoo, model_type):
    model = open_model(zoo(model_type))
    expected = {} if model_type in INDIRECT else {layer.index: GAINS.get(model_type, 1) for layer, _ in model.routed}
    assert Rehearsal(model).residual_gains == pytest.approx(expected)
