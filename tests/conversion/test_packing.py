import json
import shutil

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.models.model import open_model
from moeconv.models.reference.moe import routed_output
from tests.support import integers
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, read_json
from tests.support.moe_block import load_block
from tests.support.weights import gaussian, relative_error

MODULE = "model.layers.1.mlp.experts"
CASES = [
    ("fp8", None, {}, "cutlass", "sm90"),
    ("fp8-block", "glm4_moe", {}, "T2-blocked", "sm100"),
    ("mxfp8", "granitemoe", {"recipe": "qwen3-mxfp8"}, "trtllm", "sm100"),
    ("mxfp8", "nemotron_h", {}, "cutile", "sm90"),
    ("nvfp4", None, {"dialect": "compressed-tensors"}, "cutile", "sm120"),
    ("nvfp4", "nemotron_h", {}, "cutlass", "sm100"),
    ("nvfp4a16", "mixtral", {}, "trtllm-nvfp4", "sm100"),
    ("mxfp4", "gpt_oss", {}, "cutlass", "sm90"),
    ("mxfp4", "gpt_oss", {}, "trtllm", "sm100"),
    ("int4a8", None, {}, "cutlass", "sm90"),
    ("int4", None, {}, "trtllm", "sm100"),
    ("fp8-channel", None, {}, "trtllm", "sm100"),
]


def assert_restored(folder, original):
    assert_same_tensors(load(folder), load(original))
    for name in ("config.json", "hf_quant_config.json"):
        assert [path.read_bytes() for path in folder.glob(name)] == [path.read_bytes() for path in original.glob(name)]


@pytest.mark.parametrize(("fmt", "name", "options", "kernel", "arch"), CASES)
def test_pack_and_unpack(converted, fmt, name, options, kernel, arch, tmp_path):
    canonical = converted(fmt, name, **options)
    direct = converted(fmt, name, **options, kernel=kernel, arch=arch, packed=True)
    moeconv.pack(canonical, tmp_path / "packed", kernel=kernel, arch=arch)
    packed = load(tmp_path / "packed")
    expected = load(direct)
    kernel_scalars = [key for key in expected if ".fc" in key and key.endswith(("global_scale", "input_scale"))]
    for key in kernel_scalars:
        torch.testing.assert_close(packed[key], expected[key], rtol=2e-7, atol=0)  # a reciprocal may cost the last bit
        packed[key] = expected[key]
    assert_same_tensors(packed, expected)
    assert not any(".experts.0." in key for key in expected)
    assert not (direct / "hf_quant_config.json").exists()
    for source, output in ((tmp_path / "packed", tmp_path / "one"), (direct, tmp_path / "two")):
        moeconv.unpack(source, output)
        assert_restored(output, canonical)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4", "gpt_oss"])
def test_bf16_experts(family, name, tmp_path):
    moeconv.pack(family(name)[0], tmp_path / "packed", kernel="cutlass", arch="sm90")
    moeconv.unpack(tmp_path / "packed", tmp_path / "out")
    assert_restored(tmp_path / "out", family(name)[0])


def test_another_tools_scalars_and_config_come_back_exactly(converted, tmp_path):
    def vary(tensors):
        for key in tensors:
            if key.endswith("input_global_scale"):
                tensors[key] = tensors[key] * torch.rand(1)

    source = edited(converted("nvfp4", dialect="compressed-tensors"), tmp_path / "in", vary)
    (source / "config.json").write_bytes('\ufeff{"é": 1,\r\n'.encode() + (source / "config.json").read_bytes()[1:])
    moeconv.pack(source, tmp_path / "packed", kernel="trtllm", arch="sm100")
    moeconv.unpack(tmp_path / "packed", tmp_path / "out")
    assert_restored(tmp_path / "out", source)


def test_the_quantization_config(converted):
    config = read_json(converted("mxfp8", kernel="trtllm", arch="sm100", packed=True))["quantization_config"]
    assert config["layers"][MODULE]["kernel"] == "T3"
    assert (config["quant_method"], config["version"], config["arch"]) == ("moeconv_packed", 1, "sm100")
    assert config["layers"][MODULE]["steps"]["scale"] == [
        "interleave-halves",
        "shuffle-32",
        "pad-128x4",
        "swizzle-128x4",
    ]
    assert config["layers"][MODULE]["sizes"]["hidden"] == 256


@pytest.mark.parametrize(
    ("fmt", "name", "limit"),
    [
        ("mxfp8", None, 0.06),
        ("nvfp4", None, 0.25),
        ("mxfp4", "gpt_oss", 0.06),
        ("int4", None, 0.01),
        ("fp8-channel", None, 0.06),
    ],
)
def test_a_loaded_layer_computes_the_layer(converted, simulated, fmt, name, limit):
    layer = moeconv.load_packed_layer(converted(fmt, name, kernel="trtllm", arch="sm100", packed=True), 1, device="cpu")
    model = open_model(converted(fmt, name))
    tokens = gaussian(32, 256, scale=1)
    weights, ids = gaussian(32, 4, scale=1).float().softmax(-1).topk(2)
    expected = routed_output(load_block(model, model.layers[1]).routed, tokens, ids, weights)
    assert layer.function.endswith("_routed_moe")
    assert layer.arguments["top_k"] == 2
    assert relative_error(layer(tokens, ids, weights), expected) < limit


def test_a_static_kernel_needs_input_scales(converted):
    folder = converted("fp8", kernel="cutlass", arch="sm90", packed=True)
    with pytest.raises(MoeconvError, match="Pass input_scales"):
        moeconv.load_packed_layer(folder, MODULE).arguments  # noqa: B018
    scales = moeconv.load_packed_layer(folder, MODULE, input_scales=(0.5, 0.25)).arguments["quant_scales"]
    assert (scales[3], scales[1][0]) == (0.5, 4)
    with pytest.raises(MoeconvError, match="no packed layer 7"):
        moeconv.load_packed_layer(folder, 7)


def test_a_loaded_w4a8_layer_undoes_its_input_scales_as_bf16_holds_them(converted, simulated):
    folder = converted("int4a8", kernel="cutlass", arch="sm90", packed=True)
    layer = moeconv.load_packed_layer(folder, 1, device="cpu", input_scales=(0.013, 0.0071))
    _, _, fc1_factors, fc2_factors, _, _, fc1_alpha, fc2_alpha = layer.arguments["quant_scales"]
    torch.testing.assert_close(fc1_factors[:4] * fc1_alpha, torch.ones(4), rtol=2e-7, atol=0)
    torch.testing.assert_close(fc2_factors[:4] * fc2_alpha, torch.ones(4), rtol=2e-7, atol=0)
    model = open_model(converted("int4a8"))
    tokens = gaussian(32, 256, scale=1)
    weights, ids = gaussian(32, 4, scale=1).float().softmax(-1).topk(2)
    expected = routed_output(load_block(model, model.layers[1]).routed, tokens, ids, weights)
    assert relative_error(layer(tokens, ids, weights), expected) < 0.06


def test_int4_scales_that_packing_would_round_are_refused(converted, tmp_path):
    def to_float16(tensors):
        tensors.update({name: tensor.half() for name, tensor in tensors.items() if name.endswith("weight_scale")})

    source = edited(converted("int4"), tmp_path / "in", to_float16)
    on_blackwell = {"kernel": "trtllm", "arch": "sm100", "device": "cpu"}
    with pytest.raises(MoeconvError, match=r"weight_scale is F16, .* run `moeconv dequantize`"):
        moeconv.pack(source, tmp_path / "out", **on_blackwell)
    moeconv.dequantize(source, tmp_path / "bf16", device="cpu")
    moeconv.quantize(tmp_path / "bf16", tmp_path / "out", format="int4", packed=True, **on_blackwell)
    assert load(tmp_path / "out")[f"{MODULE}.fc1_scale"].dtype == torch.bfloat16


def test_integers_with_parts_that_no_kernel_takes_are_refused(qwen, tmp_path):
    on_hopper = {"kernel": "cutlass", "arch": "sm90", "device": "cpu"}
    gptq, _ = integers.write(qwen, tmp_path / "gptq", integers.gptq_config(), integers.gptq)
    with pytest.raises(MoeconvError, match=r"No kernel takes \S+, so `unpack` could not restore it"):
        moeconv.pack(gptq, tmp_path / "out", **on_hopper)
    awq, _ = integers.write(qwen, tmp_path / "awq", integers.awq_config(), integers.awq, symmetric=False)
    with pytest.raises(MoeconvError, match=r"No cutlass kernel takes these \S+ experts"):
        moeconv.pack(awq, tmp_path / "out", **on_hopper)


def test_what_cannot_be_packed(converted, tmp_path):
    up_scale = f"{EXPERT}.up_proj.weight_scale_2"
    unequal = edited(converted("nvfp4"), tmp_path / "in", lambda tensors: tensors[up_scale].mul_(2))
    for source, kernel, message in (
        (unequal, "cutile", "expert 2: gate and up have different global scales"),
        (converted("mxfp4", "gpt_oss"), "cutile", "cutile-mxfp4-bf16 takes no biases. That is a limit of the kernels"),
        (converted("mxfp8", kernel="cutile", arch="sm90", packed=True), "cutile", "Run `moeconv unpack`"),
    ):
        with pytest.raises(MoeconvError, match=message):
            moeconv.pack(source, tmp_path / "out", kernel=kernel, arch="sm90")
    with pytest.raises(MoeconvError, match="is not packed"):
        moeconv.unpack(converted("mxfp8"), tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"first_half": "gate"', '"first_half": "up"', "other steps"),
        ('"U3"', '"X"', "damaged"),
    ],
)
def test_a_changed_quantization_config_is_refused(converted, old, new, message, tmp_path):
    folder = shutil.copytree(converted("mxfp8", kernel="cutile", arch="sm90", packed=True), tmp_path / "in")
    (folder / "config.json").write_text(json.dumps(read_json(folder)).replace(old, new))
    with pytest.raises(MoeconvError, match=message):
        moeconv.unpack(folder, tmp_path / "out")
