"""What a family's rules change in an output and in a verdict. tests/engines/loaders holds the rules to the engines."""

import json

import pytest

import moeconv
from moeconv import MoeconvError, schema
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import Recipe
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.models.dialects.skip_list import skip_list
from moeconv.models.families.registry import KNOWN, known_families
from moeconv.models.model import open_model
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate
from tests.engines.loaders.outputs import write_hollow
from tests.support import releases
from tests.support.checkpoints import read_json


def plan(folder, fmt, **keys):
    return plan_quantization(open_model(folder), Recipe(format=fmt, **keys))


def faults(folder, engine):
    findings = moeconv.verify(folder, engine=engine, headers_only=True).findings
    return {finding.code for finding in findings if finding.severity == "fault"}


def change_skip_list(folder, change):
    config = read_json(folder)
    for key in config["quantization_config"].keys() & {"ignore", "ignored_layers", "modules_to_not_convert"}:
        config["quantization_config"][key] = change(config["quantization_config"][key])
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").unlink(missing_ok=True)


@pytest.mark.parametrize("engine", DEFAULT_TARGETS)
def test_each_family_has_its_own_verdict_or_says_why_not(engine):
    for name, family in known_families().items():
        assert engine in schema.read_toml(KNOWN / f"{name}.toml")["engines"], f"{name} would inherit a claim"
        rule = ENGINES[engine].family_rule(family)
        assert rule.loads or rule.reason, name


@pytest.mark.parametrize(
    ("name", "fmt", "own_prefix"), [("glm4v_moe", "nvfp4", "language_model."), ("kimi_k25", "mxfp8", "model.")]
)
def test_the_skip_list_has_the_engines_own_names(zoo, name, fmt, own_prefix, tmp_path):
    folder = write_hollow(plan(zoo(name), fmt), tmp_path / "output")
    assert faults(folder, "sglang") == faults(folder, "vllm") == set()
    change_skip_list(folder, lambda entries: [entry for entry in entries if not entry.startswith(own_prefix)])
    assert (faults(folder, "sglang"), faults(folder, "vllm")) == ({"not-skipped"}, set())


def test_a_layer_that_is_kept_is_skipped_under_the_engines_own_name(zoo, tmp_path):
    folder = write_hollow(plan(zoo("deepseek_v4"), "nvfp4a16", keep_first_layers=1), tmp_path / "output")
    assert faults(folder, "sglang") == set()
    change_skip_list(folder, lambda entries: [entry for entry in entries if ".mlp.experts" not in entry])
    assert faults(folder, "sglang") == {"experts-not-quantized"}


def test_ling_may_skip_by_last_names_in_vllm(zoo, tmp_path):
    folder = write_hollow(plan(zoo("bailing_hybrid"), "fp8-block"), tmp_path / "output")

    def without_b_proj(entries):
        return [entry for entry in entries if not entry.endswith(".b_proj")]

    change_skip_list(folder, without_b_proj)
    assert faults(folder, "vllm") == {"not-skipped"}
    change_skip_list(folder, lambda entries: [*entries, "b_proj"])
    assert faults(folder, "vllm") == set()


def test_linears_with_unusual_names_are_skipped(tmp_path):
    release = releases.Release({}, {})
    for name in ("embed_vision.embedding_projection.weight", "a.in_proj_weight", "b.k_proj.weight", "embed.weight"):
        release.add(name, 8, 8)
    tensors = open_checkpoint(locate(release.save(tmp_path))).tensors.values()
    expected = ["a.in_proj_weight", "b.k_proj", "b.v_proj", "embed_vision.embedding_projection", "lm_head"]
    assert skip_list(tensors, ()) == expected


def test_the_default_dialect_is_one_that_both_engines_load(zoo):
    assert plan(zoo("exaone_moe"), "nvfp4").dialect == "compressed-tensors"
    assert "vllm" not in plan(zoo("exaone_moe"), "nvfp4", dialect="modelopt").serve_flags


def test_an_engine_that_takes_other_formats_names_them(zoo, tmp_path):
    planned = plan(zoo("beam"), "mxfp8")
    assert "sglang" not in planned.serve_flags
    assert any(
        warning.endswith("--engine sglang and one of these formats: fp8-channel, nvfp4.")
        for warning in planned.warnings
    )
    folder = write_hollow(plan(zoo("beam"), "nvfp4"), tmp_path / "output")
    cells = moeconv.verify(folder, headers_only=True).compatibility
    assert [cell.arch for cell in cells if cell.engine == "sglang" and cell.loads] == ["sm100", "sm120"]


def test_an_engine_that_takes_nothing_of_ours_is_not_advised(zoo, tmp_path):
    planned = plan(zoo("afmoe"), "fp8-block")
    assert "sglang" not in planned.serve_flags
    assert any("in no form that moeconv writes: it computes" in warning for warning in planned.warnings)
    assert not any("--engine sglang" in warning for warning in planned.warnings)
    with pytest.raises(MoeconvError, match="ignores their scales"):
        plan(zoo("afmoe"), "fp8-block", engine="sglang")
    assert faults(write_hollow(planned, tmp_path / "output"), "sglang") == {"unsupported"}


def test_a_dialect_that_was_not_run_is_unknown(zoo, tmp_path):
    for dialect, is_unknown in (("native", False), ("compressed-tensors", True)):
        folder = write_hollow(plan(zoo("minicpm5_moe"), "fp8-block", dialect=dialect), tmp_path / dialect)
        assert ("vllm" in moeconv.verify(folder, headers_only=True).unknown) == is_unknown
