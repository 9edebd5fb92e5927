import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.evaluation.text_identity import TextIdentity, merge_text_results
from moeconv.report import Coverage, Estimate, Evaluation
from moeconv.storage.hub import locate
from moeconv.storage.records import read_evaluation
from tests.support.checkpoints import read_json
from tests.support.text import babble

SHORT = {"samples": 4, "sequence_length": 32, "device": "cpu"}
OLD = Path(__file__).parents[1] / "stored" / "v1" / "calibrated"


@pytest.fixture
def folder(quantized_copy):
    return quantized_copy("mxfp8")


def write_text(path, seed):
    path.parent.mkdir()
    path.write_text(babble(300, seed))
    return path


def test_too_few_tokens_are_not_judged(speaking, folder, texts):
    with pytest.raises(MoeconvError, match="gives 7 tokens to predict"):
        moeconv.evaluate(folder, source=speaking("qwen3_moe"), text=texts[1], samples=1, sequence_length=8)
    assert not (folder / "moeconv-eval.json").exists()


def test_texts_with_one_name(speaking, folder, tmp_path):
    paths = [write_text(tmp_path / name / "test.txt", seed) for seed, name in enumerate("abc")]
    first, second = moeconv.evaluate(folder, source=speaking("qwen3_moe"), text=paths[:2], **SHORT).texts
    assert first.text != second.text
    assert first.kl != second.kl
    for path in (paths[2], paths[0]):
        moeconv.evaluate(folder, source=speaking("qwen3_moe"), text=path, **SHORT)
    stored = read_evaluation(locate(folder)).texts
    assert stored[:2] == [first, second]
    assert len({result.text for result in stored}) == len(stored) == 3
    assert all(result.text.startswith("test.txt (") and "/" not in result.text for result in stored)


def test_the_calibration_text_is_marked_by_its_content(speaking, whole_nvfp4, texts, tmp_path):
    folder = shutil.copytree(whole_nvfp4, tmp_path / "model")
    report = read_json(folder, "moeconv-report.json")
    report["calibration"]["text_digest"] = hashlib.sha256(texts[0].read_bytes()).hexdigest()
    (folder / "moeconv-report.json").write_text(json.dumps(report))
    paths = [shutil.copy(texts[0], tmp_path / "renamed.txt"), write_text(tmp_path / "other" / texts[0].name, 5)]
    evaluation = moeconv.evaluate(folder, source=speaking("qwen3_moe"), text=paths, **SHORT)
    assert [row[0] for row in evaluation.tables()[0][1:]] == ["renamed.txt (calibration text)", "seen.txt"]

    del report["calibration"]["text_digest"]
    (folder / "moeconv-report.json").write_text(json.dumps(report))
    moeconv.evaluate(folder, source=speaking("qwen3_moe"), text=paths, **SHORT)
    assert [result.calibration_text for result in read_evaluation(locate(folder)).texts] == [False, True]


def test_a_data_set_is_known_by_its_name():
    calibration = Coverage("owner/corpus", 1, 0, 2.0, {})
    names = ["owner/corpus", "other/corpus", "owner/corpus::test"]
    assert [TextIdentity.of(name).was_calibrated_on(calibration) for name in names] == [True, False, False]


def test_an_older_result_is_shown_honestly_and_can_be_replaced():
    (old,) = read_evaluation(locate(OLD)).texts
    perfect = replace(old, tokens=10**6, top1_agreement=Estimate(1.0, 0.0))
    _header, few, many = Evaluation([old, perfect]).tables()[0]
    assert (few[-1], many[-1]) == ("too few tokens", "passed")
    assert "100.0% ± 0.1%" in many
    assert "0.0% ± 4.3%" in few
    new = replace(perfect, text_digest="ab" * 32)
    assert merge_text_results([old], [new]) == [new]
