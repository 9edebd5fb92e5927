import random
import runpy
from pathlib import Path

import pytest
import torch

import moeconv
from moeconv import MoeconvError, WeightSync
from tests.support.checkpoints import EXPERT, assert_same_tensors, load
from tests.support.weights import FORMATS

MODULE = "model.layers.1.mlp.experts"
PACKED = {"kernel": "trtllm", "arch": "sm100"}


def shuffled(tensors, seed=0):
    """In any order, and each through a buffer that is wiped afterwards, as a trainer's gather does."""
    for name in random.Random(seed).sample(list(tensors), len(tensors)):
        buffer = tensors[name].clone().requires_grad_()
        yield name, buffer
        buffer.detach().fill_(torch.nan)


def received(update):
    return {name: tensor.clone() for name, tensor in update}


def without(tensors, *words):
    return {name: tensor for name, tensor in tensors.items() if not any(word in name for word in words)}


@pytest.mark.parametrize("fmt", FORMATS)
def test_every_update_equals_the_commands_output(qwen, converted, fmt):
    sync, expected = WeightSync(qwen, format=fmt), without(load(converted(fmt)), "input_scale")
    for seed in range(2):
        assert_same_tensors(received(sync(shuffled(load(qwen), seed))), expected)


@pytest.mark.parametrize(
    ("fmt", "name", "options"),
    [
        ("nvfp4", "granitemoe", {"dialect": "compressed-tensors", "rounding": "absmax"}),
        ("fp8-block", "llama4", {"power_of_two_scales": True}),
        ("fp8", "deepseek_v3", {"recipe": "qwen3-mxfp8"}),
        ("mxfp4", "gpt_oss", {}),
        ("mxfp8", "nemotron_h", {"packed": True, **PACKED}),
        ("nvfp4", "glm4_moe", {"packed": True, **PACKED}),
    ],
)
def test_updates_take_the_served_checkpoints_form(family, converted, fmt, name, options):
    served = converted(fmt, name, **options)
    expected = without(load(served), "input_scale", "input_global_scale", ".original_")
    assert_same_tensors(received(WeightSync(served)(shuffled(load(family(name)[0])))), expected)


@pytest.mark.parametrize(("name", "fmt"), [("qwen3_moe", "nvfp4"), ("mixtral", "mxfp8"), ("gpt_oss", "mxfp4")])
@pytest.mark.parametrize("options", [{}, PACKED], ids=["canonical", "packed"])
def test_fused_tensors_under_transformers_own_names(family, converted, name, fmt, options):
    folder, model = family(name)
    weights = {key: value.bfloat16() for key, value in model.state_dict().items() if ".experts." in key}
    stored = without(
        load(converted(fmt, name, **options, packed=bool(options))), "input_scale", ".original_", "proj_bias"
    )
    update = without(received(WeightSync(folder, format=fmt, **options)(shuffled(weights))), "proj_bias")
    assert_same_tensors(update, {key: value for key, value in stored.items() if ".experts." in key})


def test_only_partners_are_held_back(qwen):
    gate, up = ((name, load(qwen)[name]) for name in (f"{EXPERT}.gate_proj.weight", f"{EXPERT}.up_proj.weight"))
    for fmt, left in (("mxfp8", [up]), ("nvfp4", [])):
        source = iter([gate, up])
        assert next(WeightSync(qwen, format=fmt)(source))[0].startswith(EXPERT)
        assert list(source) == left


@pytest.mark.parametrize(
    ("options", "alone"), [({"format": "nvfp4"}, f"{EXPERT}.gate_proj"), ({"format": "mxfp8", **PACKED}, MODULE)]
)
def test_a_partner_that_never_came(qwen, options, alone):
    sync = WeightSync(qwen, **options)
    with pytest.raises(MoeconvError, match=f"without the partners of {alone}"):
        list(sync(without(load(qwen), f"{EXPERT}.up_proj").items()))
    assert received(sync(load(qwen).items()))  # nothing is left over for the next update


def test_input_scales_come_from_the_caller(qwen):
    sync = WeightSync(qwen, format="nvfp4", dialect="compressed-tensors")
    update = received(sync(load(qwen).items(), input_scales={MODULE: (0.5, 0.125)}))
    scales = {name: float(value) for name, value in update.items() if name.endswith("input_global_scale")}
    assert len(scales) == 12
    assert [scales[f"{EXPERT}.{name}_proj.input_global_scale"] for name in ("gate", "up", "down")] == [2, 2, 8]


def test_writing_into_a_loaded_layer(qwen, converted):
    served = converted("nvfp4", packed=True, **PACKED)
    layer = moeconv.load_packed_layer(served, 1, device="cpu")
    scalar, buffers = (
        layer.arguments["output2_scale_scalar"],
        {f"{MODULE}.{key}": value for key, value in layer.tensors.items()},
    )
    before = scalar.clone()
    update = dict(WeightSync(served)(((name, value * 2) for name, value in load(qwen).items()), out=buffers))
    layer.refresh()
    assert update[f"{MODULE}.fc1_weight"] is layer.tensors["fc1_weight"]
    assert layer.arguments["output2_scale_scalar"] is scalar and torch.equal(scalar, before * 2)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({f"{EXPERT}.up_proj.weight": torch.zeros(64, 256)}, {}, "Gather the whole tensor"),
        ({f"module.{EXPERT}.up_proj.weight": torch.zeros(128, 256)}, {}, "no expert tensor of this model"),
        ({"lm_head.weight": torch.zeros(2)}, {"out": {"lm_head.weight": torch.zeros(3)}}, "The buffer for lm_head"),
        ({}, {"input_scales": {"nowhere": (1, 1)}}, "input_scales names nowhere"),
    ],
)
def test_bad_updates(qwen, weights, options, message):
    with pytest.raises(MoeconvError, match=message):
        list(WeightSync(qwen, format="mxfp8")(weights.items(), **options))


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rl_weight_sync.py"), run_name="__main__")
    assert capsys.readouterr().out.count("48 of them in FP8") == 3
