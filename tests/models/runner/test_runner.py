import pytest
import torch

from moeconv.models.model import open_model
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.generation import generate
from moeconv.models.runner.runner import Runner
from tests.support.families import SETTINGS
from tests.support.weights import relative_error

CPU = torch.device("cpu")
IDS = torch.randint(3, 64, (3, 12), generator=torch.Generator().manual_seed(0))


def runner_for(folder):
    model = open_model(folder)
    return Runner(model, CPU, StreamedExperts(model, CPU))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_layer_at_a_time_equals_transformers(family, name, monkeypatch):
    monkeypatch.setattr("moeconv.models.runner.batching._TOKENS_AT_ONCE", 24)
    folder, reference = family(name)
    runner = runner_for(folder)
    loaded_between_layers = []

    def watch(index, hidden, run):
        loaded_between_layers.append(
            [key for key, weight in runner.module.layers.named_parameters() if not weight.is_meta]
        )
        return run()

    runner.wrap_layer = watch
    with torch.no_grad():
        logits = runner.logits(runner.hidden_states(IDS).last_hidden_state)
        assert relative_error(logits, reference(IDS).logits) < 1e-4
    assert runner.vocabulary_size == logits.shape[-1]
    assert loaded_between_layers == [[]] * len(runner.module.layers)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_generation_with_padding_equals_one_prompt_at_a_time(family, name):
    folder, reference = family(name)
    prompts = [IDS[0].tolist(), IDS[1, :5].tolist()]
    continuations = generate(runner_for(folder), prompts, 3, lambda logits: logits.argmax(1))
    for prompt, continuation in zip(prompts, continuations, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + continuation])).logits
        assert logits[0, -4:-1].argmax(1).tolist() == continuation
