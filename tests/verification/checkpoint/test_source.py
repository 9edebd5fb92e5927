"""Faults that show against the source, and the mistakes that they are traced to."""

import pytest
import torch

import moeconv
from tests.support.checkpoints import edited, make_qwen
from tests.support.corpus import AGAINST_SOURCE, COMPRESSED_TENSORS, VALUES, Case
from tests.support.edits import change_all, declare, exchange, scale, set_byte
from tests.support.findings import fault_codes, warning_codes

ATTENTION = "model.layers.0.self_attn"


@pytest.mark.parametrize("name", AGAINST_SOURCE)
def test_only_the_source_shows_these_faults(qwen, family, converted, name, tmp_path):
    case = AGAINST_SOURCE[name]
    source = family(case.family)[0] if case.family else qwen
    folder = case.build(converted, tmp_path)
    assert moeconv.verify(folder).sound
    assert fault_codes(moeconv.verify(folder, source=source)) == {case.code}


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (AGAINST_SOURCE["two experts"], "the source's expert 2"),
        (AGAINST_SOURCE["shuffled rows"], "rows are the source's in another order"),
        (AGAINST_SOURCE["a transposed matrix"], "transpose"),
        (AGAINST_SOURCE["halves that alternate"], "split wrongly"),
        (AGAINST_SOURCE["one block zeroed"], "at row 7"),
        (
            Case("weights-differ", "fp8", change_all("weight_scale", lambda scales: scales * 2)),
            "times the source: a scale is wrong",
        ),
        (VALUES["swizzled nvfp4"], "unswizzled"),
    ],
)
def test_a_mismatch_is_diagnosed(qwen, converted, case, words, tmp_path):
    findings = moeconv.verify(case.build(converted, tmp_path), source=qwen).findings
    assert any(words in finding.detail for finding in findings)


def test_a_cast_to_16_bits_is_a_warning(qwen, tmp_path):
    float32_source = make_qwen(tmp_path / "in", dtype=torch.float32)
    assert warning_codes(moeconv.verify(qwen, source=float32_source)) == {"tensor-cast", "tokenizer-missing"}


def test_a_source_of_another_shape(converted, tmp_path):
    other_model = make_qwen(tmp_path / "in", experts=2)
    result = moeconv.verify(converted("mxfp8"), source=other_model)
    assert fault_codes(result) == {"weights-differ", "tensor-changed", "config-changed"}


@pytest.mark.parametrize(
    ("expected", "change"),
    [
        (set(), None),
        ({"not-finite", "weights-differ"}, set_byte(f"{ATTENTION}.o_proj.weight_scale", 0x7F)),
        ({"input-scale-invalid"}, scale(f"{ATTENTION}.o_proj.input_scale", 0)),
        ({"global-scales-differ"}, scale(f"{ATTENTION}.k_proj.weight_scale_2", 1.02)),
        ({"weights-differ"}, exchange(f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj")),
    ],
)
def test_quantized_attention(speaking, whole_nvfp4, expected, change, tmp_path):
    result = moeconv.verify(edited(whole_nvfp4, tmp_path, change), source=speaking("qwen3_moe"))
    assert fault_codes(result) == expected


def test_a_routing_bias_that_was_released_narrow_is_no_fault(family, tmp_path):
    original, _ = family("deepseek_v3")
    narrow = edited(original, tmp_path / "in", change_all("correction_bias", torch.Tensor.bfloat16))
    moeconv.quantize(narrow, tmp_path / "out", format="mxfp8")
    assert moeconv.verify(tmp_path / "out").sound
    assert moeconv.verify(narrow, source=narrow).sound
    assert fault_codes(moeconv.verify(narrow, source=original)) == {"routing-bias-narrowed"}


def test_rotated_weights_are_not_compared_with_unrotated_ones(qwen, converted, tmp_path):
    plain = converted("mxfp8", **COMPRESSED_TENSORS)
    other_weights = exchange("experts.1.", "experts.2.")
    rotation = {"type": "hadamard", "apply": [{"targets": ["re:.*up_proj"], "location": "weight_input"}]}
    declare_rotation = declare(transform_config={"config_groups": {"R1": rotation}})
    rotated = edited(plain, tmp_path / "rotated", other_weights, declare_rotation)

    for model, source in ((rotated, qwen), (plain, rotated)):
        result = moeconv.verify(model, source=source)
        checks = {check.name: check for check in result.checks}
        assert result.sound
        assert checks["values"].ran
        assert not checks["source"].ran
        assert "cannot be compared" in checks["source"].detail

    also_rotated = edited(plain, tmp_path / "also-rotated", config=declare_rotation)
    assert fault_codes(moeconv.verify(rotated, source=also_rotated)) == {"weights-differ"}
