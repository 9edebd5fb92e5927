"""Puts each part of a family through the real loaders, in every format that has a `trial`.

    python -m tests.engines.loaders.trials ZOO [FAMILY ...] [--engine E] [--write]

It prints each verdict. With --write it replaces those families' tables in moeconv/engines/trials.toml.
A family takes about 15 seconds.
"""

import argparse
import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from moeconv import MoeconvError, schema
from moeconv.conversion.recipe import Recipe
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.engines.rules import Verdict
from moeconv.engines.trials import TRIALS, Trial
from moeconv.engines.uses import uses_in
from moeconv.models.dialects.scheme import schemes_of
from moeconv.models.families.registry import known_families
from moeconv.models.model import open_model
from moeconv.numerics.formats import target_formats
from tests.engines.loaders.engine_load import Loader
from tests.engines.loaders.outputs import plan_in, write_hollow
from tests.engines.loaders.sources import CHANGES, NAMES, Changes, write_source
from tests.support.zoo import zoo_in

LINEARS = ("shared_experts", "dense", "attention")
_HEADING = """\
# What the loaders of vLLM and SGLang did with a tiny model of each family, part by part, on a CPU at TP 1.
# A part that is in neither list is unknown. `python -m tests.engines.loaders.trials` writes this file.
"""


def schemes_to_try(engine, family):
    """By the trial's name. The family's own rules have decided the other schemes already."""
    schemes = [scheme for fmt in target_formats().values() for scheme in schemes_of(fmt)]
    return {
        scheme.format_name: scheme
        for scheme in schemes
        if engine.scheme_rule(scheme).trial == scheme.format_name and engine.judge(family, [scheme]) is Verdict.LOADS
    }


def run_trials(loader, engine, zoo, family, scratch):
    """By the trial's name."""
    schemes = schemes_to_try(engine, family)
    names = [name for name in NAMES if name.partition("-")[0] == family.name]
    names = [name for name in names if engine.name in (CHANGES.get(name, Changes()).engines or DEFAULT_TARGETS)]
    if not schemes or not names:
        return {}
    model = open_model(write_source(zoo, names[0], scratch / f"source for {engine.name}"))
    return {name: _run_trial(loader, engine, model, scheme, scratch) for name, scheme in schemes.items()}


def _run_trial(loader, engine, model, scheme, scratch):
    def attempt(linears):
        formats = {part: "same" if part in linears else "bf16" for part in LINEARS}
        what = " ".join(["experts", *linears])
        folder = scratch / f"{engine.name} {scheme.format_name} {what}"  # SGLang remembers a config by its path
        try:
            plan = plan_in(scheme, model, Recipe(format=scheme.format_name, **formats))
            verdict = loader.verdict(write_hollow(plan, folder), [*plan.serve_flags[engine.name], "--any-width"])
            shutil.rmtree(folder)
        except MoeconvError as error:  # the tiny model has a width that the format cannot hold
            verdict = f"UNJUDGED {error}"
        print(f"{model.family.name} | {engine.name} | {scheme.format_name} | {what} | {verdict[:300]}", flush=True)
        return verdict.split()[0]

    verdicts = {"experts": attempt([])}
    present = {use.part for use in uses_in(model, lambda name: scheme)}
    linears = [part for part in LINEARS if part in present]
    if verdicts["experts"] == "ok" and linears:
        together = attempt(linears)
        is_settled = together == "ok" or len(linears) == 1
        verdicts |= {part: together if is_settled else attempt([part]) for part in linears}
    return Trial(
        loads=tuple(part for part, verdict in verdicts.items() if verdict == "ok"),
        refuses=tuple(part for part, verdict in verdicts.items() if verdict == "FAIL"),
    )


def render(tables):
    lines = [_HEADING]
    for engine in DEFAULT_TARGETS:
        for family, trials in sorted(tables.get(engine, {}).items()):
            lines.append(f"[{engine}.{family}]")
            for name, trial in trials.items():
                lines += [f"{name}.{key} = {json.dumps(parts)}" for key, parts in trial.items() if parts]
            lines.append("")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser("python -m tests.engines.loaders.trials", description=__doc__)
    parser.add_argument("zoo", type=Path, help="the folder in which the tiny models are made and kept")
    parser.add_argument("families", nargs="*", help="by default all of them")
    parser.add_argument("--engine", choices=DEFAULT_TARGETS, help="by default both")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_intermixed_args()
    for engine in [options.engine] if options.engine else DEFAULT_TARGETS:
        with closing(Loader(engine)) as loader:
            for name in options.families or known_families():
                with tempfile.TemporaryDirectory() as scratch:
                    family = known_families()[name]
                    trials = run_trials(loader, ENGINES[engine], zoo_in(options.zoo), family, Path(scratch))
                if options.write and trials:
                    tables = schema.read_toml(TRIALS)
                    tables.setdefault(engine, {})[name] = {key: vars(trial) for key, trial in trials.items()}
                    TRIALS.write_text(render(tables))


if __name__ == "__main__":
    main()
