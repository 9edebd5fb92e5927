"""Weights so large that they flush others through a shared scale, or overflow."""

import re

import pytest
import torch

import moeconv
from moeconv import GateError, MoeconvError
from moeconv.numerics.backends import load_backend
from moeconv.verification.checks.weights import check_weights
from tests.support.checkpoints import decode, edited, load
from tests.support.corpus import DOWN, GATE, UP
from tests.support.text import with_tokenizer
from tests.support.weights import FORMATS, gaussian, quantized, relative_error

WITH_GLOBAL_SCALE = [name for name, fmt in FORMATS.items() if fmt.coding.global_scale]
ATTENTION = "model.layers.0.self_attn"
SHORT_CALIBRATION = {"samples": 2, "sequence_length": 32, "generated_samples": 0}


def with_weight(source, folder, module, value):
    """A copy in which this module's weight holds `value` at [3, 5], or at [3] if it is a vector."""

    def plant(tensors):
        weight = tensors[f"{module}.weight"]
        position = (3, 5) if weight.ndim == 2 else (3,)
        weight[position] = value

    return edited(source, folder, plant)


def blames_outlier_in(module):
    return rf"{re.escape(module)}\S* holds an outlier of \S+ at \[3, 5\].*mxfp4 or mxfp8"


@pytest.mark.parametrize("fmt", WITH_GLOBAL_SCALE)
@pytest.mark.parametrize("module", [GATE, UP, DOWN])
def test_an_outlier_that_flushes_a_matrix_is_refused(qwen, fmt, module, tmp_path):
    with pytest.raises(GateError, match=blames_outlier_in(module)):
        moeconv.quantize(with_weight(qwen, tmp_path / "in", module, 1e5), tmp_path / "out", format=fmt, device="cpu")
    assert not (tmp_path / "out").exists()


def test_an_outlier_in_q_flushes_k(qwen, tmp_path):
    def plant(tensors):
        query = tensors[f"{ATTENTION}.q_proj.weight"]
        query.mul_(1e5)  # Its other weights are large enough to survive the outlier.
        query[3, 5] = 1e5

    source = edited(qwen, tmp_path / "in", plant)
    with pytest.raises(GateError, match=r"k_proj.weight is lost in fp8: \S+" + blames_outlier_in("q_proj")):
        moeconv.quantize(source, tmp_path / "out", recipe="qwen3-mxfp8", format="fp8", device="cpu")


def test_a_matrix_that_is_one_tile_is_flushed_too():
    weights = gaussian(1, 128, 128)
    weights[0, 3, 5] = 1e5
    with pytest.raises(GateError, match=blames_outlier_in("up")):
        check_weights({"up": weights}, {"up": quantized(weights, "fp8-block")}, load_backend("cpu"), lambda key, _: key)


@pytest.mark.parametrize("rounding", ["weighted", "gptq"])
@pytest.mark.parametrize(
    ("value", "message"), [(1e5, blames_outlier_in(GATE)), (1e20, r"weight of 9.97e\+19 at \[3, 5\]")]
)
def test_calibrated_weights_are_refused_alike(family, texts, rounding, value, message, tmp_path):
    source = with_tokenizer(with_weight(family("qwen3_moe")[0], tmp_path / "raw", GATE, value), tmp_path / "in")
    with pytest.raises(MoeconvError, match=message):
        moeconv.quantize(
            source, tmp_path / "out", format="nvfp4", calibration=texts[0], rounding=rounding, **SHORT_CALIBRATION
        )


@pytest.mark.parametrize("module", ["self_attn.o_proj", "post_attention_layernorm"])
def test_a_huge_weight_before_the_experts_stops_their_fit(family, texts, module, tmp_path):
    raw = with_weight(family("qwen3_moe")[0], tmp_path / "raw", f"model.layers.0.{module}", 1e20)
    source = with_tokenizer(raw, tmp_path / "in")
    with pytest.raises(MoeconvError, match=r"model\.layers\.0"):
        moeconv.quantize(source, tmp_path / "out", format="nvfp4", calibration=texts[0], **SHORT_CALIBRATION)


@pytest.mark.parametrize("value", [4.8, 9e8])
def test_calibration_takes_an_outlier_under_local_scales(family, texts, value, tmp_path):
    source = with_tokenizer(with_weight(family("qwen3_moe")[0], tmp_path / "raw", GATE, value), tmp_path / "in")
    moeconv.quantize(
        source, tmp_path / "out", format="mxfp4", calibration=texts[0], rounding="gptq", **SHORT_CALIBRATION
    )
    assert moeconv.verify(tmp_path / "out", source=source).sound


@pytest.mark.parametrize(
    "recipe",
    [
        'format = "mxfp8"',
        'format = "mxfp4"',
        'format = "nvfp4"\n[[overrides]]\npattern = "model.layers.1.mlp.experts"\nformat = "bf16"',
    ],
)
def test_the_remedies_work(qwen, recipe, tmp_path):
    source = with_weight(qwen, tmp_path / "in", GATE, 1e5)
    (tmp_path / "recipe.toml").write_text(recipe)
    moeconv.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.toml", device="cpu")
    assert relative_error(decode(load(tmp_path / "out"), UP), load(source)[f"{UP}.weight"]) < 0.12
    assert moeconv.verify(tmp_path / "out").sound
    assert moeconv.verify(tmp_path / "out", source=source).sound


@pytest.mark.parametrize("fmt", WITH_GLOBAL_SCALE)
@pytest.mark.parametrize("module", [GATE, DOWN])
def test_verify_finds_a_flush_that_was_written(qwen, fmt, module, tmp_path, monkeypatch):
    source = with_weight(qwen, tmp_path / "in", module, 1e5)
    with monkeypatch.context() as unchecked:
        unchecked.setattr("moeconv.verification.checks.runs.Runs.flushed", lambda _: False)
        moeconv.quantize(source, tmp_path / "out", format=fmt, device="cpu")
    findings = moeconv.verify(tmp_path / "out", source=source).findings
    (finding,) = (finding for finding in findings if finding.code == "weights-differ")
    assert finding.tensors == ([UP, GATE] if module == GATE else [DOWN])
    assert re.search(blames_outlier_in(module), finding.detail)
    assert not moeconv.verify(tmp_path / "out").sound


def test_an_outlier_does_not_hide_a_bad_block():
    weights = gaussian(1, 128, 256)
    weights[0, 3, 5] = 1e5
    stack = quantized(weights, "mxfp8")
    stack.block_scales[0, 100, 2] += 1
    with pytest.raises(GateError, match="does not decode"):
        check_weights({"up": weights}, {"up": stack}, load_backend("cpu"), lambda key, _: key)


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("value", [1e20, -torch.finfo(torch.bfloat16).max])
def test_a_huge_weight_is_refused_and_verify_copes(qwen, converted, fmt, value, tmp_path):
    source = with_weight(qwen, tmp_path / "in", UP, value)
    with pytest.raises(MoeconvError, match=rf"{UP}.weight holds a weight of \S+ at \[3, 5\]"):
        moeconv.quantize(source, tmp_path / "out", format=fmt, device="cpu")
    findings = moeconv.verify(converted(fmt), source=source).findings
    faults = [(finding.code, finding.tensors) for finding in findings if finding.severity == "fault"]
    assert faults == [("weights-differ", [UP])]
    assert moeconv.verify(source, source=source).sound


@pytest.mark.parametrize("value", [1e20, torch.finfo(torch.bfloat16).max])
def test_a_huge_norm_is_refused_where_input_scales_rest_on_it(qwen, value, tmp_path):
    source = with_weight(qwen, tmp_path / "in", "model.layers.1.post_attention_layernorm", value)
    with pytest.raises(MoeconvError, match="overflow float32"):
        moeconv.quantize(source, tmp_path / "out", format="nvfp4", device="cpu")
