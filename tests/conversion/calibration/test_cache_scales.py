"""Measuring the KV cache's scales. The reference is the cache that transformers itself fills."""

import pytest
import torch

import moeconv
from moeconv.conversion.calibration.calibrator import Calibrator
from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer, token_rows
from tests.support.checkpoints import assert_same_tensors, edited, load
from tests.support.edits import change_all
from tests.support.kv_cache import cache_tensors
from tests.support.text import QUICK_CALIBRATION, with_tokenizer

OPTIONS = {"format": "fp8-block", "dialect": "compressed-tensors", "kv_cache": "fp8", **QUICK_CALIBRATION}


def largest_cached(model, folder, text):
    """By layer, the largest key and value that transformers caches for the calibration's tokens."""
    ids = token_rows(text, load_tokenizer(open_model(folder), False), 4, 32)
    with torch.no_grad():
        output = model(ids, use_cache=True)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    return {
        index: (layer.keys.abs().max(), layer.values.abs().max())
        for index, layer in enumerate(cache.layers)
        if getattr(layer, "keys", None) is not None
    }


@pytest.mark.parametrize(
    ("name", "module", "layers"),
    [("qwen3_moe", "self_attn", [0, 1]), ("qwen3_next", "self_attn", [1]), ("nemotron_h", "mixer", [0])],
)
def test_a_scale_is_twice_the_largest_cached_value_over_448(family, speaking, texts, name, module, layers, tmp_path):
    report = moeconv.quantize(speaking(name), tmp_path, calibration=texts[0], engine="vllm", **OPTIONS)
    largest = largest_cached(family(name)[1], speaking(name), texts[0])
    expected = {
        f"layers.{layer}.{module}.{part}_scale": (2 * amax / 448).view(1)
        for layer in layers
        for part, amax in zip("kv", largest[layer], strict=True)
    }
    stored = {
        key.partition(".")[2]: value for key, value in load(tmp_path).items() if key.endswith(("k_scale", "v_scale"))
    }
    torch.testing.assert_close(stored, expected, rtol=1e-4, atol=0)
    assert report.kv_cache_scales == moeconv.inspect(tmp_path).kv_cache_scales == "measured"
    assert not any("no effect" in warning for warning in report.warnings)
    assert moeconv.verify(tmp_path, source=speaking(name), engine="vllm").sound


def test_a_latent_has_one_scale_which_is_1_if_it_fits(family, speaking, texts, tmp_path):
    moeconv.quantize(speaking("deepseek_v3"), tmp_path / "usual", calibration=texts[0], **OPTIONS)
    assert [scale.item() for scale in cache_tensors(tmp_path / "usual").values()] == [1] * 4

    folder, model = family("deepseek_v3")
    louder = edited(
        folder, tmp_path / "louder", change_all("0.self_attn.kv_a_layernorm.weight", lambda gain: gain * 256)
    )
    moeconv.quantize(with_tokenizer(louder, tmp_path / "in"), tmp_path / "out", calibration=texts[0], **OPTIONS)
    latent, _rotary_key = largest_cached(model, speaking("deepseek_v3"), texts[0])[0]
    scales = cache_tensors(tmp_path / "out")
    for part in "kv":
        assert scales[f"model.layers.0.self_attn.{part}_scale"].item() == pytest.approx(
            512 * latent.item() / 448, rel=1e-4
        )


def test_the_scales_survive_resuming(speaking, texts, tmp_path, monkeypatch):
    options = OPTIONS | {"format": "nvfp4", "dialect": "modelopt", "calibration": texts[0], "sequence_length": 8}
    moeconv.quantize(speaking("qwen3_moe"), tmp_path / "clean", **options)
    assert len(cache_tensors(tmp_path / "clean")) == 4
    seen = []
    run_experts = Calibrator._run_experts

    def interrupt(*_):
        raise KeyboardInterrupt

    def record(self, routed):
        seen.append(routed.layer.index)
        return run_experts(self, routed)

    # Layer 0 is then in the journal, and its scales are not yet written.
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr("moeconv.conversion.execution.worker.Worker.write_scalars", interrupt)
        moeconv.quantize(speaking("qwen3_moe"), tmp_path / "out", **options)
    monkeypatch.setattr(Calibrator, "_run_experts", record)
    moeconv.quantize(speaking("qwen3_moe"), tmp_path / "out", **options)
    assert seen == [1]
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


def test_where_the_cache_cannot_be_reached_none_are_stored(speaking, texts, tmp_path, monkeypatch):
    monkeypatch.setattr("moeconv.models.runner.kv_cache.watch_cache", lambda *_: None)
    report = moeconv.quantize(speaking("qwen3_moe"), tmp_path, calibration=texts[0], **OPTIONS)
    assert (report.kv_cache, report.kv_cache_scales) == ("fp8", None) and not cache_tensors(tmp_path)
    assert "cannot measure this model's KV cache" in " ".join(report.warnings)
