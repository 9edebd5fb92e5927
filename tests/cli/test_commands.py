import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from moeconv.cli import main
from moeconv.kernels.table import KERNELS
from tests.support.checkpoints import edited, read_json


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def test_help_does_not_import_torch():
    code = (
        "import sys; from moeconv.cli import main\n"
        "for name in [None, *main.commands]: main([*filter(None, [name]), '--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert "--max-shard-size" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_summary_and_plain_progress(qwen, tmp_path):
    result = run("quantize", "--format", "nvfp4", qwen, "-o", tmp_path, "--device", "cpu")
    assert result.exit_code == 0
    for words in ("MB ->", "Worst error     0.08", "Weights check   passed", "NOT RUN", f"vllm serve {tmp_path}"):
        assert words in result.stdout
    assert "100%" in result.stderr and "GB/s" in result.stderr and "\x1b" not in result.output


def test_a_bar_on_a_terminal(qwen, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "moeconv", "quantize", "--format", "mxfp8", qwen, "-o", tmp_path]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 2**16).decode(errors="replace")
    assert "\x1b[" in shown and "━" in shown


def test_json_is_alone_on_standard_output(qwen, tmp_path):
    result = run("quantize", "--format", "mxfp4", qwen, "-o", tmp_path, "--json")
    assert json.loads(result.stdout) == read_json(tmp_path, "moeconv-report.json")


def test_a_dry_run(qwen, tmp_path):
    text = run("quantize", "--recipe", "qwen3-mxfp8", qwen, "-o", tmp_path / "out", "--dry-run").stdout
    assert all(words in text for words in ("Would write", "24 matrices in mxfp8", "Linears", "Free disk"))


def test_errors_are_one_line_of_plain_text(qwen, tmp_path):
    hostile = "model.layers.0.mlp.experts.\x1b[2J\n"
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors.update({hostile: tensors["lm_head.weight"]}))
    result = run("quantize", "--format", "mxfp8", source, "-o", tmp_path / "out")
    assert result.exit_code == 1
    assert result.stderr.startswith(r"Error: model.layers.0.mlp.experts.\x1b[2J\n: ") and result.stderr.count("\n") == 1


def test_a_path_that_the_system_refuses(qwen, tmp_path):
    (tmp_path / "file").touch()
    result = run("quantize", "--format", "mxfp8", qwen, "-o", tmp_path / "file" / "out")
    assert result.exit_code == 1 and "file/out: Not a directory" in result.stderr


def test_the_commands_in_a_chain(converted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain = [
        ["convert", converted("nvfp4"), "--dialect", "compressed-tensors", "-o", "a"],
        ["pack", "a", "--kernel", "trtllm", "--arch", "sm100"],
        ["unpack", "a-trtllm-sm100", "-o", "b"],
        ["dequantize", "b"],
    ]
    results = [run(*words) for words in chain]
    assert [result.exit_code for result in results] == [0] * 4
    assert "layout checked, kernel not run" in results[1].stdout
    assert "quantization_config" not in read_json("b-bf16")


def test_the_listings():
    assert "rl-rollout" in run("recipes").stdout
    text = run("kernels", "--device", "cpu").stdout
    assert all(f"\n{name} " in text for name in KERNELS) and "the device is the CPU" in text
    rows = {row["id"]: row for row in json.loads(run("kernels", "--json").stdout)}
    assert (rows["T5"]["tested"], rows["T5"]["hidden_multiple"]) == ("layout checked, kernel not run", 256)


@pytest.mark.parametrize(("flags", "message"), [([], "No kernel can run here"), (["--tokens", "0"], "list of counts")])
def test_bench_refusals(converted, flags, message):
    result = run("bench", converted("mxfp8"), "--device", "cpu", *flags)
    assert result.exit_code == 1 and message in result.stderr
