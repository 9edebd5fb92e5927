"""Calibration feeds the one executor, and takes new roundings and observers as classes."""

import pytest

import moeconv
from moeconv.conversion.calibration import calibrator, observers, roundings
from moeconv.conversion.execution.worker import Worker
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS
from moeconv.storage.hub_files import HubFiles
from tests.support.checkpoints import assert_same_tensors, load, make_qwen
from tests.support.text import with_tokenizer

SMALL = {"format": "nvfp4", "samples": 4, "sequence_length": 16, "generated_samples": 0, "device": "cpu"}


@pytest.fixture
def calibrate(speaking, texts, tmp_path):
    def run(name, source=None, **options):
        source = source or speaking("qwen3_moe")
        return moeconv.quantize(source, tmp_path / name, calibration=texts[0], **SMALL | options)

    return run


def test_every_calibrated_rounding_has_its_class():
    assert set(roundings.ROUNDING_METHODS) == set(CALIBRATED_ROUNDINGS)


def test_a_rounding_that_moves_weights_further_than_it_declares_is_replaced(calibrate, tmp_path, monkeypatch):
    class RoundingThatMayNotMove(roundings.GptqRounding):
        needs_rescaling = False

        def moved_too_far(self, quantized, source):
            return (quantized.decode() != source).flatten(1).any(1)

    calibrate("weighted", rounding="weighted")
    monkeypatch.setitem(roundings.ROUNDING_METHODS, "gptq", RoundingThatMayNotMove())
    report = calibrate("new")
    assert "moeconv-rescaling.json" not in report.files
    assert_same_tensors(load(tmp_path / "new"), load(tmp_path / "weighted"))


def test_a_new_observer_sees_every_layer(calibrate, monkeypatch):
    seen = []

    class KeyInputs(observers.Observer):
        def see_linear_input(self, module, values):
            if module.endswith("k_proj"):
                seen.append(module)

    monkeypatch.setattr(calibrator, "OBSERVERS", [*observers.OBSERVERS, KeyInputs])
    calibrate("out")
    assert seen == ["model.layers.0.self_attn.k_proj", "model.layers.1.self_attn.k_proj"]


def test_fitted_experts_are_checked_and_written_within_the_memory_budget(calibrate, tmp_path, monkeypatch):
    group_sizes = []
    write_fitted = Worker.write_fitted

    def counting_write(self, work, group):
        group_sizes.append(group.quantized.count)
        return write_fitted(self, work, group)

    monkeypatch.setattr(Worker, "write_fitted", counting_write)
    roomy = calibrate("roomy")
    assert min(group_sizes) > 1
    group_sizes.clear()
    tight = calibrate("tight", max_memory="500.7MB")
    assert set(group_sizes) == {1}
    assert tight.calibration == roomy.calibration
    assert_same_tensors(load(tmp_path / "tight"), load(tmp_path / "roomy"))


@pytest.mark.parametrize("rounding", ["gptq", "search"])
def test_shards_are_fetched_and_dropped_layer_by_layer(calibrate, hub, rounding, tmp_path, monkeypatch):
    moeconv.quantize(make_qwen(tmp_path / "one", layers=8), tmp_path / "fp8", format="fp8-block")
    moeconv.dequantize(tmp_path / "fp8", tmp_path / "sharded", max_shard_size="600kB")
    source = with_tokenizer(tmp_path / "sharded", tmp_path / "source")
    calibrate("local", source, rounding=rounding)
    hub.host("owner/big", source)
    held = []
    fetch = HubFiles.fetch

    def counting_fetch(self, names):
        fetch(self, names)
        held.append(len(list(self.folder.glob("*.safetensors"))))

    monkeypatch.setattr(HubFiles, "fetch", counting_fetch)
    calibrate("out", "owner/big", rounding=rounding, keep_source=False)
    assert max(held) <= len(list(source.glob("*.safetensors"))) // 2
    assert not list((tmp_path / "hub-cache").rglob("*.safetensors"))
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "local"))
