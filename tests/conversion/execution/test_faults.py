import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.conversion.execution.worker import Worker
from moeconv.storage import journal
from moeconv.storage.hub import locate
from moeconv.storage.hub_files import HubFiles
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, make_qwen, read_json
from tests.support.interruptions import ONE_THREAD, Notices
from tests.support.ranks import two_ranks

FLAGS = ["--format", "nvfp4", "--device", "cpu", "--max-shard-size", "1MB"]


class ItemLog:
    """The work items that have run. With `stop_after` set, the run is interrupted there, as Ctrl-C does."""

    def __init__(self):
        self.count = 0
        self.stop_after = None

    def interrupt(self, source, output):
        """Leave a conversion with exactly 20 items done, and count from zero again."""
        self.stop_after = self.count + 20
        with pytest.raises(KeyboardInterrupt):
            moeconv.quantize(source, output, **ONE_THREAD)
        self.stop_after = None
        self.count = 0
        assert not (output / "config.json").exists()


@pytest.fixture
def items(monkeypatch):
    log = ItemLog()
    run = Worker.run

    def counting_run(self, item):
        if log.count == log.stop_after:
            raise KeyboardInterrupt
        log.count += 1
        return run(self, item)

    monkeypatch.setattr(Worker, "run", counting_run)
    return log


def test_kills_and_write_errors_at_seeded_points(qwen, tmp_path):
    seeded = random.Random(0)
    faults = [(fault, seeded.random()) for fault in ["kill"] * 14 + ["ENOSPC", "EIO"] * 4]
    faults += [("kill", -back) for back in range(1, 22)] + [("ENOSPC", -back) for back in range(2, 22, 4)]
    command = [
        sys.executable,
        "-m",
        "tests.conversion.execution.crash_points",
        qwen,
        tmp_path / "out",
        json.dumps(faults),
    ]
    assert subprocess.check_output(command, text=True).strip() == str(len(faults))


def test_finished_work_is_kept_unless_its_checksum_fails(qwen, items, tmp_path):
    moeconv.quantize(qwen, tmp_path / "clean", **ONE_THREAD)
    total = items.count
    items.interrupt(qwen, tmp_path / "out")
    staging = tmp_path / "out" / ".moeconv-partial"
    _, entries = journal.read_journals(staging)
    written = next(iter(entries.values())).written[0].span
    with (staging / written.file).open("r+b") as file:
        file.seek(written.offset)
        file.write(b"rot")
    notices = Notices()
    moeconv.quantize(qwen, tmp_path / "out", **ONE_THREAD, progress=notices)
    assert items.count == total - 20 + 1 and "1 of the finished parts failed their checksum" in notices.text
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


def test_the_same_command_on_a_finished_folder_does_nothing(qwen, items, tmp_path):
    first = moeconv.quantize(qwen, tmp_path, **ONE_THREAD)
    items.count = 0
    assert moeconv.quantize(qwen, tmp_path, **ONE_THREAD) == first and items.count == 0
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(MoeconvError, match="--overwrite"):
        moeconv.quantize(qwen, tmp_path, **ONE_THREAD)


@pytest.mark.parametrize("changed", ["source", "recipe", "version"])
def test_a_change_is_named_and_nothing_is_lost(qwen, items, changed, tmp_path, monkeypatch):
    source = shutil.copytree(qwen, tmp_path / "in")
    output = tmp_path / "out"
    options = dict(ONE_THREAD)
    items.interrupt(source, output)
    if changed == "source":
        os.utime(next(source.glob("*.safetensors")))
    elif changed == "recipe":
        options["format"] = "mxfp4"
    else:
        monkeypatch.setattr("moeconv.conversion.execution.identity.__version__", "99")
    with pytest.raises(MoeconvError, match=f"the {changed} changed since it began"):
        moeconv.quantize(source, output, **options)
    assert len(journal.read_journals(output / ".moeconv-partial")[1]) == 20
    moeconv.quantize(source, output, **options, overwrite=True)
    assert moeconv.verify(output, source=source).sound


def test_a_second_run_on_one_folder_is_kept_out(qwen, converted, tmp_path):
    class Intruder(moeconv.Progress):
        def start(self, total_bytes):
            with pytest.raises(MoeconvError, match="Another moeconv is writing"):
                moeconv.quantize(qwen, tmp_path, format="nvfp4", overwrite=True)

    moeconv.quantize(qwen, tmp_path, **ONE_THREAD, progress=Intruder())
    assert_same_tensors(load(tmp_path), load(converted("mxfp8")))


def test_data_is_synced_before_the_journal_or_the_config_speaks_of_it(qwen, tmp_path, monkeypatch):
    events = []

    def watch(name, describe):
        real_call = getattr(os, name)

        def logged_call(*arguments):
            result = real_call(*arguments)
            events.append((name, describe(arguments)))
            return result

        monkeypatch.setattr(os, name, logged_call)

    for name in ("pwrite", "fsync"):
        watch(name, lambda arguments: os.readlink(f"/proc/self/fd/{arguments[0]}").rpartition("/")[2])  # noqa: PTH115
    watch("rename", lambda arguments: os.fspath(arguments[1]).rpartition("/")[2])
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_FLUSHES", 1e6)
    moeconv.quantize(qwen, tmp_path, **ONE_THREAD | {"format": "nvfp4"})
    has_unsynced_data = False
    unsynced_at_commits = []
    for event in events:
        if event[0] == "pwrite":
            has_unsynced_data = True
        elif event == ("fsync", "model.safetensors"):
            has_unsynced_data = False
        elif event in (("fsync", ".journal-0"), ("rename", "config.json")):
            unsynced_at_commits.append(has_unsynced_data)
    assert unsynced_at_commits == [False, False, False]


def test_too_little_memory_is_refused(qwen, tmp_path):
    with pytest.raises(MoeconvError, match=r"cannot hold one expert. Give 5\d\d"):
        moeconv.quantize(qwen, tmp_path, format="mxfp8", max_memory="100MB")


@pytest.fixture
def many_shards(hub, tmp_path):
    """Hosts a model of many shards as owner/big. Calling this lists the shards that are in the Hub's cache."""
    source = make_qwen(tmp_path / "one", layers=6)
    moeconv.quantize(source, tmp_path / "fp8", format="fp8-block", max_shard_size="300kB")
    moeconv.dequantize(tmp_path / "fp8", tmp_path / "source", max_shard_size="500kB")
    moeconv.quantize(tmp_path / "source", tmp_path / "clean", format="nvfp4", device="cpu")
    hub.host("owner/big", tmp_path / "source")
    return lambda: [
        path
        for path in (tmp_path / "hub-cache").rglob("*")
        if path.is_file() and not path.is_symlink() and path.stat().st_size > 100_000
    ]


def test_shards_are_dropped_as_they_are_done(hub, many_shards, tmp_path, monkeypatch):
    held = []
    fetch = HubFiles.fetch

    def counting_fetch(self, names):
        fetch(self, names)
        held.append(len(many_shards()))

    monkeypatch.setattr(HubFiles, "fetch", counting_fetch)
    moeconv.quantize("owner/big", tmp_path / "out", **ONE_THREAD | {"format": "nvfp4"}, keep_source=False)
    assert len(list((tmp_path / "source").glob("*.safetensors"))) > 15
    assert max(held) <= 6
    assert not many_shards()
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


def test_a_dropped_download_resumes_and_a_cached_shard_stays(hub, many_shards, tmp_path, monkeypatch):
    files = locate("owner/big")
    fetch = HubFiles.fetch
    shards = [name for name in files.sizes if name.endswith(".safetensors")]
    files.fetch(shards[-1:])

    def failing_fetch(self, names):
        if names == [shards[8]]:
            hub.faults += [("resolve", "drop", 0), ("resolve", 400, 0)]
        fetch(self, names)

    options = ONE_THREAD | {"format": "nvfp4", "keep_source": False}
    with monkeypatch.context() as patch, pytest.raises(MoeconvError, match="could not be reached"):
        patch.setattr(HubFiles, "fetch", failing_fetch)
        moeconv.quantize("owner/big", tmp_path / "out", **options)
    hub.sent.clear()
    moeconv.quantize("owner/big", tmp_path / "out", **options)
    assert hub.sent[shards[2]] < 10_000 < hub.sent[shards[9]]
    assert [path.name for path in files.folder.glob("*.safetensors")] == shards[-1:]
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


def test_two_ranks_write_a_single_runs_bytes(qwen, converted, tmp_path):
    ((text, status),) = two_ranks(qwen, tmp_path, "torchrun", *FLAGS)
    assert status == 0 and text.count("Wrote") == 1, text
    single = converted("nvfp4", max_shard_size="1MB")
    for path in single.iterdir():
        if not path.name.startswith("moeconv-"):
            assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    assert read_json(tmp_path, "moeconv-report.json")["layers"] == read_json(single, "moeconv-report.json")["layers"]


def test_one_ranks_failure_fails_the_job(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.up_proj.weight"].fill_(torch.nan))
    results = two_ranks(source, tmp_path / "out", "by hand", *FLAGS)
    assert [status for _, status in results] == [1, 1] and not (tmp_path / "out" / "config.json").exists()
    assert all("holds a NaN" in text and "Traceback" not in text for text, _ in results), results
