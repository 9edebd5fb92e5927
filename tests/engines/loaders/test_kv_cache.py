"""The rules of `moeconv/engines/kv_cache.toml` against the real loaders, on what `--kv-cache fp8` plans to write."""

from dataclasses import replace
from unittest import mock

import pytest

from moeconv.conversion.planning.kv_cache import with_kv_cache
from moeconv.engines.kv_cache import cache_rules
from moeconv.engines.obstacles import verdict_on_experts
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.engines.rules import Verdict
from moeconv.models.dialects.kv_cache import CACHE_FORMS
from moeconv.models.kv_cache import cached_attention
from moeconv.models.model import open_model
from tests.engines.loaders.outputs import plan_in, recipes, write_hollow
from tests.engines.loaders.sources import CHANGES, NAMES, Changes, write_source


def observed_fate(verdict):
    if verdict.startswith("ok"):
        return "loads"
    return "ignores" if verdict.startswith("FAIL not consumed") else "fails"


def one_plan_per_dialect(model, engine):
    """In a scheme that the engine loads, and under a method that has room for scales."""
    plans = {}
    for scheme, recipe in recipes(model.family).items():
        has_room = scheme.config.get("quant_method") not in CACHE_FORMS[scheme.dialect].methods_without_scales
        is_refused = cache_rules(engine.name).refuses_cache(model.family.name, scheme.dialect, "fp8")
        verdicts = [engine.judge(model.family, [scheme]), verdict_on_experts(engine, model.family, scheme)]
        loads = Verdict.worst(verdicts) is Verdict.LOADS
        if scheme.dialect not in plans and has_room and loads and not is_refused:
            plans[scheme.dialect] = plan_in(scheme, model, replace(recipe, dialect=scheme.dialect))
    return plans


@pytest.mark.parametrize("name", NAMES)
def test_a_declared_cache_loads_and_its_scales_fare_as_the_rules_say(loaders, zoo, name, tmp_path):
    model = open_model(write_source(zoo, name, tmp_path / "source"))
    wrong = {}
    for engine in CHANGES.get(name, Changes()).engines or DEFAULT_TARGETS:
        for dialect, plan in one_plan_per_dialect(model, ENGINES[engine]).items():
            folder, flags = tmp_path / engine / dialect, plan.serve_flags[engine]
            declared = write_hollow(with_kv_cache(plan, "fp8", engine, None), folder / "declared")
            if not (verdict := loaders[engine].verdict(declared, flags)).startswith("ok"):
                wrong[engine, dialect, "no scales"] = verdict

            expected = cache_rules(engine).fate(model.family.name, dialect, CACHE_FORMS[dialect].spelling, False)
            if expected == "unknown" or not cached_attention(model):
                continue
            with mock.patch("moeconv.engines.kv_cache.CacheRules.fate", return_value="loads"):  # forces the usual names
                measured = write_hollow(with_kv_cache(plan, "fp8", engine, None, measure=True), folder / "measured")
            verdict = loaders[engine].verdict(measured, flags)
            print(f"{name} | {engine} | {dialect} | {expected} | {verdict[:200]}")
            if observed_fate(verdict) != expected:
                wrong[engine, dialect, expected] = verdict
    assert not wrong
