"""A family that has no table is read from transformers. Here, families that have one are made to lack it."""

import pytest

import moeconv
from moeconv.models.families import registry
from moeconv.models.families.family import STANDARD
from moeconv.models.families.newer import family_from_transformers
from moeconv.models.model import open_model
from tests.support.checkpoints import assert_same_tensors, edited, load
from tests.support.interruptions import ONE_THREAD, Notices, leave_unfinished


def forget_tables(monkeypatch):
    monkeypatch.setattr(registry, "_known_tables", dict)


def forget_transformers(monkeypatch):
    monkeypatch.setattr("moeconv.models.model.family_from_transformers", lambda *_: None)


def test_it_converts_as_its_table_would_and_claims_no_engine(zoo, monkeypatch, tmp_path):
    source = zoo("deepseek_v4")  # its names, its norm and its clamp are all unusual
    moeconv.quantize(source, tmp_path / "table", format="nvfp4", dialect="modelopt", device="cpu")
    forget_tables(monkeypatch)
    report = moeconv.quantize(source, tmp_path / "newer", format="nvfp4", dialect="modelopt", device="cpu")
    assert_same_tensors(load(tmp_path / "newer"), load(tmp_path / "table"))
    assert "read from transformers. Not checked" in report.warnings[0]
    verification = moeconv.verify(tmp_path / "newer", headers_only=True)
    assert verification.sound and verification.unknown == verification.engines
    assert "family-unknown" in {finding.code for finding in verification.findings}


@pytest.mark.parametrize("setting", ["vocab_size", "head_dim", "num_hidden_layers"])
def test_no_huge_model_is_built_for_a_hostile_config(qwen, setting):
    pytest.importorskip("transformers")
    model = open_model(qwen)
    shapes = {name: weight.shape for name, weight in model.weights.items()}
    assert family_from_transformers(model.checkpoint.config, shapes).is_introspected
    assert family_from_transformers(model.checkpoint.config | {setting: 2**30}, shapes) is None


def test_an_unknown_number_of_experts_per_token_is_not_guessed(qwen, tmp_path):
    def rename(config):
        config.update(model_type="novel_moe", picks=config.pop("num_experts_per_tok"))

    assert moeconv.inspect(edited(qwen, tmp_path / "in", config=rename)).top_k is None


def begin_without_a_table(source, output, monkeypatch, **options):
    with monkeypatch.context() as earlier_release:
        forget_tables(earlier_release)
        forget_transformers(earlier_release)
        assert open_model(source).family is STANDARD
        leave_unfinished(source, output, **options)


def test_a_conversion_that_began_before_the_family_had_a_table_resumes(qwen, converted, monkeypatch, tmp_path):
    begin_without_a_table(qwen, tmp_path, monkeypatch)
    notices = Notices()
    moeconv.quantize(qwen, tmp_path, **ONE_THREAD, progress=notices)
    assert "Resuming" in notices.text
    assert_same_tensors(load(tmp_path), load(converted("mxfp8")))


def test_its_input_scales_may_be_wrong_so_that_is_named(qwen, monkeypatch, tmp_path):
    begin_without_a_table(qwen, tmp_path, monkeypatch, format="nvfp4")
    with pytest.raises(moeconv.MoeconvError, match="recipe changed"):
        moeconv.quantize(qwen, tmp_path, **ONE_THREAD | {"format": "nvfp4"})
