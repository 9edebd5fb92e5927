import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import moeconv
from tests.support.checkpoints import assert_same_tensors, load

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_whole_and_runs_outside_the_checkout(qwen, converted, tmp_path):
    sources = ["moeconv", "formats", "recipes"]
    for name in sources:
        shutil.copytree(ROOT / name, tmp_path / "tree" / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(tmp_path / "tree").as_posix() for path in (tmp_path / "tree").rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "tree")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "tree", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = set(wheel.namelist())
        assert {f"moeconv/{name.removeprefix('moeconv/')}" for name in expected} <= packaged
        wheel.extractall(tmp_path / "site")

    job = (
        "import moeconv, sys; moeconv.quantize(*sys.argv[1:], format='mxfp8', backend='torch'); print(moeconv.__file__)"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    used = subprocess.check_output(
        [sys.executable, "-c", job, qwen, tmp_path / "out"], cwd=tmp_path, env=env, text=True
    )
    assert used.startswith(str(tmp_path / "site"))
    assert_same_tensors(load(tmp_path / "out"), load(converted("mxfp8")))


def test_every_public_name_loads():
    assert all(getattr(moeconv, name) for name in moeconv.__all__)


@pytest.mark.parametrize(
    "pins",
    [
        {
            "flashinfer-python": "0.7.6.post1",
            "numba": "0.65.0",
            "torch": "2.14.0",
            "huggingface-hub": "2.0.0",
            "transformers": "5.25.0",
        },
        {"flashinfer-python": "0.7.7", "numba": "0.65.1", "torch": "2.15.0", "transformers": "5.19.0"},
    ],
    ids=["vllm-0.35", "sglang-1.0"],
)
def test_our_requirements_admit_an_engines_pins(pins):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = map(Requirement, [*project["dependencies"], *extras["gpu"], *extras["eval"]])
    allowed = {requirement.name: requirement.specifier for requirement in requirements}
    assert [name for name, version in pins.items() if version not in allowed[name]] == []
