import os
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import moeconv
from tests.support.checkpoints import make_qwen
from tests.support.families import make_family
from tests.support.hub import WRITER, Hub
from tests.support.published import FORMS, UNREAD_FORMS
from tests.support.simulated_kernels import simulated_modules
from tests.support.text import babble, with_tokenizer
from tests.support.zoo import FAMILIES, FIRST_TIER, zoo_in

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

EXTRAS = ("datasets", "lm_eval", "matplotlib", "modelopt", "tokenizers", "transformers", "triton")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A tiny BF16 Qwen3-MoE in three shards. Tests must not change it."""
    return make_qwen(tmp_path_factory.mktemp("source") / "tiny-qwen", shards=3)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a key of `SETTINGS` to the saved folder and transformers' model."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, make_family(name, folder)

    return make


@pytest.fixture(scope="session")
def zoo(request, tmp_path_factory):
    """From a model_type to the folder of its tiny checkpoint. Tests must not change it."""
    root = Path(request.config.getoption("--zoo") or tmp_path_factory.mktemp("zoo"))

    def make(model_type):
        import transformers

        if model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
        return zoo_in(root)(model_type)

    return make


@pytest.fixture(scope="session")
def published(zoo, tmp_path_factory):
    """From the name of a published form to its folder and its `Release`. Tests must not change them."""

    @cache
    def make(name):
        release = (FORMS | UNREAD_FORMS)[name](zoo)
        return release.save(tmp_path_factory.mktemp("published") / name), release

    return make


@pytest.fixture(scope="session")
def converted(tmp_path_factory, qwen, family):
    """From a format and other options to a quantized folder, made once."""

    @cache
    def make(fmt, name=None, **options):
        folder = tmp_path_factory.mktemp("converted") / str(fmt)
        moeconv.quantize(family(name)[0] if name else qwen, folder, format=fmt, device="cpu", **options)
        return folder

    return make


@pytest.fixture
def simulated(monkeypatch):
    """Makes the flat FlashInfer functions run on the CPU, and returns their module."""
    modules = simulated_modules()
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("moeconv.kernels.flashinfer.library.FlashInferCaller.unavailable", lambda *_: None)
    return modules["flashinfer"].fused_moe


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the real client at a Hub on loopback, with an empty cache, a writer's token and no waiting."""
    server = Hub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setenv("HF_TOKEN", WRITER)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def speaking(tmp_path_factory, family):
    """From a key of `SETTINGS` to a copy of that model with a tokenizer."""
    return cache(lambda name: with_tokenizer(family(name)[0], tmp_path_factory.mktemp("speaking") / name))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """One to calibrate on, and another to measure on."""
    paths = [tmp_path_factory.mktemp("text") / name for name in ("seen.txt", "unseen.txt")]
    for seed, path in enumerate(paths):
        path.write_text(babble(5000, seed))
    return paths


@pytest.fixture(scope="session")
def whole_nvfp4(tmp_path_factory, speaking, texts):
    """Attention too is NVFP4, with measured input scales."""
    options = {"calibration": texts[0], "rounding": "search", "samples": 2, "sequence_length": 16, "device": "cpu"}
    folder = tmp_path_factory.mktemp("whole-nvfp4")
    moeconv.quantize(speaking("qwen3_moe"), folder, recipe="qwen3-mxfp8", format="nvfp4", **options)
    return folder


def pytest_addoption(parser):
    parser.addoption("--without-extras", action="store_true", help="Skip the tests that import an absent extra.")
    parser.addoption(
        "--all-families", action="store_true", help="Test every family of the zoo, not only the first tier."
    )
    parser.addoption("--zoo", metavar="FOLDER", help="Keep the zoo's checkpoints here, and reuse them.")


def pytest_generate_tests(metafunc):
    """A test that takes `model_type` runs for each family of the zoo."""
    if "model_type" in metafunc.fixturenames and "zoo" in metafunc.fixturenames:
        every_family = metafunc.config.getoption("--all-families")
        metafunc.parametrize("model_type", sorted(FAMILIES) if every_family else FIRST_TIER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    error = call.excinfo and (call.excinfo.value.__cause__ or call.excinfo.value)
    if item.config.getoption("--without-extras") and isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"{error.name} is not installed")
    return report
