"""`bench` on simulated kernels, with stand-ins for the GPU's clock and for the autotuner."""

import sys
from contextlib import nullcontext
from unittest import mock

import pytest

from tests.support.checkpoints import read_json
from tests.support.commands import run


@pytest.fixture
def autotuner(simulated, monkeypatch):
    module = mock.Mock()
    monkeypatch.setitem(sys.modules, "flashinfer.autotuner", module)
    sys.modules["flashinfer"].autotune = lambda *_, **__: nullcontext()
    return module.AutoTuner.get()


@pytest.fixture
def bench(converted, autotuner, monkeypatch, tmp_path):
    monkeypatch.setattr("moeconv.evaluation.bench.timing._microseconds", lambda call, device: 1.0)
    monkeypatch.setattr("moeconv.evaluation.bench.api.arch_of", lambda device: 90)
    monkeypatch.setattr("moeconv.evaluation.bench.api.draw", mock.Mock())
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "a simulated GPU")
    flags = ["--tokens", "1,8", "--kernel", "cutlass-fp8-block", "--device", "cpu", "-o", tmp_path]
    return lambda: run("bench", converted("fp8-block"), *flags)


def test_both_tactics_are_timed_beside_bf16(bench, tmp_path):
    result = bench()
    assert result.exit_code == 0
    assert "cutlass-fp8-block" in result.stdout
    assert "C3" not in result.stdout
    timings = read_json(tmp_path, "bench.json")["timings"]
    assert [(timing["kernel"], timing["name"], timing["tactic"]) for timing in timings] == [
        ("C3 (cutlass, fp8-block x fp8-block)", "cutlass-fp8-block", "default"),
        ("C3 (cutlass, fp8-block x fp8-block)", "cutlass-fp8-block", "tuned"),
        ("C1 (cutlass, bf16 x bf16)", "cutlass-bf16", "default"),
        ("C1 (cutlass, bf16 x bf16)", "cutlass-bf16", "tuned"),
    ]
    assert all(0 < timing["error"] <= timing["limit"] for timing in timings)


def test_w4a8_gets_input_scales_that_suit_the_tokens(bench, converted, tmp_path):
    assert (
        run(
            "bench", converted("int4a8"), "--tokens", "1,8", "--kernel", "cutlass", "--device", "cpu", "-o", tmp_path
        ).exit_code
        == 0
    )
    timing = read_json(tmp_path, "bench.json")["timings"][0]
    assert timing["name"] == "cutlass-int4-fp8"
    assert 0 < timing["error"] <= timing["limit"]


def test_a_wrong_output_fails(bench, simulated, tmp_path):
    simulated.cutlass_fused_moe = lambda *_, output, **__: output.zero_()
    result = bench()
    assert result.exit_code == 1
    assert "Wrong output from cutlass-fp8-block's default tactic" in result.stderr
    assert read_json(tmp_path, "bench.json")["wrong"][0] == "C3's default tactic"


def test_the_default_tactic_is_reported_alone_if_tuning_fails(bench, autotuner, tmp_path):
    autotuner.profiling_cache = {}
    assert bench().exit_code == 0
    report = read_json(tmp_path, "bench.json")
    assert {timing["tactic"] for timing in report["timings"]} == {"default"}
    assert report["notes"][0].startswith("cutlass-fp8-block could not be tuned")


def test_a_limit_is_noted_and_any_other_error_stops_it(bench, simulated):
    simulated.cutlass_fused_moe = mock.Mock(side_effect=RuntimeError("not in the slim build"))
    error = bench().stderr.splitlines()[-1]
    assert "No kernel ran" in error
    assert "could not run (not in the slim build)" in error

    simulated.cutlass_fused_moe = mock.Mock(side_effect=KeyError("output"))
    result = bench()
    assert result.exit_code == 1
    assert "no known reason" in result.stderr
    assert "No kernel ran" not in result.stderr
