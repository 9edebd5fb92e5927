"""The published command is the one that was run, less its local paths."""

import base64
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from moeconv.publishing.provenance import hub_source, public_report, without_local_paths
from moeconv.storage.hub import locate
from moeconv.storage.records import read_report

COMMIT = "a" * 40
SNAPSHOT = f"/home/me/cache/models--owner--tiny/snapshots/{COMMIT}"


def published_command(words, source="owner/tiny", revision=COMMIT, text="text.txt"):
    report = read_report(locate(Path(__file__).parents[1] / "stored/v1/calibrated"))
    report = replace(
        report,
        command=f"moeconv quantize {words}",
        source=replace(report.source, model=source, revision=revision),
        calibration=replace(report.calibration, text=text),
    )
    return public_report(report, "owner/quantized").command.removeprefix("moeconv quantize ")


@pytest.mark.parametrize("text", ["owner/set", "owner/set.v2:en", "owner/set:data/en:train"])
def test_what_is_no_local_path_stays(text):
    words = f"owner/tiny --no-power-of-two-scales --calibration {text} --revision refs/pr/1 --include '**/a/*.pt'"
    assert published_command(words, text=text) == words


@pytest.mark.parametrize("source", ["runs/tuned", "'/my runs/tuned'", "../runs/tuned", "~/tuned", "/a/b/c/tuned"])
def test_a_local_path_is_cut_to_its_last_part(source):
    words = f"{source} --recipe mine/r.toml --calibration data/wiki --family ~/f.toml --output runs/out"
    expected = "tuned --recipe r.toml --calibration wiki --family f.toml --output out"
    assert published_command(words, source.strip("'"), None, "wiki") == expected


def test_a_snapshot_is_not_turned_into_a_hub_id():
    assert published_command(SNAPSHOT, SNAPSHOT) == COMMIT


@pytest.mark.parametrize(
    ("model", "revision", "expected"),
    [
        ("owner/tiny", COMMIT, "owner/tiny"),
        (SNAPSHOT, COMMIT, "owner/tiny"),
        ("models/tiny", None, None),
        ("snapshots/step-9", "step-9", None),
        (f"snapshots/{COMMIT}", COMMIT, None),
        ("/a/models--owner--tiny/tuned/snapshots/step-9", "step-9", None),
    ],
)
def test_a_source_on_the_hub(model, revision, expected):
    assert hub_source(model, revision) == expected


def test_paths_in_a_sentence():
    sentence = "runs/tuned/a.pt, PATH=/x/bin:/y/lib and file:///x/k.so; see https://example.org/a/b, and/or 1 / 2."
    expected = "tuned/a.pt, PATH=bin:lib and k.so; see https://example.org/a/b, and/or 1 / 2."
    assert without_local_paths(sentence, {"runs/tuned/": "tuned"}) == expected


@given(st.binary())
@example(base64.b64decode("eJz+/a/b+a/b+A==")[1:])
def test_base64_in_a_record_is_no_path(data):
    text = base64.b64encode(b"x" + data).decode()
    assert without_local_paths(text, {"a/b": "b"}) == text
