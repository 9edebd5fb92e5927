"""Our output through vLLM's and SGLang's own loaders. test_families.py has every family's rules."""

import shlex
from contextlib import suppress

import pytest

import moeconv
from moeconv.engines.registry import ENGINES as ALL_ENGINES
from tests.support.checkpoints import EXPERT, edited, read_json
from tests.support.families import SETTINGS
from tests.support.static_fp8 import make_static
from tests.support.weights import FORMATS

ENGINES = ("vllm", "sglang")
RECIPES = {
    "whole mxfp8": 'format = "mxfp8"\nshared_experts = "same"\nattention = "same"\ndense = "same"',
    "whole fp8-block": 'format = "fp8-block"\nshared_experts = "same"\nattention = "same"\ndense = "same"',
    **{f"{fmt} first layer kept": f'format = "{fmt}"\nkeep_first_layers = 1' for fmt in FORMATS},
    **{
        f"{main} with {other} {part} in {dialect}": f'format = "{main}"\ndialect = "{dialect}"\n{text.format(other)}'
        for dialect in ("modelopt", "compressed-tensors")
        for main in ("nvfp4", "nvfp4a16", "mxfp4", "mxfp8")
        for other in ("mxfp8", "fp8-block", "fp8", "nvfp4a16")
        for part, text in {
            "attention": 'attention = "{}"',
            "experts": '[[overrides]]\npattern = "*.layers.0.mlp.experts"\nformat = "{}"',
        }.items()
        if main != other
    },
}


def failures(loaders, engine, folders):
    """Load each output that moeconv says this engine serves. Returns the unexpected verdicts, by label."""
    unexpected = {}
    for label, folder in folders.items():
        if command := read_json(folder, "moeconv-report.json")["serve"].get(engine):
            _, *flags = shlex.split(command.removeprefix(ALL_ENGINES[engine].serve_prefix))
            verdict = loaders[engine].verdict(folder, flags)
            print(f"{engine:7}{label}: {verdict[:230]}")
            if not verdict.startswith("ok"):
                unexpected[label] = verdict
    return unexpected


@pytest.mark.parametrize("engine", ENGINES)
def test_every_format_as_it_is_written(loaders, converted, engine):
    formats = [fmt for fmt in FORMATS if (engine, fmt) != ("vllm", "int4a8")]  # these experts are too narrow for that
    assert not failures(loaders, engine, {fmt: converted(fmt, "qwen3_moe", engine=engine) for fmt in formats})


@pytest.mark.parametrize("engine", ENGINES)
def test_calibrated_output(loaders, speaking, texts, engine, tmp_path):
    cases = {f"{name} fp8-static": (name, {"format": "fp8"}) for name in SETTINGS if name != "gpt_oss"}
    cases |= {
        f"qwen3_moe fp8-static {dialect}": ("qwen3_moe", {"format": "fp8", "dialect": dialect})
        for dialect in ("native", "compressed-tensors")
    }
    cases["nemotron_h preset"] = "nemotron_h", {"recipe": "nemotron-fp8"}
    cases["qwen3_moe whole nvfp4"] = "qwen3_moe", {"recipe": "qwen3-mxfp8", "format": "nvfp4"}
    cases["qwen3_moe 6.5 bits"] = "qwen3_moe", {"format": "nvfp4", "target_bits": 6.5}
    folders = {label: tmp_path / label for label in cases}
    for label, (name, options) in cases.items():
        moeconv.quantize(speaking(name), folders[label], calibration=texts[0], samples=2, sequence_length=16, **options)
    assert not failures(loaders, engine, folders)


@pytest.mark.parametrize("engine", ENGINES)
def test_recipes(loaders, family, engine, tmp_path):
    folders = {}
    for name, text in RECIPES.items():
        (tmp_path / "recipe.toml").write_text(text)
        for model in ["qwen3_moe", *(["deepseek_v3", "qwen2_moe", "glm4_moe"] if "whole" in name else [])]:
            with suppress(moeconv.MoeconvError):  # refused, so nothing is promised
                output = tmp_path / f"{model} {name}"
                moeconv.quantize(family(model)[0], output, recipe=tmp_path / "recipe.toml", engine=engine)
                folders[output.name] = output
    assert len(folders) > 20
    assert not failures(loaders, engine, folders)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_loaders_refuse_what_they_should(loaders, converted, engine, tmp_path):
    moeconv.convert(make_static(converted("fp8"), tmp_path / "static"), tmp_path / "ct", dialect="compressed-tensors")
    broken = [
        edited(tmp_path / "ct", tmp_path / "a", lambda tensors: tensors.pop(f"{EXPERT}.down_proj.input_scale")),
        edited(tmp_path / "ct", tmp_path / "b", lambda tensors: tensors[f"{EXPERT}.up_proj.input_scale"].mul_(2)),
        converted("mxfp8", kernel="cutile", arch="sm90", packed=True),
    ]
    assert [loaders[engine].verdict(folder).split()[0] for folder in broken] == ["FAIL"] * 3
