import pytest
import torch

from moeconv.models.model import open_model
from moeconv.models.runner import runner as runner_module
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.generation import generate
from moeconv.models.runner.runner import Runner
from moeconv.storage.tensors import CPU
from tests.support.families import SETTINGS
from tests.support.weights import relative_error

IDS = torch.randint(3, 64, (3, 12), generator=torch.Generator().manual_seed(0))


def runner_for(folder):
    model = open_model(folder)
    return Runner(model, CPU, StreamedExperts(model, CPU))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_layer_at_a_time_equals_transformers(family, name, monkeypatch):
    monkeypatch.setattr(runner_module, "_ATTENTION_TOKENS", 24)
    folder, reference = family(name)
    runner, loaded = runner_for(folder), []

    def watch(index, hidden, run):
        loaded.append(sum(not each.is_meta for each in runner.module.parameters()))
        return run()

    runner.wrap_layer = watch
    with torch.no_grad():
        assert relative_error(runner.logits(runner.hidden_states(IDS).last_hidden_state), reference(IDS).logits) < 1e-4
    assert set(loaded) == {0}


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_generation_with_padding_equals_one_prompt_at_a_time(family, name):
    folder, reference = family(name)
    prompts = [IDS[0].tolist(), IDS[1, :5].tolist()]
    for prompt, ours in zip(
        prompts, generate(runner_for(folder), prompts, 3, lambda logits: logits.argmax(1)), strict=True
    ):
        with torch.no_grad():
            assert reference(torch.tensor([prompt + ours])).logits[0, -4:-1].argmax(1).tolist() == ours
