"""What earlier releases stored still opens. These samples are never made again."""

import os
import shutil
from pathlib import Path

import moeconv
from moeconv.conversion.recipe import load_recipe
from moeconv.storage.hub import locate
from moeconv.storage.journal import read_journals
from moeconv.storage.records import read_evaluation, read_report
from tests.support.checkpoints import assert_same_tensors, load, read_json
from tests.support.interruptions import Notices

V1 = Path(__file__).parent / "v1"


def holds(read, stored):
    """Every stored value is there, whatever keys have been added since."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def test_a_report_and_an_evaluation():
    for name, read in (("moeconv-report.json", read_report), ("moeconv-eval.json", read_evaluation)):
        assert holds(read(locate(V1 / "calibrated")).to_dict(), read_json(V1 / "calibrated", name))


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


def test_an_unfinished_conversion_resumes(tmp_path):
    source = shutil.copytree(V1 / "source", tmp_path / "source")
    for path in source.iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))  # as they were when the sample was made
    shutil.copytree(V1 / "unfinished", tmp_path / "out" / ".moeconv-partial")
    options = {"format": "nvfp4", "device": "cpu"}
    notices = Notices()
    moeconv.quantize(source, tmp_path / "out", **options, progress=notices)
    moeconv.quantize(source, tmp_path / "clean", **options)
    assert "Resuming" in notices.text and "checksum" not in notices.text
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


def test_a_journal_with_checksums():
    identity, entries = read_journals(V1.parent / "v2" / "journal")
    assert identity == {"version": "0.1.0"} and entries["step"].result == {"input_amax": [1.5, 2.5]}
