"""The families and published forms that most people serve, on the GPU. It skips those that transformers lacks."""

import pytest

import moeconv
from tests.support.checkpoints import assert_same_tensors, load
from tests.support.text import QUICK_CALIBRATION, QUICK_EVALUATION, with_text


def convert_on_both(source, fmt, folder):
    report = moeconv.quantize(source, folder / "gpu", format=fmt, device="cuda", validate="kernel")
    assert all(check.ran for check in report.checks)
    moeconv.quantize(source, folder / "cpu", format=fmt, device="cpu")
    assert_same_tensors(load(folder / "gpu"), load(folder / "cpu"))
    verification = moeconv.verify(folder / "gpu", source=source, device="cuda")
    assert verification.sound and all(check.ran for check in verification.checks), verification.findings


@pytest.mark.parametrize("fmt", ["fp8-block", "nvfp4"])
def test_a_family(zoo, model_type, fmt, tmp_path):
    convert_on_both(zoo(model_type), fmt, tmp_path)


@pytest.mark.parametrize("form", ["deepseek-v4", "glm-5-fp8", "kimi-k3", "minimax-m3-mxfp8", "qwen3.5-fp8", "step-5"])
def test_a_published_form(published, form, tmp_path):
    convert_on_both(published(form)[0], "nvfp4", tmp_path)


def test_calibrating_and_evaluating(zoo, model_type, tmp_path):
    source, seen, unseen = with_text(zoo(model_type), tmp_path)
    options = QUICK_CALIBRATION | {"device": "cuda", "validate": "weights"}
    moeconv.quantize(source, tmp_path / "out", format="nvfp4", calibration=seen, **options)
    assert moeconv.verify(tmp_path / "out", source=source, device="cpu").sound
    on_gpu, on_cpu = (
        moeconv.evaluate(tmp_path / "out", source=source, text=unseen, **QUICK_EVALUATION | {"device": device})
        for device in ("cuda", "cpu")
    )
    assert on_gpu.texts[0].kl.value == pytest.approx(on_cpu.texts[0].kl.value, rel=0.5, abs=1e-6)


@pytest.mark.parametrize("name", ["muse_spark", "inkling_mm_model"])
def test_a_family_with_stacks_of_its_own(zoo, name, tmp_path):
    convert_on_both(zoo(name), "nvfp4", tmp_path)
