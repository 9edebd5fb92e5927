"""Each family's engine rules against the real loaders. With `-s`, it prints every verdict."""

import shutil

import pytest

import moeconv
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import Recipe
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.engines.rules import Verdict
from moeconv.models.families.registry import known_families
from moeconv.models.model import open_model
from tests.engines.loaders.outputs import plan_in, recipes, title, write_hollow
from tests.engines.loaders.sources import CHANGES, NAMES, Changes, source_release, write_source
from tests.support.zoo import HIDDEN, WIDTH

# The others fuse only with 256 experts.
ALWAYS_FUSING = [
    name
    for name, family in known_families().items()
    if (rule := ENGINES["sglang"].family_rule(family)).loads and rule.fuses_shared_expert_if == {}
]
DENSE_MLPS = {
    "inkling_mm_model": {"w13_dn.weight": (2 * WIDTH, HIDDEN), "w2_md.weight": (HIDDEN, WIDTH), "global_scale": (1,)},
    "muse_spark": {
        "gate_proj.weight": (WIDTH, HIDDEN),
        "up_proj.weight": (WIDTH, HIDDEN),
        "down_proj.weight": (HIDDEN, WIDTH),
    },
}


@pytest.fixture
def model(zoo, name, tmp_path):
    yield open_model(write_source(zoo, name, tmp_path / "source"))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("engine", DEFAULT_TARGETS)
def test_every_family_with_a_verdict_has_a_source(engine):
    judged = {name for name, family in known_families().items() if "loads" in family.engines[engine]}
    assert judged <= {name.partition("-")[0] for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_the_rules_say_what_the_loaders_do(loaders, name, model, tmp_path):
    assert model.family.name == name.partition("-")[0]
    changes = CHANGES.get(name, Changes())
    checked = [Verdict.LOADS] if changes.loads_more else [Verdict.LOADS, Verdict.REFUSES]
    wrong = {}

    def expect(engine, what, folder, loads, flags=()):
        verdict = loaders[engine.name].verdict(folder, flags)
        print(f"{name} | {engine.name} | {what} | {verdict[:400]}")
        if verdict.startswith("ok") != loads:
            wrong[engine.name, what] = verdict
        return verdict

    for engine in (ENGINES[key] for key in changes.engines or DEFAULT_TARGETS):
        rule = engine.family_rule(model.family)
        # The control. Where it fails, the rule must admit that, and say why.
        verdict = expect(engine, "source", model.folder, bool(rule.loads))
        assert rule.loads or rule.reason
        if not verdict.startswith("ok"):
            continue
        if rule.through_transformers != ("through transformers" in verdict):
            wrong[engine.name, "class"] = verdict

        for scheme, recipe in recipes(model.family).items():
            promise = engine.judge(model.family, [scheme])
            scheme_rule = engine.scheme_rule(scheme)
            if promise in checked and scheme_rule.loads and not scheme_rule.trial:  # test_trials.py has the others
                plan = plan_in(scheme, model, recipe)
                folder = write_hollow(plan, tmp_path / engine.name / title(scheme))
                expect(engine, title(scheme), folder, promise is Verdict.LOADS, plan.serve_flags[engine.name])
    assert not wrong


@pytest.mark.parametrize("name", DENSE_MLPS)
def test_a_familys_own_stacks_load_beside_dense_and_unquantized_layers(loaders, zoo, name, tmp_path):
    release = source_release(zoo, name)
    release.text_config["mlp_layer_types"][0] = "dense"
    block = release.matching(r"\.layers\.0\.mlp\.experts\.")[0].partition(".experts.")[0]
    release.drop(rf"^{block}\.")
    for tensor, shape in DENSE_MLPS[name].items():
        release.add(f"{block}.{tensor}", *shape)
    if name == "inkling_mm_model":
        release.text_config["dense_mlp_idx"] = 1
    model = open_model(release.save(tmp_path / "source"))
    plan = plan_quantization(model, Recipe(format="nvfp4", keep_first_layers=2))
    folder = write_hollow(plan, tmp_path / "output")
    assert [loaders[engine].verdict(folder) for engine in DEFAULT_TARGETS] == ["ok", "ok"]


@pytest.mark.parametrize("name", ALWAYS_FUSING)
@pytest.mark.parametrize("fmt", ["fp8-block", "nvfp4", "mxfp4"])
def test_verify_knows_when_sglang_fuses_an_unquantized_shared_expert(loaders, model, fmt, tmp_path):
    plan = plan_quantization(model, Recipe(format=fmt, engine="sglang", shared_experts="bf16"))
    folder = write_hollow(plan, tmp_path / "output")
    loads = loaders["sglang"].verdict(folder) == "ok"
    findings = moeconv.verify(folder, engine="sglang", headers_only=True).findings
    assert any(finding.code == "shared-expert-fusion" for finding in findings) != loads
    assert loads or loaders["sglang"].verdict(folder, plan.serve_flags["sglang"]) == "ok"
