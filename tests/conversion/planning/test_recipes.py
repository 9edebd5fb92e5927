import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.conversion.recipe import load_recipe, presets
from tests.support.checkpoints import decode, load, make_qwen, quantization_config
from tests.support.weights import relative_error


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.toml").write_bytes(text.encode())
        return tmp_path / "recipe.toml"

    return write


def quantized_modules(folder):
    return {name.rpartition(".")[0] for name in load(folder) if "weight_scale" in name}


def test_the_presets_load():
    assert set(presets()) >= {"qwen3-mxfp8", "deepseek-nvfp4", "gpt-oss-mxfp4", "rl-rollout"}


@pytest.mark.parametrize("fmt", ["mxfp8", "fp8-block"])
def test_a_whole_model_keeps_routers_embeddings_and_norms(family, converted, fmt):
    source = load(family("deepseek_v3")[0])
    folder = converted(fmt, "deepseek_v3", recipe="qwen3-mxfp8")
    assert quantized_modules(folder) == {name.removesuffix(".weight") for name in source if "proj" in name}
    assert quantization_config(folder)["ignored_layers"] == ["lm_head", "model.layers.1.mlp.gate"]
    output = load(folder)
    for module in quantized_modules(folder):
        assert relative_error(decode(output, module), source[f"{module}.weight"]) < 0.03


def test_end_layers_stay_in_bf16(tmp_path):
    moeconv.quantize(make_qwen(tmp_path / "in", layers=4), tmp_path / "out", recipe="rl-rollout")
    assert {module.split(".")[2] for module in quantized_modules(tmp_path / "out")} == {"1", "2"}
    skipped = set(quantization_config(tmp_path / "out")["ignored_layers"])
    assert {"model.layers.3.mlp.experts", "model.layers.0.mlp.experts.3.down_proj"} <= skipped


def test_mixed_formats_are_declared_by_module(qwen, recipe, tmp_path):
    path = recipe('format = "nvfp4"\n[[overrides]]\npattern = "*.layers.0.mlp"\nformat = "mxfp8"')
    report = moeconv.quantize(qwen, tmp_path / "out", recipe=path)
    assert [layer.format for layer in report.layers] == ["mxfp8", "nvfp4"]
    layers = quantization_config(tmp_path / "out")["quantized_layers"]
    assert [layers[f"model.layers.{index}.mlp.experts"]["quant_algo"] for index in (0, 1)] == ["MXFP8", "NVFP4"]
    assert moeconv.dequantize(tmp_path / "out", tmp_path / "bf16").source.formats == ["mxfp8", "nvfp4"]


def test_a_recipe_as_people_type_it(recipe):
    typed = load_recipe(recipe('\ufeffFormat = " NVFP4 "\r\n\r\nKeep-First-Layers = 1\r\nattention = "BF16"\r\n'))
    assert typed.settings() == {"version": 1, "format": "nvfp4", "keep_first_layers": 1, "attention": "bf16"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('atention = "same"', "the key 'atention' is unknown. Did you mean attention"),
        ('dense = "int3"', "dense 'int3' is unknown"),
        ('keep_first_layers = "one"', "keep_first_layers must be a whole number"),
        ("keep_first_layers = 2", "keep_first_layers leaves nothing"),
        ("version = 2", "version 2"),
        ('version = "1"', "without quotes"),
        ("= nonsense", "not TOML"),
        ('[[overrides]]\npattern = "*.nothing"\nformat = "bf16"', r"overrides\[0\].pattern '\*.nothing' matches no"),
        ('[[overrides]]\npattern = "*.mlp.gate"\nformat = "mxfp8"', "routers, embeddings and norms always stay"),
        ('[[overrides]]\npattern = "*.q_proj"\nformat = "mxfp8"', "engines fuse these"),
        ('[[overrides]]\npattern = "*.experts.1"\nformat = "bf16"', "engines fuse these"),
        ('dialect = "native"\nattention = "fp8-block"', "attention: No engine loads mxfp8 with fp8-block"),
        ('attention = "nvfp4"', "attention: .*input scales"),
    ],
)
def test_errors_point_to_the_entry(qwen, recipe, text, message, tmp_path):
    with pytest.raises(MoeconvError, match=f"recipe.toml.*{message}"):
        moeconv.quantize(qwen, tmp_path / "out", recipe=recipe(f'format = "mxfp8"\n{text}'))


@pytest.mark.parametrize(
    ("fmt", "options", "message"),
    [
        ("mxfp8", {"dialect": "compressed-tensors", "engine": "sglang"}, "SGLang does not load.*Use --dialect native"),
        ("fp8-block", {"dialect": "modelopt"}, "No engine loads.*Use --dialect native"),
        ("nvfp4", {"dialect": "native"}, "Use --dialect modelopt"),
        ("fp8", {"engine": "trtllm"}, "TensorRT-LLM does not load"),
    ],
)
def test_pairs_that_do_not_load_are_refused(qwen, fmt, options, message, tmp_path):
    with pytest.raises(MoeconvError, match=message):
        moeconv.quantize(qwen, tmp_path, format=fmt, **options)


def test_an_engine_picks_the_scheme_that_it_loads(converted):
    name = "model.layers.0.mlp.experts.0.up_proj"
    assert f"{name}.weight" in load(converted("mxfp4", engine="sglang"))
    assert f"{name}.weight_packed" in load(converted("mxfp4", engine="vllm"))
    assert quantization_config(converted("mxfp4", engine="trtllm"))["quant_method"] == "mxfp4"
