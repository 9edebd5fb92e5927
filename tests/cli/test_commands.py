import io
import json
import os
import pty
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeconv.cli.summary import say_compatibility
from moeconv.cli.terminal import say_table
from moeconv.cli.verify import say_verification
from moeconv.engines.registry import ENGINES, SERVING_ENGINES
from moeconv.kernels.table import KERNELS
from moeconv.report import Support
from tests.support.checkpoints import edited, read_json
from tests.support.commands import run


def test_help_does_not_import_torch():
    code = (
        "import sys; from moeconv.cli import main\n"
        "for name in [None, *main.commands]: main([*filter(None, [name]), '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'numpy', 'huggingface_hub', 'rich'} & set(sys.modules)"
    )
    assert "--max-shard-size" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_summary_and_plain_progress(qwen, tmp_path):
    result = run("quantize", "--format", "nvfp4", qwen, "-o", tmp_path, "--device", "cpu")
    assert result.exit_code == 0
    for words in ("MB ->", "Worst error     0.08", "Weights check   passed", "NOT RUN", f"vllm serve {tmp_path}"):
        assert words in result.stdout
    assert "100%" in result.stderr and "GB/s" in result.stderr and "\x1b" not in result.output


def test_a_bar_on_a_terminal(qwen, tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "moeconv", "quantize", "--format", "mxfp8", qwen, "-o", tmp_path]
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(screen, 2**16).decode(errors="replace")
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


def printed(say, *arguments):
    with redirect_stdout(io.StringIO()) as output:
        say(*arguments)
    return output.getvalue().splitlines()


CELLS = st.sampled_from(["a", "a  b", " a", "[red]x[/]", ":smile:", "[/nothing]", "1 ± 2", "long words " * 300 + "end"])


@given(st.lists(st.tuples(CELLS, CELLS | st.just(""), CELLS), min_size=1, max_size=4), CELLS)
def test_a_table_pads_its_cells_and_changes_nothing_else(rows, heading):
    rows = [(heading, heading, heading), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    expected = [f"  {first:{widths[0]}}  {second:{widths[1]}}  {third}" for first, second, third in rows]
    assert printed(say_table, rows, "  ") == expected


def test_a_table_ignores_the_terminal(monkeypatch):
    for name, value in {"COLUMNS": "5", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    assert printed(say_table, [("\x1b", "word " * 50 + "end")]) == [r"\x1b  " + "word " * 50 + "end"]
    assert printed(say_table, []) == []


def test_the_compatibility_table_names_kernels_and_admits_what_is_unknown():
    table = [
        Support("vllm", "1", "sm90", True, [1, 2], ["C3", "U4"], kernel_names=["cutlass-fp8", "cutile-fp8"]),
        Support("vllm", "1", "sm100", False, [], []),
        Support(
            "sglang", "2", "sm90", False, [], ["C3", "U4"], known=False, kernel_names=["cutlass-fp8", "cutile-fp8"]
        ),
        Support("sglang", "2", "sm100", False, [], [], "a reason"),
    ]
    assert printed(say_compatibility, table) == [
        "Engine      sm90     sm100",
        "vllm (1)    TP 1,2   no",
        "sglang (2)  unknown  no",
        "  sglang: a reason",
        "  FlashInfer kernels on sm90: cutlass-fp8, cutile-fp8",
        "  FlashInfer kernels on sm100: none",
        "",
    ]


@pytest.mark.parametrize(
    ("unknown", "beginning", "end"),
    [
        ([], "m is sound for vllm and sglang", "(faults: 0, warnings: 0)."),
        (["sglang"], "No fault was found in m", "sound for vllm. It is unknown whether sglang loads it"),
        (["vllm", "sglang"], "No fault was found in m", "0). It is unknown whether vllm or sglang loads it"),
    ],
)
def test_no_model_is_called_sound_for_an_engine_without_a_rule(unknown, beginning, end):
    result = SimpleNamespace(
        model="m", engines=["vllm", "sglang"], unknown=unknown, sound=True, findings=[], checks=[], compatibility=[]
    )
    last_line = printed(say_verification, result)[-1]
    assert last_line.startswith(beginning) and end in last_line


def test_the_help_lists_the_engines_of_the_registry():
    assert f"--engine {'|'.join(ENGINES)}" in run("verify", "--help").stdout
    for command in ("quantize", "convert", "push"):
        assert "|".join(SERVING_ENGINES) in run(command, "--help").stdout.split()
