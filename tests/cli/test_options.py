"""The recorded command is the one that ran, and an option that does nothing says so."""

import ctypes
import gc
import os
import shlex

import pytest

import moeconv
from moeconv import cli
from tests.support.checkpoints import assert_same_tensors, load, read_json
from tests.support.commands import run

SHORT = {"samples": 2, "sequence_length": 16}


def test_the_recorded_command_makes_the_same_checkpoint(qwen, tmp_path):
    options = {"power_of_two_scales": False, "max_shard_size": "1MB", "include": ["*.json", "config.*"]}
    report = moeconv.quantize(qwen, tmp_path / "first", format="fp8-block", **options)
    assert "--no-power-of-two-scales" in report.command and "--include '*.json' --include 'config.*'" in report.command
    assert run(*shlex.split(report.command)[1:-1], tmp_path / "second").exit_code == 0
    assert_same_tensors(load(tmp_path / "second"), load(tmp_path / "first"))
    assert read_json(tmp_path / "second") == read_json(tmp_path / "first")


def test_the_recorded_command_has_a_fixed_order_and_leaves_out_what_concerns_one_run(qwen, tmp_path):
    report = moeconv.quantize(
        qwen,
        tmp_path,
        dry_run=True,
        max_memory="1GB",
        max_shard_size="1MB",
        validate="weights",
        backend="torch",
        private=True,
        rounding="absmax",
        engine="vllm",
        format="nvfp4",
    )
    flags = "--format nvfp4 --engine vllm --rounding absmax --backend torch --validate weights --max-shard-size 1MB"
    assert report.command == f"moeconv quantize {qwen} {flags} --output {tmp_path}"


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("--calibration", {"calibration": True}),
        ("--calibration", {"calibration": True, "format": "mxfp4", "rounding": "search"}),
        ("--target-bits", {"calibration": True, "format": "nvfp4", "target_bits": 6, "dry_run": True}),
        ("--private", {"private": True}),
        ("--base-model", {"base_model": "owner/name"}),
        ("--force", {"force": True}),
        ("--trust-remote-code", {"trust_remote_code": True}),
        ("--no-keep-source", {"keep_source": False}),
        ("--arch", {"arch": "sm90", "validate": "weights"}),
        ("--no-power-of-two-scales", {"power_of_two_scales": False}),
    ],
)
def test_an_option_without_effect(speaking, texts, option, options, tmp_path):
    if "calibration" in options:
        options = options | {"calibration": texts[0], **SHORT}
    report = moeconv.quantize(speaking("qwen3_moe"), tmp_path, **{"format": "mxfp8", "device": "cpu"} | options)
    assert [line.split()[0] for line in report.warnings if "has no effect" in line] == [option]
    assert report.calibration is None


@pytest.mark.parametrize("flag", ["--output", "--recipe", "--family", "--calibration"])
def test_the_home_of_a_user_who_does_not_exist(speaking, flag, tmp_path):
    result = run("quantize", speaking("qwen3_moe"), "--format", "nvfp4", "-o", tmp_path, flag, "~nouser/x")
    assert result.exit_code == 1 and "~nouser/x" in result.stderr


def test_a_system_without_linuxs_own_calls(converted, monkeypatch, capsys):
    """As macOS is."""
    folder = converted("mxfp8")
    load_library = ctypes.CDLL

    def load_all_but_libc(name, **options):
        return load_library(name, **options) if name else object()

    monkeypatch.setattr(ctypes, "CDLL", load_all_but_libc)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    for name in ("set_threshold", "freeze"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    for words in (["--help"], ["inspect", str(folder)], ["verify", str(folder)]):
        monkeypatch.setattr("sys.argv", ["moeconv", *words])
        with pytest.raises(SystemExit) as ended:
            cli.run()
        assert ended.value.code == 0
    assert "is sound" in capsys.readouterr().out
