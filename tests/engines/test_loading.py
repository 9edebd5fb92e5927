"""Our output through vLLM's and SGLang's own loaders. With `-s`, it prints the verdicts behind docs/models.md."""

from contextlib import suppress

import pytest

import moeconv
from moeconv.dialects.spelling import spellings_of
from tests.engines.engine_load import verdicts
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


def judge(engine, folders):
    """Verdicts by name, for the outputs that moeconv says this engine serves."""
    promised = {
        name: each for name, each in folders.items() if engine in read_json(each, "moeconv-report.json")["serve"]
    }
    found = dict(zip(promised, verdicts(engine, list(promised.values())), strict=True))
    for name, verdict in found.items():
        print(f"{engine:7}{name}: {verdict[:230]}")
    return found


def failures(found):
    return {name: verdict for name, verdict in found.items() if verdict != "ok"}


@pytest.mark.parametrize("engine", ENGINES)
def test_every_family_in_every_default_format(converted, engine):
    folders = {
        f"{name} {fmt}": converted(fmt, name, engine=engine if fmt == "mxfp4" else None)
        for name in SETTINGS
        for fmt in (["mxfp4"] if name == "gpt_oss" else FORMATS)
    }
    assert not failures(judge(engine, folders))


@pytest.mark.parametrize("engine", ENGINES)
def test_every_dialect(converted, engine, tmp_path):
    folders = {
        f"{name} {each.dialect}": converted(name, dialect=each.dialect, engine=engine)
        for name, fmt in FORMATS.items()
        for each in spellings_of(fmt)
        if engine in each.engines
    }
    static = make_static(converted("fp8"), tmp_path / "static")
    for dialect in ("native", "modelopt", "compressed-tensors"):
        moeconv.convert(static, folder := tmp_path / dialect, dialect=dialect)
        folders[f"fp8-static {dialect}"] = folder
    assert not failures(judge(engine, folders))


@pytest.mark.parametrize("engine", ENGINES)
def test_recipes(family, engine, tmp_path):
    folders = {}
    for name, text in RECIPES.items():
        (tmp_path / "recipe.toml").write_text(text)
        for model in ["qwen3_moe", *(["deepseek_v3", "qwen2_moe", "glm4_moe"] if "whole" in name else [])]:
            with suppress(moeconv.MoeconvError):  # refused, so nothing is promised
                output = tmp_path / f"{model} {name}"
                moeconv.quantize(family(model)[0], output, recipe=tmp_path / "recipe.toml", engine=engine)
                folders[output.name] = output
    assert len(folders) > 20
    assert not failures(judge(engine, folders))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_loaders_refuse_what_they_should(converted, engine, tmp_path):
    moeconv.convert(make_static(converted("fp8"), tmp_path / "static"), tmp_path / "ct", dialect="compressed-tensors")
    broken = [
        edited(tmp_path / "ct", tmp_path / "a", lambda tensors: tensors.pop(f"{EXPERT}.down_proj.input_scale")),
        edited(tmp_path / "ct", tmp_path / "b", lambda tensors: tensors[f"{EXPERT}.up_proj.input_scale"].mul_(2)),
        converted("mxfp8", kernel="cutile", arch="sm90", packed=True),
    ]
    assert [verdict.split()[0] for verdict in verdicts(engine, broken)] == ["FAIL"] * 3
