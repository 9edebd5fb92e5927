"""The commands that read only headers answer without waiting for the numerical libraries to load."""

import subprocess
import sys

import pytest

RUN_AND_LIST_IMPORTS = """
import sys
from moeconv.cli import main
try:
    main(sys.argv[1:])
finally:
    print("imported:", *sorted({"torch", "numba", "triton", "transformers"} & set(sys.modules)))
"""


def heavy_imports(*words):
    command = [sys.executable, "-c", RUN_AND_LIST_IMPORTS, *map(str, words)]
    last_line = subprocess.check_output(command, text=True).splitlines()[-1]
    return last_line.split()[1:]


@pytest.mark.parametrize("words", [["inspect"], ["verify", "--headers-only", "--arch", "sm90", "--tp", "2"]])
def test_reading_headers_imports_no_torch(converted, words):
    assert heavy_imports(*words, converted("nvfp4")) == []


@pytest.mark.parametrize("fmt", ["nvfp4", "fp8-block"])
def test_a_dry_run_imports_no_torch(qwen, fmt, tmp_path):
    assert heavy_imports("quantize", qwen, "--format", fmt, "--dry-run", "-o", tmp_path) == []


def test_listing_the_recipes_imports_no_torch():
    assert heavy_imports("recipes") == []


def test_reading_values_does_import_torch(converted):
    assert "torch" in heavy_imports("verify", converted("nvfp4"))


def test_triton_reports_no_leaks_at_the_exit():
    pytest.importorskip("triton")
    code = "import triton.experimental.gluon.language; from moeconv.cli import run; run()"
    assert subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, check=True).stderr == b""
