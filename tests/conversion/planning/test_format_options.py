"""The options that choose formats without a recipe's file."""

import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.conversion.recipe import load_recipe
from tests.support.checkpoints import assert_same_tensors, load, quantization_config
from tests.support.commands import run


@pytest.mark.parametrize(("size", "name"), [(None, "int4"), (32, "int4"), (64, "int4-g64"), (128, "int4-g128")])
def test_the_group_size_reaches_the_config_and_the_folders_name(qwen, tmp_path, monkeypatch, size, name):
    monkeypatch.chdir(tmp_path)
    report = moeconv.quantize(qwen, format="INT4", group_size=size, device="cpu")
    (group,) = quantization_config(tmp_path / f"tiny-qwen-{name}")["config_groups"].values()
    assert (report.format, group["weights"]["group_size"]) == (name, size or 32)


def test_the_group_size_applies_to_each_name_that_leaves_it_open():
    recipe = load_recipe(None, format="fp8-channel", attention="int4", dense="int4-g64", group_size=128)
    assert [recipe.format_named(name).name for name in ("same", "int4", "int4-g64")] == [
        "fp8-channel",
        "int4-g128",
        "int4-g64",
    ]
    assert load_recipe(None, format="int4a8", group_size=128).label == "int4a8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4", "group_size": 48}, "no group size of 48. Choose from: 32, 64, 128"),
        ({"format": "int4", "group_size": 0}, "no group size of 0"),
        ({"format": "int4a8", "group_size": 32}, "that of int4a8 is fixed"),
        ({"format": "int4-g64", "group_size": 128}, "that of int4-g64 is fixed"),
        ({"format": "int8", "group_size": 0}, "that of int8 is fixed"),
        ({"format": "int8", "rounding": "search"}, "absmax or gptq only"),
        ({"format": "int8", "power_of_two_scales": True}, "an option of fp8-block, not of int8"),
        ({"format": "int4", "attention": "int3"}, "'int3' is unknown"),
    ],
)
def test_what_does_not_suit_the_format_is_refused(qwen, tmp_path, options, message):
    with pytest.raises(MoeconvError, match=message):
        moeconv.quantize(qwen, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_flags_give_what_a_recipe_gives_and_override_it(family, tmp_path):
    source = family("deepseek_v3")[0]
    recipe = tmp_path / "recipe.toml"
    keys = 'format = "int4"\ngroup_size = 64\nattention = "fp8-channel"\nshared_experts = "same"\n'
    recipe.write_text(keys + 'dense = "int8"')
    moeconv.quantize(source, tmp_path / "by-recipe", recipe=recipe, dense="bf16", device="cpu")
    flags = ["--format", "int4", "--group-size", "64", "--attention", "FP8_Channel", "--shared-experts", "same"]
    assert run("quantize", source, "-o", tmp_path / "by-flags", *flags, "--dense", "bf16").exit_code == 0
    assert_same_tensors(load(tmp_path / "by-flags"), load(tmp_path / "by-recipe"))

    report = moeconv.inspect(tmp_path / "by-flags")
    assert report.formats == ["fp8-channel", "int4-g64"]
    assert moeconv.verify(tmp_path / "by-flags", source=source).sound


def test_scales_per_row_are_not_rounded_to_powers_of_two_beside_fp8_blocks(qwen, converted, tmp_path):
    (tmp_path / "recipe.toml").write_text('[[overrides]]\npattern = "*.layers.0.mlp"\nformat = "fp8-block"')
    moeconv.quantize(qwen, tmp_path / "out", format="int8", recipe=tmp_path / "recipe.toml", device="cpu")
    name = "model.layers.1.mlp.experts.0.up_proj.weight_scale"
    assert load(tmp_path / "out")[name].equal(load(converted("int8"))[name])
