"""Whatever `quantize` writes from awkward weights, `verify` finds valid."""

import math
import random

import pytest

import moeconv
from moeconv import GateError
from tests.support.checkpoints import EXPERT, edited, qwen_config, qwen_tensors, save
from tests.support.corpus import UP
from tests.support.distortions import DISTORTIONS
from tests.support.edits import configure
from tests.support.findings import fault_codes
from tests.support.weights import FORMATS

# These two have the weights of `int4-g128`, or lie between it and `int4`.
BY_CODING = [name for name in FORMATS if name not in ("int4a8", "int4-g64")]


def faults(folder, source=None):
    findings = moeconv.verify(folder, source=source, device="cpu").findings
    return [(finding.code, finding.tensor, finding.detail) for finding in findings if finding.severity == "fault"]


def assert_output_is_valid(source, output, fmt):
    moeconv.quantize(source, output, format=fmt, device="cpu")
    assert faults(output, source) == []
    assert faults(output) == []


@pytest.mark.parametrize("fmt", BY_CODING)
@pytest.mark.parametrize("seed", range(6))
def test_awkward_models(fmt, seed, tmp_path):
    rng = random.Random(f"{fmt} {seed}")
    sizes = {"layers": 1, "experts": 8, "seed": seed}
    if FORMATS[fmt].coding.block == (1, 128):  # The test below has rows of a single group.
        sizes["intermediate"] = 256
    tensors = qwen_tensors(**sizes)
    dead_expert_factor = 10 ** random.Random(seed).uniform(-38, -2)
    for name, matrix in tensors.items():
        if ".experts.0." in name:
            matrix.mul_(dead_expert_factor)
        elif ".experts." in name and rng.random() < 0.4:
            distort = rng.choice(DISTORTIONS)
            distort(matrix, rng)
    source = save(tmp_path / "in", tensors, qwen_config(**sizes))
    try:
        assert_output_is_valid(source, tmp_path / "out", fmt)
    except GateError as refusal:
        # Only a format with shared scales may refuse, and only because of an outlier.
        assert "outlier" in str(refusal)
        assert FORMATS[fmt].coding.scale_type != "e8m0"


def test_an_outlier_in_every_group_leaves_a_matrix_that_verify_faults(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.down_proj.weight"][:, 5].fill_(10))
    moeconv.quantize(source, tmp_path / "wide", format="int4", group_size=128, device="cpu")
    assert [code for code, *_ in faults(tmp_path / "wide")] == ["weights-implausible"]
    assert_output_is_valid(source, tmp_path / "narrow", "int4")


def test_one_outlier_in_mxfp4(qwen, tmp_path):
    def plant_outlier(tensors):
        weight = tensors[f"{UP}.weight"]
        weight.mul_(2 / 3)
        weight[3, 5] = 4.8

    assert_output_is_valid(edited(qwen, tmp_path / "in", plant_outlier), tmp_path / "out", "mxfp4")


@pytest.mark.parametrize("fmt", BY_CODING)
@pytest.mark.parametrize("factor", [0, 1e-37, 1e-35, 1e-6])
def test_an_expert_that_is_dead_or_tiny(qwen, fmt, factor, tmp_path):
    def shrink(tensors):
        for name in tensors:
            if EXPERT in name:
                tensors[name].mul_(factor)

    assert_output_is_valid(edited(qwen, tmp_path / "in", shrink), tmp_path / "out", fmt)


def test_nan_in_the_config(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", config=configure(loss=math.nan, limits=[0, math.nan]))
    assert_output_is_valid(source, tmp_path / "out", "mxfp8")
    changed = edited(tmp_path / "out", tmp_path / "changed", config=configure(loss=1.0))
    assert fault_codes(moeconv.verify(changed, source=source)) == {"config-changed"}
