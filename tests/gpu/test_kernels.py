"""Every kernel that this GPU can run. With `-rP`, pytest shows the errors that docs/validation.md gives."""

import pytest
import torch

import moeconv
from moeconv import GateError
from moeconv.kernels.layer import unavailable
from moeconv.kernels.table import DENSE_KERNELS, KERNELS
from moeconv.verification.checks.kernel import check_kernel
from tests.support.experts import CLAMPED, GEGLU, RELU2, SWIGLU, make_experts
from tests.support.faults import plant
from tests.support.layout_cases import CASES, known_answers, our_digest
from tests.support.weights import gaussian, quantized, relative_error

FORMS = {
    "aligned": (2048, 768, SWIGLU),
    "gpt-oss": (2880, 2880, CLAMPED),
    "nemotron": (2688, 1856, RELU2),
    "geglu": (2048, 768, GEGLU),
}


def runnable(name):
    kernel = (KERNELS | DENSE_KERNELS)[name]
    if reason := unavailable(kernel, torch.device("cuda")):
        pytest.skip(reason)
    return kernel


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("form", FORMS)
def test_sound_experts_pass(name, form):
    kernel, (hidden, intermediate, activation) = runnable(name), FORMS[form]
    biases = form == "gpt-oss" and kernel.biases
    if limit := kernel.limit(activation, biases):
        pytest.skip(limit)
    errors = check_kernel(
        kernel, make_experts(kernel.weights, 8, hidden, intermediate, activation, biases, "cuda"), form
    )
    print(f"ERROR {name} {form} {errors.min():.4f} {errors.max():.4f}")
    assert 0 < errors.max() <= kernel.tolerance


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(
            (name, fault)
            for name in ("C2", "C3", "C4", "U3", "U4", "U5", "T3", "T5", "C5")
            for fault in ("halves", "dead", "scale")
        ),
        *((name, fault) for name in ("U4", "T5") for fault in ("nibbles", "reciprocal", "swizzle")),
        ("C4", "nibbles"),
        ("C2", "activation"),
    ],
)
def test_a_planted_fault_is_refused_and_named(name, fault, monkeypatch):
    kernel, diagnosis = runnable(name), plant(monkeypatch, fault)
    with pytest.raises(GateError, match=diagnosis) as failure:
        check_kernel(kernel, make_experts(kernel.weights, 8, *FORMS["aligned"], device="cuda"), "experts")
    print(f"FAULT {name} {fault} {failure.value}")


def test_the_layouts_on_the_gpu():
    assert {case: our_digest(case, "cuda") for case in CASES} == known_answers()


@pytest.mark.parametrize("name", DENSE_KERNELS)
def test_the_dense_gemm(name):
    kernel = runnable(name)
    weight, tokens = quantized(gaussian(1, 640, 512).cuda(), "mxfp8", backend="triton"), gaussian(64, 512).cuda()
    linear = moeconv.pack_mxfp8_linear(weight.codes[0], weight.block_scales[0], kernel=kernel.backend)
    assert relative_error(linear(tokens), tokens.float() @ weight.decode()[0].T) < kernel.tolerance
