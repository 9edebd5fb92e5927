"""Our integer and per-row bytes mean the same to compressed-tensors, and we decode other tools' as they do."""

import pytest
import torch

import moeconv
from moeconv.models.model import open_model
from tests.support.checkpoints import load, quantization_config
from tests.support.findings import fault_codes, warning_codes
from tests.upstream.integer_outputs import AUTO_ROUND, LLM_COMPRESSOR, make

# No engine loads these as the tool writes them.
UNSUPPORTED = ("W4AFP8", "as-gptq-asym")
FOLDED = ("awq", "smoothquant")


@pytest.fixture(scope="module")
def real(speaking, tmp_path_factory):
    root = tmp_path_factory.mktemp("integer-outputs")
    return lambda name: make(name, speaking("qwen3_moe"), root)


def quantized_modules(folder):
    """Yields the tensors of each quantized module by suffix, and our values for it."""
    tensors, model = load(folder), open_model(folder)
    modules = {name.rpartition(".")[0] for name in tensors if name.endswith((".weight_scale", ".scales"))}
    assert modules
    for module in sorted(modules):
        parts = {name.rpartition(".")[2]: value for name, value in tensors.items() if name.startswith(f"{module}.")}
        yield parts, model.read(f"{module}.weight")


def assert_the_library_decodes_alike(folder):
    """Returns the library's reading of the config's one group. In float32, neither side rounds a product."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(quantization_config(folder))
    (group,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    for parts, ours in quantized_modules(folder):
        parts["weight_scale"] = parts["weight_scale"].float()
        assert torch.equal(compressor.decompress(parts, group)["weight"].float(), ours)
    return group


@pytest.mark.parametrize(
    ("fmt", "group_size", "preset"),
    [
        ("int4", 32, "W4A16"),
        ("int4", 64, "W4A16"),
        ("int4", 128, "W4A16"),
        ("int4a8", None, "W4AFP8"),
        ("int8", None, "W8A8"),
        ("fp8-channel", None, "FP8_DYNAMIC"),
    ],
)
def test_our_output_is_the_librarys_preset(converted, fmt, group_size, preset):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    group = assert_the_library_decodes_alike(converted(fmt, group_size=group_size, attention=fmt))
    expected = quantization.preset_name_to_scheme(preset, ["Linear"])
    if group_size:
        expected.weights.group_size = group_size
    assert (group.weights, group.input_activations) == (expected.weights, expected.input_activations)


def assert_only_real_faults(name, folder, source):
    expected = {"unsupported"} if name in UNSUPPORTED else set()
    assert fault_codes(moeconv.verify(folder, device="cpu")) == expected
    compared = moeconv.verify(folder, source=source, device="cpu")
    assert fault_codes(compared) == expected
    assert ("scales-folded" in warning_codes(compared)) == (name in FOLDED)


@pytest.mark.parametrize("name", LLM_COMPRESSOR)
def test_llm_compressor(real, speaking, name):
    pytest.importorskip("llmcompressor")
    assert_the_library_decodes_alike(real(name))
    assert_only_real_faults(name, real(name), speaking("qwen3_moe"))


def as_auto_round_decodes(parts, config, shape):
    """By the layers that AutoRound itself runs such a checkpoint with."""
    from auto_round.experimental.qmodules.mx import MXFP4QuantLinear, MXFP8QuantLinear
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round.schemes import QuantizationScheme
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    rows, columns = shape
    bits, group_size = config["bits"], config["group_size"]
    if config["data_type"] == "mx_fp":
        layer_class = MXFP4QuantLinear if bits == 4 else MXFP8QuantLinear
        scheme = QuantizationScheme(bits=bits, group_size=group_size, data_type="mx_fp")
        layer = layer_class(columns, rows, scheme, dtype=torch.float32)
        layer.load_state_dict(parts)
        return layer.dequant_weight_online().float()
    if "awq" in config.get("packing_format", config["quant_method"]):
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), bits, group_size).T
    layer = QuantLinear(bits, group_size, columns, rows, bias=False)
    # That layer follows a g_idx only in square matrices, and AutoRound writes none that is out of order.
    in_order = torch.arange(columns) // group_size
    assert torch.equal(parts.pop("g_idx", in_order), in_order)
    layer.load_state_dict(parts)
    return layer.float()(torch.eye(columns)).T


@pytest.mark.parametrize("name", AUTO_ROUND)
def test_auto_round(real, speaking, name, tmp_path):
    pytest.importorskip("auto_round")
    folder = real(name)
    for parts, ours in quantized_modules(folder):
        assert torch.equal(as_auto_round_decodes(parts, quantization_config(folder), ours.shape), ours)
    assert_only_real_faults(name, folder, speaking("qwen3_moe"))

    moeconv.convert(folder, tmp_path, dialect="compressed-tensors")
    for (_, before), (_, after) in zip(quantized_modules(folder), quantized_modules(tmp_path), strict=True):
        assert torch.equal(before, after)
    if "mx" not in name:
        assert_the_library_decodes_alike(tmp_path)
