"""Compares the reference with transformers. Neither the weight check nor the kernel check sees a misread family."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv.models.model import open_model
from moeconv.verification.checks.mistakes import exchange_halves
from tests.support.checkpoints import assert_same_tensors, edited, load
from tests.support.families import SETTINGS, auto_class, moe_blocks
from tests.support.moe_block import load_block
from tests.support.weights import gaussian, relative_error

TOKENS = gaussian(48, 256, scale=4.0).float()  # These are large enough to reach GPT-OSS's clamp.


def transformers_output(model):
    with torch.no_grad():
        output = moe_blocks(model)[-1](TOKENS[None])
    if isinstance(output, tuple):  # Some families also return the router's scores.
        output = output[0]
    return output.view_as(TOKENS)


def reference_block(folder):
    model = open_model(folder)
    last_moe_layer, _ = model.routed[-1]
    return load_block(model, last_moe_layer)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_reference_block_equals_transformers(family, name):
    folder, model = family(name)
    block = reference_block(folder)
    assert relative_error(block(TOKENS), transformers_output(model)) < 1e-5
    swapped = exchange_halves(block.routed)
    if swapped:
        assert relative_error(replace(block, routed=swapped)(TOKENS), transformers_output(model)) > 0.05


@pytest.mark.parametrize("name", SETTINGS)
def test_quantized_and_decoded_again(family, converted, name, tmp_path):
    source, model = family(name)
    fmt = "mxfp4" if name == "gpt_oss" else "mxfp8"
    most_error = 0.25 if fmt == "mxfp4" else 0.06
    quantized = converted(fmt, name)
    assert 0.005 < relative_error(reference_block(quantized)(TOKENS), transformers_output(model)) < most_error

    moeconv.dequantize(quantized, tmp_path / "bf16")
    if name == "kimi_k2":  # transformers has no class under this name
        assert load(tmp_path / "bf16").keys() == load(source).keys()
        return
    loaded, info = auto_class(name).from_pretrained(
        tmp_path / "bf16", dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(info.values())
    assert relative_error(transformers_output(loaded), reference_block(quantized)(TOKENS)) < 1e-5


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "granitemoe", "llama4"])
def test_stacked_tensors_are_read_either_way_round(family, converted, name, tmp_path):
    def transpose(tensors):
        tensors |= {key: value.mT for key, value in tensors.items() if value.ndim == 3 and "layers" in key}

    transposed = edited(family(name)[0], tmp_path / "transposed", transpose)
    moeconv.quantize(transposed, tmp_path / "out", format="mxfp8")
    assert_same_tensors(load(tmp_path / "out"), load(converted("mxfp8", name)))
