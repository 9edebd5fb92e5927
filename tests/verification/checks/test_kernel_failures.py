"""Only a known limit or a missing installation lets a run go on without its kernel check."""

from unittest import mock

import pytest

import moeconv
from moeconv import GateError, MoeconvError

BLACKWELL = {"format": "mxfp8", "kernel": "trtllm", "arch": "sm100", "device": "cpu"}
KNOWN = [
    RuntimeError("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"),
    RuntimeError("Ninja build failed. Ninja output:\n/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found"),
    FileNotFoundError(2, "No such file or directory", "ninja"),
    AssertionError("Failed to get checksums.txt from somewhere"),
    RuntimeError("No valid config found for the given problem shape"),
]
UNKNOWN = [
    KeyError("fc1_scale"),
    TypeError("got an unexpected keyword argument 'gemm2_bias'"),
    AssertionError(),
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("Check failed: gemm2_bias must have shape [local_num_experts, hidden_size]."),
    RuntimeError("Ninja build failed. Ninja output:\nerror: expected a declaration"),
    ModuleNotFoundError("No module named 'moeconv.kernels.typo'"),
]


@pytest.mark.parametrize("error", KNOWN, ids=repr)
def test_a_known_cause_is_a_limit_and_no_fault(qwen, simulated, error, tmp_path):
    simulated.trtllm_fp8_block_scale_routed_moe = mock.Mock(side_effect=error)
    with pytest.raises(MoeconvError, match="needs a fused kernel"):
        moeconv.quantize(qwen, tmp_path / "out", validate="kernel", **BLACKWELL)
    check = moeconv.quantize(qwen, tmp_path / "again", **BLACKWELL).checks[1]
    assert not check.ran
    assert f"T3 (trtllm, mxfp8 x mxfp8) could not run ({str(error).splitlines()[-1]})" in check.detail


@pytest.mark.parametrize("error", UNKNOWN, ids=repr)
def test_any_other_error_stops_the_run(qwen, simulated, error, tmp_path):
    simulated.trtllm_fp8_block_scale_routed_moe = mock.Mock(side_effect=error)
    with pytest.raises(
        MoeconvError, match=rf"experts could not be checked.*{type(error).__name__}.*--validate weights"
    ):
        moeconv.quantize(qwen, tmp_path / "out", **BLACKWELL)
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize(
    "place",
    [
        "verification.checks.kernel.make_probes",
        "kernels.flashinfer.trtllm.TrtllmCaller.arguments",
        "kernels.flashinfer.trtllm.TrtllmCaller.first_call_warning",
    ],
)
def test_an_error_of_our_own_stops_the_run_and_verify(qwen, converted, simulated, place, monkeypatch, tmp_path):
    checkpoint = converted("mxfp8")
    monkeypatch.setattr("moeconv.verification.checks.kernel_check.arch_of", lambda _: 100)
    monkeypatch.setattr(f"moeconv.{place}", mock.Mock(side_effect=KeyError("fc1_scale")))
    with pytest.raises(MoeconvError, match="KeyError: 'fc1_scale'"):
        moeconv.quantize(qwen, tmp_path / "out", **BLACKWELL)
    with pytest.raises(MoeconvError, match="could not be checked") as failure:
        moeconv.verify(checkpoint, device="cpu")
    assert not isinstance(failure.value, GateError)
