"""The kernel gate, on simulated kernels. tests/gpu has the same cases on real ones."""

import pytest
import torch

import moeconv
from moeconv import GateError
from moeconv.kernels.table import KERNELS
from moeconv.verification.checks.kernel import check_kernel
from tests.support.checkpoints import EXPERT, edited
from tests.support.experts import CLAMPED, GEGLU, RELU2, SWIGLU, make_experts
from tests.support.faults import plant

pytestmark = pytest.mark.usefixtures("simulated")
FORMS = [(SWIGLU, False, 256, 128), (CLAMPED, True, 320, 192), (RELU2, False, 384, 192), (GEGLU, False, 256, 128)]
SOUND = [
    pytest.param(kernel, *form, id=f"{kernel.id}-{form[0].kind}")
    for kernel in KERNELS.values()
    for form in FORMS
    if kernel.backend != "cutile" and kernel.id != "C4" and not kernel.limit(*form[:2])
]
BLACKWELL = {"kernel": "trtllm", "arch": "sm100", "device": "cpu"}


@pytest.mark.parametrize(("kernel", "activation", "biases", "hidden", "intermediate"), SOUND)
def test_sound_experts_pass(kernel, activation, biases, hidden, intermediate):
    errors = check_kernel(kernel, make_experts(kernel.weights, 3, hidden, intermediate, activation, biases), "experts")
    assert errors.shape == (3,) and 0 < errors.min() <= errors.max() < 0.7 * kernel.tolerance


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, fault) for name in ("C2", "C3", "T3", "T5") for fault in ("halves", "dead", "scale")),
        ("T5", "nibbles"),
        ("T6", "nibbles"),
        ("T4", "interleave"),
        ("T5", "swizzle"),
        ("C5", "swizzle"),
        ("C2", "activation"),
    ],
)
def test_a_planted_fault_is_refused_and_named(name, fault, monkeypatch):
    diagnosis = plant(monkeypatch, fault)
    with pytest.raises(GateError, match=diagnosis):
        check_kernel(KERNELS[name], make_experts(KERNELS[name].weights), "experts")


def test_entry_points_that_disagree(simulated):
    for name, factor in (("trtllm_fp4_block_scale_moe", 1.08), ("trtllm_fp4_block_scale_routed_moe", 0.92)):
        sound = getattr(simulated, name)
        setattr(simulated, name, lambda sound=sound, factor=factor, **given: sound(**given)[0] * factor)
    with pytest.raises(GateError, match="apart on the same weights"):
        check_kernel(KERNELS["T5"], make_experts("nvfp4"), "experts")


def test_the_report_names_the_kernel_that_ran(qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", lambda all: [each.zero_() for name, each in all.items() if EXPERT in name])
    report = moeconv.quantize(source, tmp_path / "out", format="nvfp4", validate="kernel", **BLACKWELL)
    assert report.checks[1].ran and report.checks[1].detail.startswith("T5 (trtllm, nvfp4 x nvfp4) on CPU: 8 experts")
    assert all(0.05 < layer.kernel_error < 0.2 for layer in report.layers)


def test_a_failure_stops_the_run(qwen, tmp_path, monkeypatch):
    plant(monkeypatch, "dead")
    with pytest.raises(GateError, match=r"model.layers.0.mlp.experts, expert 2: .* is 1.00 off .* limit is 0.06"):
        moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", **BLACKWELL)
    assert not (tmp_path / "out").exists()
    report = moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", validate="weights", **BLACKWELL)
    assert (report.checks[1].ran, report.checks[1].detail) == (False, "--validate weights was given")


def test_nan_from_a_kernel_fails(simulated):
    simulated.cutlass_fused_moe = lambda *_, output, **__: output.fill_(torch.nan)
    with pytest.raises(GateError, match="inf off"):
        check_kernel(KERNELS["C1"], make_experts(None), "experts")
