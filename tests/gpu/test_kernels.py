"""Every kernel that this GPU can run. With `-rP`, pytest shows the errors that docs/validation.md gives."""

import pytest

import moeconv
from moeconv import GateError
from moeconv.kernels.table import DENSE_KERNELS, KERNELS
from moeconv.verification.checks.kernel import check_kernel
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
    with_negative_scales,
)
from tests.support.faults import plant
from tests.support.layout_cases import CASES, known_answers
from tests.support.weights import gaussian, quantized, relative_error

LAYERS = {
    "aligned": {"hidden": 2048, "intermediate": 768, "activation": SWIGLU},
    "gpt-oss": {"hidden": 2880, "intermediate": 2880, "activation": CLAMPED},
    "nemotron": {"hidden": 2688, "intermediate": 1856, "activation": RELU2},
    "geglu": {"hidden": 2048, "intermediate": 768, "activation": GEGLU},
    "plain-clamp": {"hidden": 2048, "intermediate": 768, "activation": PLAIN_CLAMP},
    "late-clamp": {"hidden": 2048, "intermediate": 768, "activation": LATE_CLAMP},
    "situ": {"hidden": 2048, "intermediate": 768, "activation": SITU},
}


def runnable(kernel_id):
    kernel = (KERNELS | DENSE_KERNELS)[kernel_id]
    reason = kernel.unavailable("cuda")
    if reason:
        pytest.skip(reason)
    return kernel


@pytest.mark.parametrize("kernel_id", KERNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_valid_experts_pass(kernel_id, layer):
    kernel = runnable(kernel_id)
    biases = layer == "gpt-oss" and kernel.biases
    limit = kernel.limit(LAYERS[layer]["activation"], biases)
    if limit:
        pytest.skip(limit)
    experts = make_experts(kernel.weights, count=8, biases=biases, device="cuda", **LAYERS[layer])
    errors = check_kernel(kernel, experts, layer)
    print(f"ERROR {kernel.name} {layer} {errors.min():.4f} {errors.max():.4f}")
    assert 0 < errors.max() <= kernel.tolerance


@pytest.mark.parametrize(
    ("kernel_id", "fault"),
    [
        *(
            (kernel_id, fault)
            for kernel_id in ("C2", "C3", "C4", "C8", "U3", "U4", "U5", "T3", "T5", "T7", "T8", "C5")
            for fault in ("halves", "dead", "scale")
        ),
        *((kernel_id, fault) for kernel_id in ("U4", "T5") for fault in ("nibbles", "reciprocal", "swizzle")),
        ("C4", "nibbles"),
        *(("C8", fault) for fault in ("nibbles", "offset", "gather", "fold")),
        *(("T7", fault) for fault in ("nibbles", "offset", "interleave", "swizzle")),
        ("C2", "activation"),
    ],
)
def test_a_planted_fault_is_refused_and_named(kernel_id, fault, monkeypatch):
    kernel = runnable(kernel_id)
    experts = make_experts(kernel.weights, count=8, device="cuda", **LAYERS["aligned"])
    with pytest.raises(GateError, match=plant(monkeypatch, fault)) as failure:
        check_kernel(kernel, experts, "experts")
    print(f"FAULT {kernel.name} {fault} {failure.value}")


@pytest.mark.parametrize("kernel_id", ["C8"])
def test_a_faint_expert_is_not_blamed_for_a_scale_that_it_shares(kernel_id):
    kernel = runnable(kernel_id)
    experts = with_faint_expert(make_experts(kernel.weights, count=8, device="cuda", **LAYERS["aligned"]))
    errors = check_kernel(kernel, experts, "experts")
    print(f"ERROR {kernel.name} faint {errors.min():.4f} {errors.max():.4f}")
    assert 0 < errors.max() <= kernel.tolerance


@pytest.mark.parametrize("kernel_id", ["C8", "T7"])
def test_int4_scales_may_be_negative(kernel_id):
    kernel = runnable(kernel_id)
    experts = with_negative_scales(make_experts(kernel.weights, count=8, device="cuda", **LAYERS["aligned"]))
    errors = check_kernel(kernel, experts, "experts")
    print(f"ERROR {kernel.name} negative {errors.min():.4f} {errors.max():.4f}")
    assert 0 < errors.max() <= kernel.tolerance


def test_the_layouts_on_the_gpu():
    assert {case.key: case.packed_digest("cuda") for case in CASES} == known_answers()


@pytest.mark.parametrize("kernel_id", DENSE_KERNELS)
def test_the_dense_gemm(kernel_id):
    kernel = runnable(kernel_id)
    weight = quantized(gaussian(1, 640, 512).cuda(), "mxfp8", backend="triton")
    tokens = gaussian(64, 512).cuda()
    linear = moeconv.pack_mxfp8_linear(weight.codes[0], weight.block_scales[0], kernel=kernel.provider)
    assert relative_error(linear(tokens), tokens.float() @ weight.decode()[0].T) < kernel.tolerance
