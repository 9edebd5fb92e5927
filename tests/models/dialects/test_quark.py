"""Quark's dialect. tests/upstream/test_quark.py holds it to the tool itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moeconv
from moeconv import MoeconvError
from moeconv.evaluation.serving import _ActivationRounder
from moeconv.models.dialects.quark import Quark
from moeconv.models.dialects.quark_tensors import TENSOR_KEYS
from moeconv.models.model import open_model
from tests.support import encoders
from tests.support.checkpoints import (
    EXPERT,
    assert_same_tensors,
    edited,
    load,
    quantization_config,
    qwen_config,
    qwen_tensors,
)
from tests.support.edits import add, declare, drop
from tests.support.findings import fault_codes, warning_codes
from tests.support.other_dialects import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_GROUP,
    FP8_TENSOR,
    FP8_TOKEN,
    INPUT_SCALE,
    MXFP4,
    add_input_scales,
    fp8_rows,
    quark_config,
    quark_layer,
)
from tests.support.published import ROUTED, quantize, unquantized_linears, with_scales
from tests.support.releases import Release

ATTENTION = r"self_attn\.._proj\.weight$"
QUERY = "model.layers.0.self_attn.q_proj"
W4A4 = quark_layer(MXFP4, MXFP4)
PER_TOKEN = quark_layer(FP8_CHANNEL, FP8_TOKEN)
# By name: the format, its encoder and the settings.
FORMS = {
    "mxfp4": ("mxfp4", encoders.mxfp4, W4A4),
    "mxfp4 alone": ("mxfp4", encoders.mxfp4, quark_layer(MXFP4, None)),
    "mxfp4 with fp8": ("mxfp4", encoders.mxfp4, quark_layer(MXFP4, FP8_TENSOR, dynamic=False)),
    "dynamic": ("fp8", encoders.fp8_tensor, quark_layer(FP8_TENSOR, FP8_TENSOR)),
    "static": ("fp8-static", encoders.fp8_tensor, quark_layer(FP8_TENSOR, FP8_TENSOR, dynamic=False)),
    "channel": ("fp8-channel", fp8_rows, PER_TOKEN),
    "static channel": ("fp8-channel", fp8_rows, quark_layer(FP8_CHANNEL, FP8_TENSOR, dynamic=False)),
    "block": ("fp8-block", encoders.fp8_blocks, quark_layer(FP8_BLOCK, FP8_GROUP)),
}


def release_in(form, attention=None):
    """The experts in one form, and the attention in another, if any."""
    release = Release(qwen_config(), qwen_tensors())
    _, encode, layer = FORMS[form]
    quantize(release, ROUTED, encode, with_scales("weight_scale"))
    if layer["input_tensors"] and not layer["input_tensors"]["is_dynamic"]:
        add_input_scales(release)
    by_pattern = {}
    if attention:
        _, encode, by_pattern["*self_attn*"] = FORMS[attention]
        quantize(release, ATTENTION, encode, with_scales("weight_scale"))
    release.config["quantization_config"] = quark_config(layer, unquantized_linears(release), by_pattern)
    return release


def decoded(folder, output):
    moeconv.dequantize(folder, output, device="cpu")
    return load(output)


@pytest.fixture
def ours(converted):
    return converted("mxfp4", dialect="quark")


def test_the_output_has_our_tensors_under_amds_config(ours, converted, qwen):
    assert_same_tensors(load(ours), load(converted("mxfp4", dialect="native")))
    config = quantization_config(ours)
    assert config["quant_method"] == "quark"
    layer = config["global_quant_config"]
    for key in ("weight", "input_tensors"):
        assert layer[key].items() >= W4A4[key].items()
    assert (config["export"]["kv_cache_group"], config["layer_type_quant_config"]) == ([], {})
    attention = "model.layers.1.self_attn"
    excluded = {"lm_head", "model.layers.1.mlp.gate", f"{attention}.k_proj", f"{attention}.qkv_proj"}
    assert excluded <= set(config["exclude"])
    assert not [name for name in config["exclude"] if "experts" in name]
    assert moeconv.verify(ours, source=qwen, device="cpu").sound


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_it_is_never_chosen_unasked(ours, engine):
    assert moeconv.quantize(ours, format="mxfp4", engine=engine, dry_run=True).dialect == "compressed-tensors"


def test_a_kv_cache_moves_in_and_out(converted, tmp_path):
    names = [f"model.layers.{layer}.self_attn.{part}_proj.output_scale" for layer in (0, 1) for part in "kv"]
    scales = {name: torch.tensor(0.01 * number) for number, name in enumerate(names, 1)}
    edited(converted("mxfp4", dialect="quark", kv_cache="fp8"), tmp_path / "a", lambda tensors: tensors.update(scales))
    assert moeconv.verify(tmp_path / "a", device="cpu").sound
    moeconv.convert(tmp_path / "a", tmp_path / "b", dialect="compressed-tensors")
    moeconv.convert(tmp_path / "b", tmp_path / "c", dialect="quark")
    attention = "model.layers.1.self_attn"
    assert load(tmp_path / "a")[f"{attention}.v_proj.output_scale"] == load(tmp_path / "b")[f"{attention}.v_scale"]
    assert_same_tensors(load(tmp_path / "c"), load(tmp_path / "a"))
    assert quantization_config(tmp_path / "c")["export"]["kv_cache_group"] == ["*k_proj", "*v_proj"]


def test_only_mxfp4_is_written(qwen):
    with pytest.raises(MoeconvError, match="only mxfp4 in the quark dialect, and not fp8-channel"):
        moeconv.quantize(qwen, format="fp8-channel", dialect="Quark", dry_run=True)


def test_the_user_learns_which_gpus_serve_it(ours, qwen):
    warnings = " ".join(moeconv.quantize(qwen, format="mxfp4", dialect="quark", dry_run=True).warnings)
    assert "only on AMD GPUs" in warnings
    assert "emulates" in warnings
    on_hopper = moeconv.verify(ours, engine="sglang", arch="sm90", headers_only=True)
    assert fault_codes(on_hopper) == {"unsupported"}
    cells = {cell.engine: cell for cell in on_hopper.compatibility if cell.arch == "sm90"}
    assert cells["vllm"].loads
    assert "emulates" in cells["vllm"].note


def test_convert_is_exact_both_ways_and_says_that_the_activations_change(ours, converted, tmp_path):
    usual = converted("mxfp4")
    there = moeconv.convert(usual, tmp_path / "there", dialect="quark")
    assert_same_tensors(load(tmp_path / "there"), load(ours))
    assert quantization_config(tmp_path / "there") == quantization_config(ours)
    assert "output for dynamic 4-bit" in there.warnings[0]
    back = moeconv.convert(ours, tmp_path / "back", dialect="compressed-tensors")
    assert_same_tensors(load(tmp_path / "back"), load(usual))
    assert "output for 16-bit" in back.warnings[0]


@pytest.mark.parametrize(("form", "attention"), [*((form, None) for form in FORMS), ("mxfp4", "channel")])
def test_each_form_is_sound_and_keeps_its_values(form, attention, qwen, tmp_path):
    release = release_in(form, attention)
    folder = release.save(tmp_path / "quark")
    assert open_model(folder).weights[f"{EXPERT}.up_proj.weight"].format.name == FORMS[form][0]
    assert not fault_codes(moeconv.verify(folder, source=qwen, device="cpu"))
    moeconv.convert(folder, tmp_path / "moved", dialect="compressed-tensors")
    expected = release.unquantized() | {name: values.bfloat16() for name, values in release.values.items()}
    assert_same_tensors(decoded(folder, tmp_path / "a"), expected)
    assert_same_tensors(decoded(tmp_path / "moved", tmp_path / "b"), expected)


def test_eval_rounds_each_modules_inputs_as_its_own_settings_say(tmp_path):
    def rounded(release, module, values):
        rounder = _ActivationRounder(open_model(release.save(tmp_path)), torch.device("cpu"))
        return rounder.linear_input(f"{module}.weight", torch.tensor(values)[:, None].expand(-1, 32))[:, 0].tolist()

    values = [6.5, 7.0, 3.25, 0.0, 100.0]
    mixed = release_in("mxfp4", "mxfp4 alone")
    # Absmax would give 6.5 twice the scale, and 3.25 too. The engines clip them.
    assert rounded(mixed, f"{EXPERT}.up_proj", values) == [6, 8, 3, 0, 96]
    assert rounded(mixed, QUERY, values) == values
    assert rounded(release_in("mxfp4 with fp8"), f"{EXPERT}.up_proj", values) == [6.5, 7, 3.25, 0, 448 * INPUT_SCALE]


def test_an_input_scale_of_fp8_keeps_its_range_in_another_format(tmp_path):
    moeconv.quantize(release_in("mxfp4 with fp8").save(tmp_path / "quark"), tmp_path / "new", format="nvfp4")
    assert load(tmp_path / "new")[f"{EXPERT}.up_proj.input_scale"] * 6 * 448 == pytest.approx(448 * INPUT_SCALE)


def _leave_out(key):
    return lambda config: config["quantization_config"].pop(key)


@pytest.mark.parametrize(
    ("tensors", "config", "code"),
    [
        (None, declare(exclude=["*.gate", "*self_attn*", "lm_head"]), "not-skipped"),  # the engines take no globs
        (None, declare(exclude=["re:.*gate$", "re:.*self_attn", f"{EXPERT}.up_proj"]), "wrongly-skipped"),
        (None, _leave_out("export"), "config-mismatch"),
        (None, _leave_out("layer_type_quant_config"), "config-mismatch"),
        (None, declare(layer_quant_config={"*.experts": PER_TOKEN}), "format-misdeclared"),
        (drop(EXPERT, "up_proj.weight_scale"), None, "tensor-shape"),
    ],
)
def test_a_planted_fault_is_found(ours, tensors, config, code, tmp_path):
    assert fault_codes(moeconv.verify(edited(ours, tmp_path, tensors, config), headers_only=True)) == {code}


def test_an_absent_input_scale_is_found(tmp_path):
    release = release_in("mxfp4 with fp8")
    release.drop(f"{EXPERT}.up_proj.input_scale")
    assert "input-scale-missing" in fault_codes(moeconv.verify(release.save(tmp_path), headers_only=True))


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"algo_config": [{"name": "rotation", "online_r1_rotation": True}]}, "online_r1_rotation"),
        ({"algo_config": {"name": "rotation", "r4": True}}, "r4"),
        ({"algo_config": [{"name": "svdquant"}]}, "svdquant"),
        ({"softmax_quant_spec": FP8_TENSOR}, "softmax_quant_spec"),
        ({"layer_type_quant_config": {"Linear": PER_TOKEN}}, "layer_type_quant_config"),
        ({"global_quant_config": W4A4 | {"bias": FP8_TENSOR}}, "bias"),
        ({"layer_quant_config": {"*.down_proj": W4A4 | {"output_tensors": FP8_TENSOR}}}, "output_tensors"),
        ({"layer_quant_config": {"*.down_proj": quark_layer(MXFP4, MXFP4 | {"dtype": "fp6_e2m3"})}}, "fp6_e2m3"),
    ],
)
def test_a_setting_that_changes_the_model_is_never_dropped(ours, settings, word, tmp_path):
    folder = edited(ours, tmp_path, config=declare(**settings))
    with pytest.raises(MoeconvError, match=word):
        moeconv.convert(folder, dialect="compressed-tensors", dry_run=True)
    verification = moeconv.verify(folder, headers_only=True)
    assert not fault_codes(verification)
    assert "setting-unknown" in warning_codes(verification)


def test_a_rotation_is_refused_by_its_tensor_and_accepted_where_it_is_folded(ours, tmp_path):
    online = edited(ours, tmp_path / "online", add(f"{QUERY}.input_rotation", torch.ones(32, 32, dtype=torch.int8)))
    for command in (moeconv.verify, moeconv.dequantize):
        with pytest.raises(MoeconvError, match=r"input_rotation is a rotation .* cannot read"):
            command(online)
    folded = edited(ours, tmp_path / "folded", config=declare(algo_config=[{"name": "rotation", "r1": True}]))
    assert "folded" in " ".join(moeconv.convert(folded, dialect="native", dry_run=True).warnings)


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"global_quant_config": quark_layer(MXFP4 | {"dtype": "fp6_e3m2"}, None)}, "fp6_e3m2"),
        ({"global_quant_config": quark_layer(FP8_CHANNEL | {"ch_axis": 1}, FP8_TOKEN)}, "per_channel"),
        ({"global_quant_config": W4A4 | {"weight": [MXFP4 | {"group_size": 16}, FP8_TENSOR]}}, "per_group 16"),
        ({"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
    ],
)
def test_another_type_is_named_and_is_no_fault(ours, settings, word, tmp_path):
    with pytest.raises(MoeconvError, match=f"{word}.* cannot read"):
        moeconv.verify(edited(ours, tmp_path, config=declare(**settings)))


def test_experts_with_gate_and_up_in_one_matrix_are_no_fault(ours, tmp_path):
    def join(tensors):
        for name in [name for name in tensors if ".gate_proj." in name]:
            up = tensors.pop(name.replace("gate_proj", "up_proj"))
            tensors[name.replace("gate_proj", "gate_up_proj")] = torch.cat([tensors.pop(name), up])

    with pytest.raises(MoeconvError, match=r"gate and up in one matrix.* cannot read"):
        moeconv.verify(edited(ours, tmp_path, join))


_KEYS = (*Quark.keys, *TENSOR_KEYS, "weight", "input_tensors", "kv_cache_group", "weight_format", "name", "*")
_ANY_JSON = st.recursive(
    st.sampled_from([None, True, 0, 32, "fp4", "per_group", "[", MXFP4, W4A4]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.parametrize("key", ["algo_config", "export", "global_quant_config", "layer_quant_config"])
@given(value=_ANY_JSON)
def test_whatever_a_config_holds_its_schemes_are_quarks_or_it_is_named(key, value):
    config, quark = quark_config(W4A4, []) | {key: value}, Quark()
    declared = quark.declared(config)
    assert all(scheme.dialect == "quark" for scheme in declared)
    assert set(quark.unread_kinds(config, declared)) <= set(quark.unknown_settings(config))
    assert set(quark.declared(quark.settings_of(config, QUERY))) <= set(declared)
    assert quark.is_rotated(config) is False
