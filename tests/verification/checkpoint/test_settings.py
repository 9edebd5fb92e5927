"""Settings that are lost or changed against the source's, and those that are only written in another way."""

import json
import sys

import pytest

import moeconv
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.settings import compare_settings
from tests.support.checkpoints import edited, qwen_config, read_json
from tests.support.edits import configure, drop
from tests.support.findings import fault_codes

YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
SOURCE = qwen_config() | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", **YARN}, "attention_bias": False}


def changed(without="", **settings):
    return {key: value for key, value in SOURCE.items() if key not in without.split()} | settings


def compare(config, source=SOURCE):
    findings = Findings()
    compare_settings(config, source, "config.json", findings)
    return {finding.code for finding in findings.judged_by(["vllm"])}


@pytest.fixture(params=["with transformers", "without"])
def any_install(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize(
    "config",
    [
        changed("rope_scaling"),
        changed(rope_scaling=None),
        changed("rope_theta"),
        changed("norm_topk_prob"),
        changed(rope_scaling={"type": "yarn", **YARN, "factor": 2.0}),
        changed("rope_scaling rope_theta", rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
        changed("rope_scaling rope_theta", rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, **YARN}),
        changed("num_experts", num_local_experts=8),
    ],
)
def test_a_lost_or_changed_setting(any_install, config):
    assert "config-changed" in compare(config)


def test_scaling_that_the_source_lacks(any_install):
    assert "config-changed" in compare(SOURCE, changed("rope_scaling"))


@pytest.mark.parametrize(
    "config",
    [
        changed("rope_scaling rope_theta", rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, **YARN}),
        changed("torch_dtype", dtype="bfloat16"),
        changed("num_experts", num_local_experts=4),
        changed(layer_types=["full_attention"] * 2, use_cache=False, mlp_only_layers=[]),
    ],
)
def test_the_same_settings_in_a_newer_form(any_install, config):
    assert compare(config) == set()


def test_only_a_known_default_clears_a_lost_setting():
    pytest.importorskip("transformers")
    assert compare(changed("attention_bias")) == set()
    assert compare(SOURCE, changed(rms_norm_eps=1e-5)) == {"config-changed"}
    assert compare(SOURCE, changed(a_key_of_the_engines=3)) == {"setting-dropped"}
    unknown = {"model_type": "novel_moe"}
    assert compare(changed("attention_bias") | unknown, SOURCE | unknown) == {"setting-dropped"}


def test_a_setting_of_the_language_model_inside_a_vision_model(family):
    source = read_json(family("qwen3_vl_moe")[0])
    config = json.loads(json.dumps(source))
    assert compare(config["text_config"], source) == set()
    del config["text_config"]["rope_parameters"]["mrope_section"]
    assert compare(config, source) == {"config-changed"}


def test_saving_with_transformers_changes_nothing(zoo, model_type, tmp_path):
    import transformers

    transformers.AutoConfig.from_pretrained(zoo(model_type)).save_pretrained(tmp_path)
    assert compare(read_json(tmp_path) | {"a_new_key": 1}, read_json(zoo(model_type))) == set()


def test_a_head_that_was_untied_must_equal_the_embeddings(qwen, tmp_path):
    def copy_embeddings(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    tied = edited(qwen, tmp_path / "tied", drop("lm_head"), configure(tie_word_embeddings=True))
    untied = edited(qwen, tmp_path / "untied", copy_embeddings, configure(tie_word_embeddings=False))
    assert moeconv.verify(untied, source=tied).sound
    assert fault_codes(moeconv.verify(qwen, source=tied)) == {"tensor-changed"}
