"""Whatever `quantize` writes from awkward weights, `verify` calls sound."""

import math
import random

import pytest

import moeconv
from moeconv import GateError
from moeconv.numerics.backends import load_backend
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.weights import check_weights
from tests.support.checkpoints import EXPERT, edited, qwen_config, qwen_tensors, save
from tests.support.corpus import UP
from tests.support.weights import FORMATS, every_scheme, gaussian


def outlier(matrix, rng):
    matrix[rng.randrange(128), rng.randrange(128)] = rng.choice([-1, 1]) * 10 ** rng.uniform(0, 6)


def outlier_column(matrix, rng):
    matrix[:, rng.randrange(128)] = 10 ** rng.uniform(0, 3)


def dead_rows(matrix, rng):
    matrix[: rng.randrange(120)] *= 10 ** rng.uniform(-40, -3)


def dead_columns(matrix, rng):
    matrix[:, : rng.randrange(120)] *= 10 ** rng.uniform(-40, -3)


def constant(matrix, rng):
    matrix.fill_(rng.uniform(0.01, 0.05))


def two_valued(matrix, rng):
    matrix.sign_().mul_(rng.uniform(0.01, 0.05))


def heavy_tails(matrix, rng):
    matrix.mul_((matrix / 0.03).abs() ** rng.uniform(0, 2))


def sparse(matrix, rng):
    matrix.masked_fill_(matrix.abs() < rng.uniform(0, 0.08), 0)


def vanishing(matrix, rng):
    matrix.mul_(10 ** rng.uniform(-39, -12))


CHANGES = [outlier, outlier_column, dead_rows, dead_columns, constant, two_valued, heavy_tails, sparse, vanishing]


def faults(folder, source=None):
    findings = moeconv.verify(folder, source=source, device="cpu").findings
    return [(finding.code, finding.tensor, finding.detail) for finding in findings if finding.severity == "fault"]


def assert_sound(source, output, fmt):
    moeconv.quantize(source, output, format=fmt, device="cpu")
    assert faults(output, source) == []
    assert faults(output) == []


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("seed", range(6))
def test_awkward_models(fmt, seed, tmp_path):
    rng, sizes = random.Random(f"{fmt} {seed}"), {"layers": 1, "experts": 8, "seed": seed}
    tensors = qwen_tensors(**sizes)
    for name, matrix in tensors.items():
        if ".experts.0." in name:
            matrix.mul_(10 ** random.Random(seed).uniform(-38, -2))
        elif ".experts." in name and rng.random() < 0.4:
            rng.choice(CHANGES)(matrix, rng)
    source = save(tmp_path / "in", tensors, qwen_config(**sizes))
    try:
        assert_sound(source, tmp_path / "out", fmt)
    except GateError as refusal:
        assert "outlier" in str(refusal) and FORMATS[fmt].coding.scale_type != "e8m0"


@every_scheme
def test_what_passes_the_weight_check_agrees_with_its_source(fmt, rounding):
    backend, passed = load_backend("cpu"), 0
    for seed in range(100):
        rng = random.Random(seed)
        sources = {name: gaussian(1, 128, 160, seed=rng.randrange(999)) for name in ("gate", "up")}
        for stack in sources.values():
            for change in rng.sample(CHANGES, 2):
                change(stack[0], rng)
            stack.mul_(10 ** rng.uniform(-5, 0)).clamp_(-1e8, 1e8)
        stacks = dict(zip(sources, quantize_together(list(sources.values()), fmt, rounding, backend), strict=True))
        try:
            check_weights(sources, stacks, backend, lambda name, _: name)
        except GateError as refusal:
            assert "outlier" in str(refusal), seed
            continue
        passed += 1
        assert not any(disagreeing(stacks[name], sources[name]) for name in sources), seed
    assert passed > 80


def test_one_outlier_in_mxfp4(qwen, tmp_path):
    def plant(tensors):
        tensors[f"{UP}.weight"].mul_(2 / 3)[3, 5] = 4.8

    assert_sound(edited(qwen, tmp_path / "in", plant), tmp_path / "out", "mxfp4")


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("factor", [0, 1e-37, 1e-35, 1e-6])
def test_an_expert_that_is_dead_or_tiny(qwen, fmt, factor, tmp_path):
    def shrink(tensors):
        for name in tensors:
            if EXPERT in name:
                tensors[name].mul_(factor)

    assert_sound(edited(qwen, tmp_path / "in", shrink), tmp_path / "out", fmt)


def test_nan_in_the_config(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", config=lambda config: config.update(loss=math.nan, limits=[0, math.nan]))
    assert_sound(source, tmp_path / "out", "mxfp8")
    changed = edited(tmp_path / "out", tmp_path / "changed", config=lambda config: config.update(loss=1.0))
    assert [code for code, _, _ in faults(changed, source)] == ["config-changed"]


@pytest.mark.parametrize("fmt", ["fp8", "nvfp4"])
def test_a_wrong_scale_still_shows_beside_an_outlier(fmt):
    weights = gaussian(1, 128, 256)
    weights[0, 3, 5] = 4.8
    (stack,) = quantize_together([weights], FORMATS[fmt], Rounding(), load_backend("cpu"))
    assert not disagreeing(stack, weights)
    stack.global_scale.mul_(1.06 if fmt == "fp8" else 1.15)
    assert disagreeing(stack, weights)
