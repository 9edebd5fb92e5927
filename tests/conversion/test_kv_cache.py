"""Declaring a KV cache, and carrying a source's over. The names are those that the engines' loaders take."""

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.models.dialects.kv_cache import CACHE_FORMS, FP8
from moeconv.models.dialects.registry import WRITTEN_DIALECTS
from moeconv.publishing.page import report_page
from tests.support.checkpoints import assert_same_tensors, load, quantization_config, read_json
from tests.support.commands import run
from tests.support.findings import warning_codes
from tests.support.kv_cache import ATTENTION, COMPRESSED_FP8, MODELOPT_FP8, cache_tensors, scales_named, with_cache

ON_PROJECTIONS = "{0}_proj.{0}_scale"


def flagged(report):
    """The engines whose serve commands ask for an FP8 cache, with what they pass."""
    return {engine: line.partition(" --kv")[2] for engine, line in report.serve.items() if " --kv" in line}


@pytest.fixture(scope="module")
def modelopt_source(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt-cache")
    source = converted("mxfp8", dialect="modelopt")
    return with_cache(source, folder, scales_named(ON_PROJECTIONS), kv_cache_scheme=MODELOPT_FP8)


def test_every_written_dialect_can_declare_the_cache():
    assert [name for name in WRITTEN_DIALECTS if FP8 not in CACHE_FORMS[name].declarations] == []


@pytest.mark.parametrize(
    ("dialect", "declaration", "needs_flag"),
    [
        ("modelopt", {"kv_cache_scheme": MODELOPT_FP8}, False),
        ("compressed-tensors", {"kv_cache_scheme": COMPRESSED_FP8}, False),
        ("native", {"kv_cache_quant_algo": "FP8"}, True),
    ],
)
def test_without_text_only_the_config_changes(qwen, converted, dialect, declaration, needs_flag, tmp_path):
    report = moeconv.quantize(qwen, tmp_path, format="mxfp8", dialect=dialect, kv_cache="FP8", device="cpu")
    plain = converted("mxfp8", dialect=dialect)
    assert quantization_config(tmp_path) == quantization_config(plain) | declaration
    assert_same_tensors(load(tmp_path), load(plain))
    assert flagged(report).get("vllm") == ("-cache-dtype fp8" if needs_flag else None)
    assert "sglang" not in flagged(report)
    assert (report.kv_cache, report.kv_cache_scales) == ("fp8", None)
    result = moeconv.verify(tmp_path, source=qwen)
    assert result.sound and warning_codes(result) - warning_codes(moeconv.verify(plain)) == {"kv-scales-missing"}
    if dialect == "modelopt":
        assert read_json(tmp_path, "hf_quant_config.json")["quantization"]["kv_cache_quant_algo"] == "FP8"


def test_flags_where_an_engine_does_not_read_the_declaration(family, tmp_path):
    options = {"kv_cache": "fp8", "dry_run": True, "device": "cpu"}
    latent = moeconv.quantize(
        family("deepseek_v3")[0], tmp_path, format="nvfp4", dialect="compressed-tensors", **options
    )
    assert flagged(latent) == {"vllm": "-cache-dtype fp8"}
    stacked = moeconv.quantize(family("gpt_oss")[0], tmp_path, format="mxfp4", **options)
    assert flagged(stacked).items() >= {"vllm": "-cache-dtype fp8", "sglang": "-cache-dtype fp8_e4m3"}.items()


def test_the_recipe_key_and_what_users_are_shown(qwen, tmp_path):
    recipe, output = tmp_path / "recipe.toml", tmp_path / "out"
    recipe.write_text('format = "nvfp4"\nkv_cache = "fp8"\n')
    words = "declared as fp8, with no measured scales"
    assert words in run("quantize", qwen, "--recipe", recipe, "-o", output, "--device", "cpu").stdout
    assert words in run("inspect", output).stdout
    report = moeconv.quantize(qwen, output, recipe=recipe, device="cpu")
    assert words in report_page("title", report, None)
    assert moeconv.quantize(qwen, tmp_path / "plain", recipe=recipe, kv_cache="bf16", dry_run=True).kv_cache is None
    with pytest.raises(MoeconvError, match="Choose from: fp8, bf16"):
        moeconv.quantize(qwen, output, format="nvfp4", kv_cache="int8")


@pytest.mark.parametrize(("dialect", "shape"), [("compressed-tensors", (1,)), ("native", ())])
def test_convert_renames_the_scales_and_back(modelopt_source, dialect, shape, tmp_path):
    report = moeconv.convert(modelopt_source, tmp_path / "there", dialect=dialect)
    assert_same_tensors(cache_tensors(tmp_path / "there"), scales_named("{0}_scale", shape))
    assert (report.kv_cache, report.kv_cache_scales) == ("fp8", "from the source")
    assert moeconv.verify(tmp_path / "there", source=modelopt_source).sound
    moeconv.convert(tmp_path / "there", tmp_path / "back", dialect="modelopt")
    assert_same_tensors(load(tmp_path / "back"), load(modelopt_source))
    assert quantization_config(tmp_path / "back") == quantization_config(modelopt_source)


def test_quantize_carries_them_through_packing_too(modelopt_source, tmp_path):
    moeconv.quantize(modelopt_source, tmp_path / "packed", format="nvfp4", packed=True, kernel="cutlass", arch="sm100")
    assert moeconv.inspect(tmp_path / "packed").kv_cache == "fp8"
    moeconv.unpack(tmp_path / "packed", tmp_path / "out")
    assert_same_tensors(cache_tensors(tmp_path / "out"), scales_named(ON_PROJECTIONS))
    assert quantization_config(tmp_path / "out")["kv_cache_scheme"] == MODELOPT_FP8


def test_dropping_the_cache(modelopt_source, tmp_path):
    moeconv.convert(modelopt_source, tmp_path / "asked", dialect="modelopt", kv_cache="bf16")
    assert not cache_tensors(tmp_path / "asked") and moeconv.inspect(tmp_path / "asked").kv_cache is None
    report = moeconv.dequantize(modelopt_source, tmp_path / "decoded")
    assert not cache_tensors(tmp_path / "decoded") and "KV cache and its scales are dropped" in " ".join(
        report.warnings
    )


def test_one_undeclared_scale_for_both_becomes_two(converted, tmp_path):
    old = {f"{module}.kv_scale": torch.tensor(0.5).bfloat16() for module in ATTENTION}
    others = {f"{ATTENTION[0]}.q_scale": torch.tensor(0.5), f"{ATTENTION[0]}.k_zero_point": torch.zeros(1)}
    source = with_cache(converted("fp8-block", dialect="native"), tmp_path / "in", old | others)
    report = moeconv.convert(source, tmp_path / "out", dialect="compressed-tensors")
    expected = {name: torch.tensor([0.5]).bfloat16() for name in scales_named("{0}_scale")}
    assert_same_tensors(cache_tensors(tmp_path / "out"), expected)
    assert "declares none" in " ".join(report.warnings) and "self_attn.q_scale" in " ".join(report.warnings)


def test_an_nvfp4_cache_stays_one_or_is_named(converted, tmp_path):
    scheme = MODELOPT_FP8 | {"num_bits": 4, "group_size": 16}
    source = with_cache(converted("nvfp4"), tmp_path / "in", scales_named(ON_PROJECTIONS), kv_cache_scheme=scheme)
    moeconv.convert(source, tmp_path / "same", dialect="modelopt")
    assert quantization_config(tmp_path / "same")["kv_cache_scheme"] == scheme
    assert read_json(tmp_path / "same", "hf_quant_config.json")["quantization"]["kv_cache_quant_algo"] == "NVFP4"

    dropped = moeconv.convert(source, tmp_path / "other", dialect="compressed-tensors")
    assert dropped.kv_cache is None and not cache_tensors(tmp_path / "other")
    assert "is in nvfp4" in " ".join(dropped.warnings) and "--dialect modelopt or" in " ".join(dropped.warnings)
    moeconv.convert(source, tmp_path / "fp8", dialect="compressed-tensors", kv_cache="fp8")
    assert_same_tensors(cache_tensors(tmp_path / "fp8"), scales_named("{0}_scale", (1,)))


def test_scales_per_head_stay_so_or_are_named(converted, tmp_path):
    scales, scheme = scales_named("{0}_scale", (4, 1, 1)), COMPRESSED_FP8 | {"strategy": "attn_head"}
    source = with_cache(
        converted("nvfp4", dialect="compressed-tensors"), tmp_path / "in", scales, kv_cache_scheme=scheme
    )
    moeconv.convert(source, tmp_path / "same", dialect="compressed-tensors")
    assert_same_tensors(cache_tensors(tmp_path / "same"), scales)
    assert quantization_config(tmp_path / "same")["kv_cache_scheme"] == scheme
    for kv_cache in (None, "fp8"):
        report = moeconv.convert(source, tmp_path / str(kv_cache), dialect="modelopt", kv_cache=kv_cache)
        assert report.kv_cache == kv_cache and not cache_tensors(report.output)
        assert "fp8 per head" in " ".join(report.warnings)


@pytest.mark.parametrize(
    ("name", "engine", "spelling"),
    [
        ("granitemoe", None, "{0}_scale"),  # SGLang raises on ModelOpt's own names
        ("granitemoe", "vllm", ON_PROJECTIONS),
        ("deepseek_v3", None, "{0}_scale"),  # SGLang would misapply them
        ("olmoe", None, None),  # SGLang raises on any
        ("olmoe", "vllm", ON_PROJECTIONS),
    ],
)
def test_the_scales_get_names_that_the_family_loads_with(converted, name, engine, spelling, tmp_path):
    plain = converted("nvfp4", name, dialect="compressed-tensors")
    source = with_cache(plain, tmp_path / "in", scales_named("{0}_scale"), kv_cache_scheme=COMPRESSED_FP8)
    report = moeconv.convert(source, tmp_path / "out", dialect="modelopt", engine=engine)
    assert_same_tensors(cache_tensors(tmp_path / "out"), scales_named(spelling) if spelling else {})
    assert report.kv_cache == "fp8"
    assert ("With --engine vllm, they are stored" in " ".join(report.warnings)) == (spelling is None)
    assert ("sglang" in report.serve) == (engine is None)


def test_a_method_without_room_for_scales(modelopt_source, tmp_path):
    report = moeconv.quantize(modelopt_source, tmp_path, format="mxfp4", dialect="native", device="cpu")
    assert report.kv_cache == "fp8" and not cache_tensors(tmp_path)
    assert "mxfp4 method takes none" in " ".join(report.warnings)


def test_a_faulty_scale_is_not_carried(converted, tmp_path):
    scales = scales_named(ON_PROJECTIONS) | {f"{ATTENTION[1]}.v_proj.v_scale": torch.tensor(0.0)}
    source = with_cache(converted("nvfp4"), tmp_path / "in", scales, kv_cache_scheme=MODELOPT_FP8)
    with pytest.raises(MoeconvError, match=r"kv-scale-invalid.*--kv-cache bf16"):
        moeconv.convert(source, tmp_path / "out", dialect="compressed-tensors")


def test_a_declaration_that_an_engine_refuses_for_the_family(zoo, tmp_path):
    with pytest.raises(MoeconvError, match="vLLM refuses this model if the compressed-tensors dialect declares"):
        moeconv.quantize(zoo("qwen4_exp"), tmp_path, format="fp8-channel", kv_cache="fp8", dry_run=True)


def test_a_config_that_is_kept_gains_and_loses_the_declaration(published, tmp_path):
    source, _ = published("deepseek-v4")
    moeconv.convert(source, tmp_path / "with", dialect="native", kv_cache="fp8")
    kept = moeconv.convert(tmp_path / "with", tmp_path / "kept", dialect="native", dry_run=True)
    assert kept.kv_cache == "fp8" and flagged(kept) == {"vllm": "-cache-dtype fp8"}
    moeconv.convert(tmp_path / "with", tmp_path / "without", dialect="native", kv_cache="bf16")
    assert quantization_config(tmp_path / "with") == quantization_config(tmp_path / "without") | {
        "kv_cache_quant_algo": "FP8"
    }
    assert moeconv.inspect(tmp_path / "without").kv_cache is None


def test_quark_declares_the_outputs_of_two_projections(converted, tmp_path):
    plain = converted("mxfp4", dialect="compressed-tensors")
    source = with_cache(plain, tmp_path / "in", scales_named("{0}_scale", (1,)), kv_cache_scheme=COMPRESSED_FP8)
    report = moeconv.convert(source, tmp_path / "quark", dialect="quark")
    config = quantization_config(tmp_path / "quark")
    assert config["export"]["kv_cache_group"] == list(config["layer_quant_config"]) == ["*k_proj", "*v_proj"]
    assert config["layer_quant_config"]["*k_proj"]["output_tensors"]["dtype"] == "fp8_e4m3"
    assert_same_tensors(cache_tensors(tmp_path / "quark"), scales_named("{0}_proj.output_scale"))
    assert flagged(report).keys() == report.serve.keys() and moeconv.verify(tmp_path / "quark", source=source).sound

    moeconv.convert(tmp_path / "quark", tmp_path / "back", dialect="compressed-tensors")
    assert_same_tensors(load(tmp_path / "back"), load(source))
    assert quantization_config(tmp_path / "back") == quantization_config(source)
    moeconv.convert(tmp_path / "quark", tmp_path / "without", dialect="quark", kv_cache="bf16")
    assert moeconv.inspect(tmp_path / "without").kv_cache is None and not cache_tensors(tmp_path / "without")
