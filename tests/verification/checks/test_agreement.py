"""The limits of `verify --source` admit whatever the weight check admits, and still catch a wrong scale."""

import random

import pytest

from moeconv import GateError
from moeconv.numerics.backends import load_backend
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.weights import check_weights
from tests.support.distortions import DISTORTIONS
from tests.support.weights import FORMATS, every_scheme, gaussian


@every_scheme
def test_what_passes_the_weight_check_agrees_with_its_source(fmt, rounding):
    backend = load_backend("cpu")
    passed = 0
    for seed in range(100):
        rng = random.Random(seed)
        sources = {name: gaussian(1, 128, 160, seed=rng.randrange(999)) for name in ("gate", "up")}
        for stack in sources.values():
            for distort in rng.sample(DISTORTIONS, 2):
                distort(stack[0], rng)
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


@pytest.mark.parametrize(("fmt", "factor"), [("fp8", 1.06), ("nvfp4", 1.15)])
def test_a_wrong_scale_still_shows_beside_an_outlier(fmt, factor):
    weights = gaussian(1, 128, 256)
    weights[0, 3, 5] = 4.8
    (stack,) = quantize_together([weights], FORMATS[fmt], Rounding(), load_backend("cpu"))
    assert not disagreeing(stack, weights)
    stack.global_scale.mul_(factor)
    assert disagreeing(stack, weights)
