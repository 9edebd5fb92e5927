"""Everything that release 80e9963 offered is still offered. `surface.json` was made once, from that release."""

import copy
import json
import sys
import tomllib
from pathlib import Path

import pytest

import moeconv
from moeconv.cli import main
from moeconv.kernels.table import DENSE_KERNELS, KERNELS
from moeconv.models.dialects.registry import DIALECTS
from moeconv.numerics.formats import all_formats, target_formats
from moeconv.numerics.rounding import ROUNDINGS
from tests.support.commands import run
from tests.support.surface import breaks, describe_class, describe_command, describe_function

V1 = Path(__file__).parent / "stored/v1"
RELEASE = json.loads((V1 / "surface.json").read_text())
RECIPE_LINES = RELEASE.pop("recipe_lines")
FAMILY_LINES = RELEASE.pop("family_lines")


def classes_by_name():
    """Find the classes in the modules that the public names load, wherever they have moved."""
    for name in moeconv.__all__:
        getattr(moeconv, name)
    classes = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("moeconv."):
            for name, value in vars(module).items():
                if isinstance(value, type) and value.__module__ == module_name:
                    classes[name] = value
    return classes


@pytest.fixture(scope="module")
def today():
    classes = classes_by_name()
    kernels = [*KERNELS.values(), *DENSE_KERNELS.values()]
    (findings,) = Path(moeconv.__file__).parent.rglob("findings.toml")
    commands = {"moeconv": main, **main.commands}
    return {
        "exports": moeconv.__all__,
        "functions": {name: describe_function(getattr(moeconv, name)) for name in RELEASE["functions"]},
        "classes": {name: describe_class(classes[name]) for name in RELEASE["classes"]},
        "commands": {name: describe_command(command) for name, command in commands.items()},
        "finding_codes": list(tomllib.loads(findings.read_text())),
        "kernel_ids": [kernel.id for kernel in kernels],
        "layout_steps": [step.name for kernel in kernels for step in (*kernel.layout.weights, *kernel.layout.scales)],
        "formats": list(all_formats()),
        "target_formats": list(target_formats()),
        "dialects": list(DIALECTS),
        "roundings": list(ROUNDINGS),
        "presets": list(json.loads(run("recipes", "--json").stdout)),
    }


@pytest.mark.parametrize("part", RELEASE)
def test_nothing_is_gone_or_changed(today, part):
    assert breaks(RELEASE[part], today[part]) == []


def test_the_errors_keep_their_base_classes():
    assert issubclass(moeconv.GateError, moeconv.MoeconvError) and issubclass(moeconv.MoeconvError, Exception)


def plan_with_recipe(lines, folder):
    (folder / "recipe.toml").write_text("\n".join(lines))
    return moeconv.quantize(V1 / "source", folder / "out", recipe=folder / "recipe.toml", dry_run=True)


def inspect_with_family(line, folder):
    """The line goes in a second table, since its value need not fit the model."""
    (folder / "family.toml").write_text(f"version = 1\n[qwen3_moe]\n[other]\n{line}\n")
    return moeconv.inspect(V1 / "source", family=folder / "family.toml")


def test_every_recipe_key_is_read(tmp_path):
    report = plan_with_recipe(RECIPE_LINES, tmp_path)
    assert (report.format, report.dialect) == ("mxfp8", "modelopt")


@pytest.mark.parametrize("line", FAMILY_LINES)
def test_every_family_key_is_read(line, tmp_path):
    assert inspect_with_family(line, tmp_path).family == "qwen3_moe"


def test_a_key_that_is_gone_would_be_caught(tmp_path):
    with pytest.raises(moeconv.MoeconvError, match="gone"):
        plan_with_recipe([*RECIPE_LINES, "gone = 1"], tmp_path)
    with pytest.raises(moeconv.MoeconvError, match="gone"):
        inspect_with_family("gone = 1", tmp_path)


def test_planted_removals_are_caught(monkeypatch):
    monkeypatch.delattr(moeconv.Report, "to_dict")
    assert breaks(RELEASE["classes"]["Report"], describe_class(moeconv.Report)) == ["/to_dict() is gone"]

    verify = copy.copy(main.commands["verify"])
    verify.params = [parameter for parameter in verify.params if parameter.name != "tp"]
    assert breaks(RELEASE["commands"]["verify"], describe_command(verify)) == ["/--tp is gone"]

    assert breaks(RELEASE["kernel_ids"], [name for name in RELEASE["kernel_ids"] if name != "T5"]) == ["/T5 is gone"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda model, output=None, *, tp=1, more=0: None, []),
        (lambda model=".", output=None, *, tp=1: None, []),
        (lambda model, output=None: None, ["/tp is gone"]),
        (lambda model, output=None, *, tp=2: None, ["/tp/default was 1, and is 2"]),
        (lambda model, output=None, *, tp=1, more: None, ["/more is now required"]),
        (lambda model, more=0, output=None, *, tp=1: None, ["/output/position was 1, and is 2"]),
        (
            lambda model, *, output=None, tp=1: None,
            ["/output/kind was POSITIONAL_OR_KEYWORD, and is KEYWORD_ONLY", "/output/position is gone"],
        ),
    ],
)
def test_planted_changes_to_a_function_are_caught_and_additions_are_allowed(function, expected):
    old = describe_function(lambda model, output=None, *, tp=1: None)
    assert breaks(old, describe_function(function)) == expected
