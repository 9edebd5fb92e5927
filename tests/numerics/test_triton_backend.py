import pytest
import torch

from moeconv import MoeconvError
from moeconv.numerics.backends import BACKENDS, load_backend
from moeconv.numerics.formats import all_formats
from moeconv.numerics.rounding import Rounding
from tests.support.weights import assert_same_bytes, awkward, every_readable_scheme, gaussian, quantized

DEVICE = BACKENDS["triton"].devices[0]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(("columns", "dtype"), [(1, torch.float16), (150, torch.float32), (4200, torch.bfloat16)])
@pytest.mark.parametrize("name", ["fp8-channel", "int8"])
def test_a_scale_for_each_row_at_any_width(name, columns, dtype, power_of_two):
    fmt = all_formats()[name]
    rounding = Rounding(power_of_two=power_of_two)
    weights = awkward(dtype, columns=columns)[:, 127:132]
    expected = quantized(weights, fmt, rounding, "torch")
    actual = quantized(weights.to(DEVICE), fmt, rounding, "triton")
    assert_same_bytes(actual, expected)
    for result in (actual, expected):
        result.codes.view(torch.uint8)[:, 3, :16] = 0x77
    measured = load_backend("triton").measure(weights.to(DEVICE), actual)
    reference = load_backend("torch").measure(weights, expected)
    torch.testing.assert_close(vars(measured), vars(reference), rtol=1e-4, atol=1e-30)


@every_readable_scheme
@pytest.mark.parametrize("bad_value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_a_scale_and_in_the_flag(fmt, rounding, bad_value):
    triton = load_backend("triton")
    weights = gaussian(2, 4, 128).to(DEVICE)
    flags = torch.zeros(2, dtype=torch.int32, device=DEVICE)

    def finite_scales_per_matrix(flag):
        if fmt.coding.global_scale:
            return triton.amax(weights, flags, flag).isfinite().tolist()
        _, scales = triton.encode(weights, fmt.coding, rounding, None, flags, flag)
        return fmt.coding.scale.decode(scales).isfinite().flatten(1).all(1).tolist()

    assert finite_scales_per_matrix(flag=0) == [True, True]
    weights[1, 2, 37] = bad_value
    are_finite = finite_scales_per_matrix(flag=1)
    assert flags.tolist() == [0, 1]
    if BACKENDS["triton"].supports(fmt.coding, rounding):  # torch encodes the rest, and promises nothing of its scales
        assert are_finite == [True, False]


def test_the_reduction_that_gpus_use_keeps_a_nan(monkeypatch):
    """The interpreter normally takes a quicker way to the same result."""
    if DEVICE == "cpu":
        monkeypatch.setattr("moeconv.numerics.backends.triton_math.INTERPRETED", False)
    fmt = all_formats()["mxfp8"]
    weights = gaussian(1, 2, 64)
    _, expected = load_backend("torch").encode(weights, fmt.coding, Rounding(), None)
    weights[0, 1, 5] = torch.nan
    expected[0, 1, 0] = 255
    _, scales = load_backend("triton").encode(weights.to(DEVICE), fmt.coding, Rounding(), None)
    assert torch.equal(scales.cpu(), expected)


@pytest.mark.parametrize(("capability", "native"), [((8, 6), False), ((8, 9), False), ((9, 0), True), ((12, 0), True)])
def test_sm89_takes_the_integer_path(capability, native, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    assert load_backend("triton").has_native_fp8.__wrapped__(torch.device("cuda")) == native


@pytest.mark.parametrize("compiler", [None, "absent-cc", "/bin/false"])
def test_a_host_that_cannot_build_the_launcher(compiler, monkeypatch, tmp_path):
    """The launch here builds a C module with Triton's own code, as the first launch on a GPU does."""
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
