"""`trials.toml`, and the limits that show at load, against the real loaders."""

import pytest

import moeconv
from moeconv import schema
from moeconv.conversion.recipe import Recipe
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.engines.trials import TRIALS, trial_of
from moeconv.models.dialects.scheme import schemes_of
from moeconv.models.families.registry import known_families
from moeconv.models.model import open_model
from moeconv.numerics.formats import target_formats
from tests.engines.loaders.outputs import plan_in, write_hollow
from tests.engines.loaders.sources import write_source
from tests.engines.loaders.trials import run_trials

TRIED = [(engine, family) for engine, families in schema.read_toml(TRIALS).items() for family in families]
RECIPES = {
    "int4-g64": {"format": "int4-g64"},
    "int4-g128 whole": {"format": "int4-g128", "attention": "same", "shared_experts": "same"},
    "int4a8, too narrow for vLLM": {"format": "int4a8"},
    "int4 with a layer kept": {"format": "int4", "keep_last_layers": 1},
    "int8 with a layer kept": {"format": "int8", "keep_last_layers": 1},
    "int4 without the shared expert": {"format": "int4", "shared_experts": "bf16"},
    "int8 without the shared expert": {"format": "int8", "shared_experts": "bf16"},
    "int4 with int4-g128 attention": {"format": "int4", "attention": "int4-g128"},
    "int4 with fp8-channel attention": {"format": "int4", "attention": "fp8-channel"},
    "int8 with fp8-channel attention": {"format": "int8", "attention": "fp8-channel"},
    "fp8-channel with int4 attention": {"format": "fp8-channel", "attention": "int4"},
    "fp8-channel with int8 linears": {"format": "fp8-channel", "attention": "int8", "dense": "int8"},
    "fp8-channel with an int4 shared expert": {"format": "fp8-channel", "shared_experts": "int4"},
}


@pytest.mark.parametrize(("engine", "family"), TRIED)
def test_the_record_is_what_the_loader_does(loaders, zoo, engine, family, tmp_path):
    found = run_trials(loaders[engine], ENGINES[engine], zoo, known_families()[family], tmp_path)
    assert found and found == {name: trial_of(engine, family, name) for name in found}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("engine", DEFAULT_TARGETS)
def test_verify_predicts_the_loader_on_mixes_and_other_groups(loaders, zoo, engine, family, tmp_path):
    model = open_model(write_source(zoo, family, tmp_path / "source"))
    wrong = {}
    for name, keys in RECIPES.items():
        if "keep_last_layers" in keys and len(model.routed) == 1:
            continue
        plan = plan_in(schemes_of(target_formats()[keys["format"]])[0], model, Recipe(**keys))
        folder = write_hollow(plan, tmp_path / name)
        flags = plan.serve_flags[engine]
        result = moeconv.verify(folder, engine=engine, headers_only=True)
        faults = {finding.code for finding in result.findings if finding.severity == "fault"}
        if ENGINES[engine].no_fusion_flag in flags:
            faults.discard("shared-expert-fusion")
        verdict = loaders[engine].verdict(folder, flags)
        print(f"{family} | {engine} | {name} | {sorted(faults)} | {verdict[:200]}")
        if not result.unknown and verdict.startswith("ok") == bool(faults):
            wrong[name] = verdict
    assert not wrong


def test_sglang_takes_int8_experts_only_with_the_printed_flags(loaders, converted):
    assert loaders["sglang"].verdict(converted("int8", "qwen3_moe")).startswith("FAIL")
    assert loaders["sglang"].verdict(converted("int8", "qwen3_moe"), ["--quantization", "w8a8_int8"]) == "ok"
