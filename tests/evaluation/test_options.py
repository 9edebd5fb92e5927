import math

import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.evaluation.options import TaskSpec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to measure on"),
        ({"text": "a.txt"}, "--text compares with the source"),
        ({"tasks": "gsm8k,mmlu", "reference": "GSM8K=90"}, "A task needs something to compare with"),
        ({"tasks": "gsm8k,mmlu", "reference": "90"}, "must be TASK=SCORE"),
        ({"text": "a.txt", "source": "a", "server": "http://127.0.0.1:1"}, "--server answers tasks only"),
        ({"text": "a.txt", "source": "a", "max_kl": math.nan}, "--max-kl must be a number"),
        ({"tasks": "gsm8k", "source": "a", "limit": 0}, "--limit must be 1 or more"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_opened(options, message, tmp_path):
    with pytest.raises(MoeconvError, match=message):
        moeconv.evaluate(tmp_path / "absent", **options)


def test_two_tasks_with_one_name(tmp_path):
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for file in files:
        file.touch()
    with pytest.raises(MoeconvError, match="have one name"):
        moeconv.evaluate(tmp_path, source=tmp_path, tasks=[f"gsm8k={file}" for file in files])


def test_task_files_that_cannot_be_found(tmp_path):
    with pytest.raises(MoeconvError, match="is not a file"):
        TaskSpec.parse(str(tmp_path / "task.yaml"))
    with pytest.raises(MoeconvError, match="unknown home folder"):
        TaskSpec.parse("~nouser/task.yaml")
