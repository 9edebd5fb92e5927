"""The kernel check, on simulated kernels. tests/gpu has the same cases on real ones."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv import GateError, Progress
from moeconv.kernels.choice import KernelChoice
from moeconv.kernels.table import KERNELS
from moeconv.verification.checks.kernel import check_kernel
from moeconv.verification.checks.kernel_check import KernelCheck
from tests.support import integers
from tests.support.checkpoints import EXPERT, edited
from tests.support.experts import (
    CLAMPED,
    GEGLU,
    LATE_CLAMP,
    PLAIN_CLAMP,
    RELU2,
    SITU,
    SWIGLU,
    make_experts,
    with_faint_expert,
)
from tests.support.faults import plant

pytestmark = pytest.mark.usefixtures("simulated")

BLACKWELL = {"kernel": "trtllm", "arch": "sm100", "device": "cpu"}
SIMULATED_KERNELS = [kernel for kernel in KERNELS.values() if kernel.provider != "cutile" and kernel.id != "C4"]
LAYERS = [
    (CLAMPED, True, 320, 192),
    (RELU2, False, 384, 192),
    *((activation, False, 256, 128) for activation in (SWIGLU, GEGLU, PLAIN_CLAMP, LATE_CLAMP, SITU)),
]
VALID_CASES = [
    pytest.param(kernel, activation, biases, hidden, intermediate, id=f"{kernel.name}-{activation.kind}")
    for kernel in SIMULATED_KERNELS
    for activation, biases, hidden, intermediate in LAYERS
    if kernel.limit(activation, biases) is None
]


@pytest.mark.parametrize(("kernel", "activation", "biases", "hidden", "intermediate"), VALID_CASES)
def test_valid_experts_pass(kernel, activation, biases, hidden, intermediate):
    experts = make_experts(kernel.weights, 3, hidden, intermediate, activation, biases)
    errors = check_kernel(kernel, experts, "experts")
    assert errors.shape == (3,)
    assert 0 < errors.min() <= errors.max() < 0.7 * kernel.tolerance


@pytest.mark.parametrize(
    ("kernel_id", "fault"),
    [
        *(
            (kernel_id, fault)
            for kernel_id in ("C2", "C3", "C8", "T3", "T5", "T7", "T8")
            for fault in ("halves", "dead", "scale")
        ),
        ("T5", "nibbles"),
        ("T6", "nibbles"),
        *(("C8", fault) for fault in ("nibbles", "offset", "gather", "fold")),
        *(("T7", fault) for fault in ("nibbles", "offset", "interleave", "swizzle")),
        ("T8", "interleave"),
        ("T4", "interleave"),
        ("T5", "swizzle"),
        ("C5", "swizzle"),
        ("C2", "activation"),
    ],
)
def test_a_planted_fault_is_refused_and_named(kernel_id, fault, monkeypatch):
    kernel = KERNELS[kernel_id]
    diagnosis = plant(monkeypatch, fault)
    with pytest.raises(GateError, match=diagnosis):
        check_kernel(kernel, make_experts(kernel.weights, intermediate=256), "experts")


def test_a_faint_expert_is_not_blamed_for_a_scale_that_it_shares():
    experts = with_faint_expert(make_experts("int4a8"))
    assert check_kernel(KERNELS["C8"], experts, "experts").max() < 0.7 * KERNELS["C8"].tolerance
    with pytest.raises(GateError, match="expert 1"):
        check_kernel(replace(KERNELS["C8"], shares_fc2_scale=False), experts, "experts")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_int4_scales_that_bf16_cannot_hold(dtype):
    experts = make_experts("int4").map(lambda stack: replace(stack, block_scales=stack.block_scales.to(dtype) * 1.003))
    assert check_kernel(KERNELS["T7"], experts, "experts").max() < 0.7 * KERNELS["T7"].tolerance


@pytest.mark.parametrize(
    ("fmt", "arch", "label"),
    [
        ("int4a8", "sm90", "C8 (cutlass, int4a8 x fp8)"),
        ("int4-g128", "sm90", "C8 (cutlass, int4a8 x fp8)"),
        ("int4", "sm100", "T7 (trtllm, int4 x bf16)"),
        ("fp8-channel", "sm100", "T8 (trtllm, fp8-channel x fp8-token)"),
    ],
)
def test_the_kernels_for_groups_and_channels(qwen, tmp_path, fmt, arch, label):
    check = moeconv.quantize(qwen, tmp_path, format=fmt, validate="kernel", arch=arch, device="cpu").checks[1]
    assert check.ran and check.detail.startswith(f"{label} on CPU: 8 experts")


@pytest.mark.parametrize("fmt", ["int4", "int4-g64", "int8", "fp8-channel"])
def test_a_format_without_a_kernel_is_reported_as_unchecked(qwen, tmp_path, fmt):
    on_hopper = {"format": fmt, "arch": "sm90", "device": "cpu"}
    reason = f"No kernel takes these {fmt} experts on sm90"
    with pytest.raises(moeconv.MoeconvError, match=reason):
        moeconv.quantize(qwen, tmp_path / "refused", validate="kernel", **on_hopper)
    report = moeconv.quantize(qwen, tmp_path / "out", **on_hopper)
    assert not report.checks[1].ran and reason in report.checks[1].detail
    assert all(layer.kernel_error is None for layer in report.layers)


@pytest.mark.parametrize("symmetric", [True, False])
def test_verify_runs_a_kernel_on_gptq_only_without_zero_points(qwen, tmp_path, symmetric):
    config = integers.gptq_config(symmetric=symmetric)
    folder, _ = integers.write(
        qwen, tmp_path / "in", config, integers.gptq, symmetric=symmetric, signed_scales=symmetric
    )
    result = moeconv.verify(folder, device="cpu")
    (check,) = (check for check in result.checks if check.name == "kernel")
    assert "kernel-mismatch" not in {finding.code for finding in result.findings}
    assert check.ran == symmetric
    assert check.detail.startswith("C8" if symmetric else "No kernel takes")


@pytest.mark.parametrize("activation", [PLAIN_CLAMP, LATE_CLAMP, SITU])
def test_a_kernel_that_ignores_the_activations_constants(activation, monkeypatch):
    monkeypatch.setattr("moeconv.kernels.flashinfer.cutlass._ACTIVATION_ARGUMENTS", {})
    with pytest.raises(GateError):
        check_kernel(KERNELS["C1"], make_experts(None, activation=activation), "experts")


def scaled(function, factor):
    return lambda **arguments: function(**arguments)[0] * factor


def test_entry_points_that_disagree(simulated):
    simulated.trtllm_fp4_block_scale_moe = scaled(simulated.trtllm_fp4_block_scale_moe, 1.08)
    simulated.trtllm_fp4_block_scale_routed_moe = scaled(simulated.trtllm_fp4_block_scale_routed_moe, 0.92)
    with pytest.raises(GateError, match="apart on the same weights"):
        check_kernel(KERNELS["T5"], make_experts("nvfp4"), "experts")


def zero_one_expert(tensors):
    for name, tensor in tensors.items():
        if EXPERT in name:
            tensor.zero_()


def test_the_report_names_the_kernel_that_ran(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", zero_one_expert)
    report = moeconv.quantize(source, tmp_path / "out", format="nvfp4", validate="kernel", **BLACKWELL)
    check = report.checks[1]
    assert check.ran
    assert check.detail.startswith("T5 (trtllm, nvfp4 x nvfp4) on CPU: 8 experts")
    assert "trtllm-nvfp4" in check.detail
    assert all(0.05 < layer.kernel_error < 0.2 for layer in report.layers)


def test_a_failure_stops_the_run(qwen, tmp_path, monkeypatch):
    plant(monkeypatch, "dead")
    with pytest.raises(GateError, match=r"model.layers.0.mlp.experts, expert 2: .* is 1.00 off .* limit is 0.06"):
        moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", **BLACKWELL)
    assert not (tmp_path / "out").exists()

    check = moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", validate="weights", **BLACKWELL).checks[1]
    assert not check.ran
    assert check.detail == "--validate weights was given"


def test_nan_from_a_kernel_fails(simulated):
    simulated.cutlass_fused_moe = lambda *_, output, **__: output.fill_(torch.nan)
    with pytest.raises(GateError, match="inf off"):
        check_kernel(KERNELS["C1"], make_experts(None), "experts")


@pytest.mark.parametrize(
    ("kernel", "arch", "text"),
    [
        (None, None, "('auto', KernelChoice(kernel=None, arch=None))"),
        ("trtllm-nvfp4", "sm100", "('auto', KernelChoice(kernel='T5', arch=100))"),
    ],
)
def test_the_text_that_unfinished_conversions_hashed_stays(kernel, arch, text):
    assert repr(KernelCheck("auto", "cpu", KernelChoice.parse(kernel, arch), Progress()).identity) == text
