"""What earlier releases stored still opens. These samples are never made again."""

from pathlib import Path

import moeconv
from moeconv.publishing.records import read_evaluation, read_report
from moeconv.recipe import load_recipe
from moeconv.storage.hub import locate
from moeconv.storage.journal import read_journals
from tests.support.checkpoints import assert_same_tensors, load, read_json

V1 = Path(__file__).parent / "v1"


def test_a_report_and_an_evaluation():
    for name, read in (("moeconv-report.json", read_report), ("moeconv-eval.json", read_evaluation)):
        assert read(locate(V1 / "calibrated")).to_dict().items() >= read_json(V1 / "calibrated", name).items()


def test_a_rescaled_checkpoint():
    assert moeconv.verify(V1 / "calibrated", source=V1 / "source").sound


def test_a_packed_checkpoint(tmp_path):
    moeconv.unpack(V1 / "packed", tmp_path)
    assert_same_tensors(load(tmp_path), load(V1 / "calibrated"))


def test_a_recipe():
    assert load_recipe(V1 / "recipe.toml").as_toml() == (V1 / "recipe.toml").read_text()


def test_a_journal():
    identity, entries = read_journals(V1 / "journal")
    assert identity == {"version": "0.1.0"} and entries["step"].is_intact(V1 / "journal")
