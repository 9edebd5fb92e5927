"""`eval` rounds keys and values as the declared cache does."""

import pytest
import torch

import moeconv
from moeconv.evaluation.serving import ServedModel
from moeconv.models.model import open_model
from moeconv.models.runner.generation import generate
from moeconv.storage.tensors import CPU
from tests.support.checkpoints import read_json
from tests.support.interruptions import Notices
from tests.support.kv_cache import MODELOPT_FP8, scales_named, with_cache
from tests.support.text import QUICK_EVALUATION

IDS = torch.arange(3, 27).view(2, 12)
# Every finite value of E4M3 from zero up: seven subnormals, and then eight in each binade as far as 448.
E4M3 = torch.tensor([m * 2.0**-9 for m in range(8)] + [(8 + m) * 2.0**e for e in range(-9, 6) for m in range(8)][:-1])


def nearest(values, scale):
    distances = ((values / scale).abs()[..., None] - E4M3).abs()
    return E4M3[distances.argmin(-1)] * values.sign() * scale


@pytest.mark.parametrize(("name", "value_layers"), [("qwen3_moe", (1, 3)), ("deepseek_v3", (0, 2))])
def test_against_transformers_with_a_cache_that_rounds(converted, name, value_layers, tmp_path):
    """A latent and its rotary key share the keys' scale. The scales are so small that they clip."""
    import transformers

    scales = {key: scale / 9 for key, scale in scales_named("{0}_scale").items()}
    in_order = list(scales.values())

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, layer, *rest, **named):
            keys, values = nearest(keys, in_order[2 * layer]), nearest(values, in_order[value_layers[layer]])
            return super().update(keys, values, layer, *rest, **named)

    folder = with_cache(converted("nvfp4a16", name), tmp_path / "in", scales, kv_cache_scheme=MODELOPT_FP8)
    plain = ServedModel(open_model(folder), CPU).runner()
    with torch.no_grad():
        expected = plain.hidden_states(IDS, use_cache=True, **{plain.cache_name: Rounding(config=plain.module.config)})
    runner = ServedModel(open_model(folder), CPU, round_activations=True).runner()
    actual = runner.hidden_states(IDS).last_hidden_state
    torch.testing.assert_close(actual, expected.last_hidden_state, rtol=0, atol=0.01)  # a tie may fall either way
    assert not torch.allclose(actual, plain.hidden_states(IDS).last_hidden_state, atol=0.1)

    first, second = generate(runner, [IDS[0].tolist()], 2, lambda logits: logits.argmax(1))[0]
    longer = runner.hidden_states(torch.tensor([[*IDS[0].tolist(), first]])).last_hidden_state
    assert runner.logits(longer[0, -1]).argmax() == second


def test_the_result_says_what_became_of_the_cache(speaking, texts, tmp_path, monkeypatch):
    source = speaking("qwen3_moe")
    moeconv.quantize(source, tmp_path, format="nvfp4a16", kv_cache="fp8", device="cpu")

    def evaluate(**options):
        notices = Notices()
        result = moeconv.evaluate(
            tmp_path, source=source, text=texts[1], progress=notices, **QUICK_EVALUATION | options
        )
        return result, notices.text

    simulated, notice = evaluate()
    assert simulated.texts[0].kv_cache == "fp8, simulated" and "which is simulated" in notice
    assert "KV cache" in simulated.tables()[0][0]
    plain, notice = evaluate(weights_only=True)
    assert plain.texts[0].kv_cache == "fp8, not simulated" and "--weights-only" in notice
    assert simulated.texts[0].kl.value > plain.texts[0].kl.value
    assert len(read_json(tmp_path, "moeconv-eval.json")["texts"]) == 2

    monkeypatch.setattr("moeconv.models.runner.kv_cache.watch_cache", lambda *_: None)
    unreached, notice = evaluate()
    assert unreached.texts == plain.texts and "cannot reach this family's keys and values" in notice
