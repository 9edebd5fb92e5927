"""An engine's rules are lines in the files of formats and families, and a missing line means unknown."""

import re
from pathlib import Path

import pytest

import moeconv
from moeconv.engines.registry import ENGINES
from moeconv.engines.rules import Verdict
from moeconv.models.dialects.scheme import schemes_of
from moeconv.models.families.registry import known_families
from moeconv.numerics.formats import all_formats
from tests.support.checkpoints import edited
from tests.support.commands import run

SCHEMES = [scheme for fmt in all_formats().values() for scheme in schemes_of(fmt)]


@pytest.fixture
def change_rule(monkeypatch):
    """Replaces vLLM's line in the default scheme of MXFP8."""

    def change(line):
        scheme = schemes_of(all_formats()["mxfp8"])[0]
        monkeypatch.setitem(scheme.engines, "vllm", line)
        monkeypatch.setattr("moeconv.engines.engine._scheme_rule", moeconv.engines.engine._scheme_rule.__wrapped__)

    return change


def cells(result, engine):
    return [cell for cell in result.compatibility if cell.engine == engine]


def test_every_line_is_valid_and_names_an_engine():
    for owner in (*SCHEMES, *known_families().values()):
        assert owner.engines.keys() <= ENGINES.keys()
    for engine in ENGINES.values():
        assert all(engine.judge(family, SCHEMES[:1]) in Verdict for family in known_families().values())
        for rule in map(engine.scheme_rule, SCHEMES):
            assert not rule.loads or ((rule.least_arch or rule.only_amd) and rule.share_multiple)


def test_a_format_without_a_line_is_unknown(qwen, converted, change_rule, tmp_path):
    folder = converted("mxfp8")
    assert moeconv.verify(folder, headers_only=True).unknown == []
    change_rule({})
    result = moeconv.verify(folder, headers_only=True)
    assert result.unknown == ["vllm"]
    assert not any(cell.loads or cell.known for cell in cells(result, "vllm"))
    report = moeconv.quantize(qwen, tmp_path, format="mxfp8", dry_run=True)
    assert any("does not know whether this output loads in vLLM." in warning for warning in report.warnings)


def test_gpus_and_ranks_without_a_rule_are_unknown(converted, change_rule):
    folder = converted("mxfp8")
    change_rule({"loads": True})
    unknown = [
        moeconv.verify(folder, engine="vllm", headers_only=True, **options).unknown
        for options in ({}, {"arch": "sm90"}, {"tp": 2})
    ]
    assert unknown == [[], ["vllm"], ["vllm"]]


@pytest.mark.parametrize("table", [None, '[novel_moe]\nextends = "qwen3_moe"'])
def test_a_family_without_a_line_is_unknown(converted, table, tmp_path):
    folder = edited(converted("mxfp8"), tmp_path / "model", config=lambda config: config.update(model_type="novel_moe"))
    flags = []
    if table:
        (tmp_path / "family.toml").write_text(table)
        flags = ["--family", tmp_path / "family.toml"]
    result = run("verify", folder, "--headers-only", *flags)
    assert result.exit_code == 0 and "engine-unknown" in result.stdout and "is sound" not in result.stdout


def test_a_users_family_can_state_its_rules(converted, tmp_path):
    folder = edited(converted("mxfp8"), tmp_path / "model", config=lambda config: config.update(model_type="novel_moe"))
    (tmp_path / "family.toml").write_text("[novel_moe]\nengines.vllm.loads = true\nengines.sglang.loads = false")
    result = moeconv.verify(folder, family=tmp_path / "family.toml", headers_only=True)
    assert (result.engines, result.unknown) == (["vllm"], [])
    assert all(cell.known and not cell.loads for cell in cells(result, "sglang"))


def test_only_the_engines_package_names_an_engine():
    package = Path(moeconv.__file__).parent
    allowed = ("engines/", "models/families/version_1.py")
    sources = [path for path in package.rglob("*.py") if not path.relative_to(package).as_posix().startswith(allowed)]
    assert [path.name for path in sources if re.search(r"""["'](vllm|sglang)["']""", path.read_text())] == []
