import pytest
import torch

from moeconv import MoeconvError
from moeconv.numerics.backends import load_backend
from moeconv.numerics.formats import all_formats
from moeconv.numerics.rounding import Rounding
from tests.support.weights import assert_same_bytes, awkward, quantized


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(("columns", "dtype"), [(1, torch.float16), (150, torch.float32), (1100, torch.bfloat16)])
def test_fp8_per_channel_at_any_width(columns, dtype, power_of_two):
    fmt, rounding, triton = all_formats()["fp8-channel"], Rounding(None, power_of_two), load_backend("triton")
    weights = awkward(dtype, columns=columns)[:, 117:]
    expected = quantized(weights, fmt, rounding, "torch")
    actual = quantized(weights.to(triton.DEVICES[0]), fmt, rounding, "triton")
    assert_same_bytes(actual, expected)
    for result in (actual, expected):
        result.codes.view(torch.uint8)[:, 3, :16] = 0x77
    measured = triton.measure(weights.to(triton.DEVICES[0]), actual)
    reference = load_backend("torch").measure(weights, expected)
    torch.testing.assert_close(vars(measured), vars(reference), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize(("capability", "native"), [((8, 6), False), ((8, 9), False), ((9, 0), True), ((12, 0), True)])
def test_sm89_takes_the_integer_path(capability, native, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    assert load_backend("triton").has_native_fp8.__wrapped__(torch.device("cuda")) == native


@pytest.mark.parametrize("compiler", [None, "absent-cc", "/bin/false"])
def test_a_host_that_cannot_build_the_launcher(compiler, monkeypatch, tmp_path):
    """A launch that builds its C module with Triton's own code, as the first launch on a GPU does."""
    from triton.runtime import build

    def launch(*arguments, **options):
        build.compile_module_from_src("int unused;", "launcher")

    triton = load_backend("triton")
    monkeypatch.setattr(triton.kernels, "amax", {(1, 1): launch})
    for name in ("PATH", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    try:
        with pytest.raises(MoeconvError, match=r"Install gcc .* --backend torch"):
            triton.amax(torch.ones(1, 2, 2))
    finally:
        if hasattr(build, "_find_compiler"):  # newer releases remember CC
            build._find_compiler.cache_clear()
    with pytest.raises(KeyError):  # any other failure keeps its type
        triton.amax(torch.ones(2, 2, 2))
