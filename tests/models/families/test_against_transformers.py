"""The gate cannot see a family that was read wrongly. These tests can."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv.models.families.family import known_families
from moeconv.models.model import open_model
from moeconv.models.reference.loading import load_block
from moeconv.verification.checks.mistakes import exchange_halves
from tests.support.checkpoints import assert_same_tensors, edited, load
from tests.support.families import SETTINGS, auto_class, moe_blocks
from tests.support.weights import gaussian, relative_error

TOKENS = gaussian(48, 256, scale=4.0).float()  # large enough to reach GPT-OSS's clamp


def theirs(model):
    with torch.no_grad():
        output = moe_blocks(model)[-1](TOKENS[None])
    return (output[0] if isinstance(output, tuple) else output).view_as(TOKENS)


def ours(folder):
    model = open_model(folder)
    return load_block(model, model.routed[-1][0])


def test_every_family_has_a_tiny_model():
    assert {name.partition("-")[0] for name in SETTINGS} == set(known_families())


@pytest.mark.parametrize("name", SETTINGS)
def test_the_reference_block_equals_transformers(family, name):
    folder, model = family(name)
    block = ours(folder)
    assert relative_error(block(TOKENS), theirs(model)) < 1e-5
    if swapped := exchange_halves(block.routed):
        assert relative_error(replace(block, routed=swapped)(TOKENS), theirs(model)) > 0.05


@pytest.mark.parametrize("name", SETTINGS)
def test_quantized_and_decoded_again(family, converted, name, tmp_path):
    (source, model), fmt = family(name), "mxfp4" if name == "gpt_oss" else "mxfp8"
    quantized = converted(fmt, name)
    assert 0.005 < relative_error(ours(quantized)(TOKENS), theirs(model)) < (0.25 if fmt == "mxfp4" else 0.06)

    moeconv.dequantize(quantized, tmp_path / "bf16")
    if name == "kimi_k2":  # transformers has no class under this name
        return assert_same_keys(tmp_path / "bf16", source)
    loaded, info = auto_class(name).from_pretrained(
        tmp_path / "bf16", dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(info.values())
    assert relative_error(theirs(loaded), ours(quantized)(TOKENS)) < 1e-5


def assert_same_keys(actual, expected):
    assert load(actual).keys() == load(expected).keys()


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "granitemoe", "llama4"])
def test_fused_tensors_are_read_either_way_round(family, converted, name, tmp_path):
    def turn(tensors):
        tensors |= {key: value.mT for key, value in tensors.items() if value.ndim == 3 and "layers" in key}

    turned = edited(family(name)[0], tmp_path / "turned", turn)
    moeconv.quantize(turned, tmp_path / "out", format="mxfp8")
    assert_same_tensors(load(tmp_path / "out"), load(converted("mxfp8", name)))
