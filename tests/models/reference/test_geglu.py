"""GeGLU, which a family file gives to a model that transformers can run with it."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv import GateError, MoeconvError
from moeconv.kernels.flashinfer.library import ACTIVATION_TYPES
from moeconv.kernels.table import KERNELS
from moeconv.models.model import open_model
from moeconv.verification.checks.kernel import check_kernel
from tests.support.checkpoints import edited
from tests.support.edits import configure
from tests.support.experts import GEGLU, SWIGLU, make_experts
from tests.support.families import moe_blocks
from tests.support.moe_block import load_block
from tests.support.weights import gaussian, relative_error


@pytest.fixture
def source(family, tmp_path):
    return edited(family("qwen3_moe")[0], tmp_path / "in", config=configure(hidden_act="gelu_pytorch_tanh"))


@pytest.fixture
def family_file(tmp_path):
    (tmp_path / "family.toml").write_text('[qwen3_moe]\nactivation = "geglu"')
    return tmp_path / "family.toml"


def test_the_reference_equals_transformers(source, family_file):
    import transformers

    tokens = gaussian(48, 256, scale=2.0).float()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        expected = moe_blocks(loaded)[-1](tokens[None]).view_as(tokens)
    model = open_model(source, family=family_file)
    block = load_block(model, model.routed[-1][0])
    assert relative_error(block(tokens), expected) < 1e-5
    swiglu_block = replace(block, routed=replace(block.routed, activation=SWIGLU))
    assert relative_error(swiglu_block(tokens), expected) > 0.05


def test_a_conversion_is_checked_on_a_kernel(source, family_file, simulated, monkeypatch, tmp_path):
    options = {"format": "fp8-block", "kernel": "cutlass", "arch": "sm90", "validate": "kernel", "device": "cpu"}
    with pytest.raises(MoeconvError, match="--family"):
        moeconv.quantize(source, tmp_path / "out", **options)
    assert moeconv.quantize(source, tmp_path / "out", family=family_file, **options).checks[1].ran


def test_a_kernel_that_computes_swiglu_is_caught(simulated, monkeypatch):
    monkeypatch.setitem(ACTIVATION_TYPES, "geglu", ACTIVATION_TYPES["swiglu"])
    with pytest.raises(GateError, match="the activation is swiglu, not geglu"):
        check_kernel(KERNELS["C1"], make_experts(None, activation=GEGLU), "experts")
