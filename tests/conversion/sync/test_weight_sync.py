import base64
import json
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moeconv
from moeconv import MoeconvError, WeightSync
from tests.support.checkpoints import EXPERT, assert_same_tensors, decode, edited, load, read_json
from tests.support.weights import FORMATS, relative_error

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
    sync = WeightSync(qwen, format=fmt)
    expected = without(load(converted(fmt)), "input_scale")
    for seed in range(2):
        assert_same_tensors(received(sync(shuffled(load(qwen), seed))), expected)


@pytest.mark.parametrize(
    ("fmt", "name", "options"),
    [
        ("nvfp4", "granitemoe", {"dialect": "compressed-tensors", "rounding": "absmax"}),
        ("fp8-block", "llama4", {"power_of_two_scales": True}),
        ("fp8", "deepseek_v3", {"recipe": "qwen3-mxfp8"}),
        ("mxfp4", "gpt_oss", {}),
        ("int4", "deepseek_v3", {"group_size": 64, "attention": "same", "dense": "int8"}),
        ("mxfp8", "nemotron_h", {"packed": True, **PACKED}),
        ("nvfp4", "glm4_moe", {"packed": True, **PACKED}),
        ("int4", "glm4_moe", {"packed": True, **PACKED}),
    ],
)
def test_updates_take_the_served_checkpoints_form(family, converted, fmt, name, options):
    served = converted(fmt, name, **options)
    expected = without(load(served), "input_scale", "input_global_scale", ".original_")
    assert_same_tensors(received(WeightSync(served)(shuffled(load(family(name)[0])))), expected)


@pytest.mark.parametrize(("name", "fmt"), [("qwen3_moe", "nvfp4"), ("mixtral", "mxfp8"), ("gpt_oss", "mxfp4")])
@pytest.mark.parametrize("options", [{}, PACKED], ids=["canonical", "packed"])
def test_stacked_tensors_under_transformers_own_names(family, converted, name, fmt, options):
    folder, model = family(name)
    weights = {key: value.bfloat16() for key, value in model.state_dict().items() if ".experts." in key}
    served = converted(fmt, name, **options, packed="kernel" in options)
    stored = without(load(served), "input_scale", ".original_", "proj_bias")
    update = without(received(WeightSync(folder, format=fmt, **options)(shuffled(weights))), "proj_bias")
    assert_same_tensors(update, {key: value for key, value in stored.items() if ".experts." in key})


def test_only_partners_are_held_back(qwen):
    weights = load(qwen)
    gate = f"{EXPERT}.gate_proj.weight"
    up = f"{EXPERT}.up_proj.weight"
    for fmt, unread in (("mxfp8", [up]), ("nvfp4", [])):
        source = ((name, weights[name]) for name in (gate, up))
        first_name, _ = next(WeightSync(qwen, format=fmt)(source))
        assert first_name.startswith(EXPERT)
        assert [name for name, _ in source] == unread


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
    buffers = {f"{MODULE}.{key}": value for key, value in layer.tensors.items()}
    scalar = layer.arguments["output2_scale_scalar"]
    before = scalar.clone()
    doubled = {name: value * 2 for name, value in load(qwen).items()}
    update = dict(WeightSync(served)(doubled, out=buffers))
    layer.refresh()
    assert update[f"{MODULE}.fc1_weight"] is layer.tensors["fc1_weight"]
    assert layer.arguments["output2_scale_scalar"] is scalar
    assert torch.equal(scalar, before * 2)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({f"{EXPERT}.up_proj.weight": torch.zeros(64, 256)}, {}, "Gather the whole tensor"),
        ({f"module.{EXPERT}.up_proj.weight": torch.zeros(128, 256)}, {}, "no expert tensor of this model"),
        ({"lm_head.weight": torch.zeros(2)}, {"out": {"lm_head.weight": torch.zeros(3)}}, "The buffer for lm_head"),
        ({}, {"input_scales": {"nowhere": (1, 1)}}, "input_scales names nowhere"),
        ({}, {"input_scales": {MODULE: (1, float("nan"))}}, "two positive, finite numbers"),
        ({}, {"input_scales": {MODULE: (0, 1)}}, "two positive, finite numbers"),
        ({}, {"input_scales": {MODULE: 1}}, "two positive, finite numbers"),
        ({"lm_head._extra_state": None}, {}, "not a tensor"),
        ({"lm_head.weight": torch.zeros(2, device="meta")}, {}, "on the device meta"),
    ],
)
def test_bad_updates(qwen, weights, options, message):
    with pytest.raises(MoeconvError, match=message):
        list(WeightSync(qwen, format="mxfp8")(weights.items(), **options))


def test_an_update_into_buffers(qwen, converted):
    served = converted("mxfp8")
    sync = WeightSync(served)
    buffers = {name: torch.zeros_like(tensor) for name, tensor in load(served).items()}
    masters = {name: tensor.float() for name, tensor in load(qwen).items()}
    with pytest.warns(RuntimeWarning, match="never iterated"):
        sync(masters, out=buffers)
    assert sorted(sync.update(masters, buffers)) == sorted(buffers)
    assert_same_tensors(buffers, load(served))
    with pytest.raises(MoeconvError, match="no buffer for lm_head"):
        sync.update(masters, without(buffers, "lm_head"))
    with pytest.raises(MoeconvError, match="named_parameters"):
        sync.update(masters.values(), buffers)


def test_names_under_wrappers(qwen):
    weights = {
        f"module.{name}".replace(".self_attn", "._orig_mod.self_attn"): tensor for name, tensor in load(qwen).items()
    }
    weights["module.submodule.weight"] = torch.ones(1)
    plain = WeightSync(qwen, recipe="qwen3-mxfp8")
    expected = received(plain(load(qwen))) | {"submodule.weight": torch.ones(1)}
    for rename in (
        {"module.": "", "_orig_mod.": ""},
        lambda name: name.removeprefix("module.").replace("_orig_mod.", ""),
    ):
        assert_same_tensors(received(WeightSync(qwen, recipe="qwen3-mxfp8", rename=rename)(weights)), expected)
    with pytest.raises(MoeconvError, match=r"Use names such as model.layers.0.self_attn.\w_proj.weight.*rename"):
        list(plain(without(weights, ".experts.")))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_dtensors_from_fsdp2(qwen, converted, tmp_path):
    command = [sys.executable, "-m", "tests.conversion.sync.fsdp_rank", str(qwen), str(tmp_path)]
    settings = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": Path(__file__).parents[3]}
    ranks = [subprocess.Popen([*command, rank], **settings) for rank in "01"]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        assert_same_tensors(load(tmp_path / rank), load(converted("mxfp8")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "bogus"}, "The rounding 'bogus' is unknown"),
        ({"rounding": "GPTQ"}, "needs text"),
        ({"dialect": "bogus"}, "The dialect 'bogus' is unknown"),
        ({"dialect": "modelopt"}, "is in the dialect native"),
        ({"engine": "bogus"}, "The engine 'bogus' is unknown"),
        ({"arch": "sm1"}, "The architecture 'sm1' is unknown"),
        ({"power_of_two_scales": "no"}, "Pass True or False"),
        ({"power_of_two_scales": False}, "scale_fmt: ue8m0"),
        ({"rename": "module."}, "Give a function, or replacements"),
    ],
)
def test_bad_options(converted, options, message):
    with pytest.raises(MoeconvError, match=message):
        WeightSync(converted("fp8-block", power_of_two_scales=True), **options)


@pytest.mark.parametrize(
    "options", [{"rounding": "search"}, {"power_of_two_scales": True}, {"arch": "sm90"}, {"engine": "vllm"}], ids=str
)
def test_options_without_effect_say_so(converted, options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))}.* has no effect"):
        WeightSync(converted("mxfp8"), **options)


def test_input_scales_without_effect_say_so(qwen, converted):
    for fmt, weights in (("mxfp8", load(qwen)), ("nvfp4", {})):
        with pytest.warns(UserWarning, match=f"input_scales for {MODULE} has no effect"):
            list(WeightSync(converted(fmt))(weights, input_scales={MODULE: (1, 1)}))


@pytest.mark.parametrize("power_of_two", [True, False])
def test_the_config_alone_asks_for_powers_of_two(qwen, converted, power_of_two, tmp_path):
    served = edited(converted("fp8-block", power_of_two_scales=power_of_two), tmp_path)  # which leaves out the report
    assert_same_tensors(received(WeightSync(served)(load(qwen))), load(served))


@pytest.mark.parametrize("name", ["qwen3_moe", "nemotron_h"])
def test_a_rescaled_checkpoint_gets_rescaled_updates(speaking, texts, name, tmp_path):
    source = speaking(name)
    served = tmp_path / "served"
    packed = tmp_path / "packed"
    small = {"samples": 8, "sequence_length": 32, "generated_samples": 0, "device": "cpu"}
    moeconv.quantize(source, served, format="nvfp4", calibration=texts[0], **small)
    module, text = next(iter(read_json(served, "moeconv-rescaling.json")["layers"].items()))
    steps = torch.randint(-24, 25, (len(base64.b64decode(text)),), generator=torch.Generator().manual_seed(0))
    record = {"version": 1, "layers": {module: base64.b64encode(steps.to(torch.int8).numpy().tobytes()).decode()}}
    (served / "moeconv-rescaling.json").write_text(json.dumps(record))

    weights = load(source)
    factors = 2 ** (steps.view(-1, 128)[2] / 16)  # of expert 2
    for rescale, applied in ((True, factors), (False, torch.ones_like(factors))):
        update = received(WeightSync(served, rescale=rescale)(shuffled(weights), input_scales={module: (1, 1)}))
        divisors = applied if name == "qwen3_moe" else applied.sqrt()
        up = f"{module}.2.up_proj"
        down = f"{module}.2.down_proj"
        assert relative_error(decode(update, up), weights[f"{up}.weight"] / divisors[:, None]) < 0.1
        assert relative_error(decode(update, down), weights[f"{down}.weight"] * applied) < 0.1
        assert float(update[f"{down}.input_scale"]) == pytest.approx(2**1.5 if rescale else 1)

    moeconv.pack(served, packed, **PACKED)
    assert_same_tensors(received(WeightSync(packed)(weights)), received(WeightSync(served, **PACKED)(weights)))


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "rl_weight_sync.py"), run_name="__main__")
    assert capsys.readouterr().out.count("48 of them in FP8") == 3
