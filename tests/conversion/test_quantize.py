import shutil

import pytest
import torch

import moeconv
from tests.support.checkpoints import (
    EXPERT,
    assert_same_tensors,
    decode,
    edited,
    load,
    make_qwen,
    quantization_config,
    read_json,
)
from tests.support.weights import FORMATS, relative_error

E4M3, U8, F32 = torch.float8_e4m3fn, torch.uint8, torch.float32
NVFP4 = {
    "weight": (U8, (128, 128)),
    "weight_scale": (E4M3, (128, 16)),
    "weight_scale_2": (F32, ()),
    "input_scale": (F32, ()),
}
PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def int4_parts(group):
    return {
        "weight_packed": (torch.int32, (128, 32)),
        "weight_scale": (torch.bfloat16, (128, 256 // group)),
        "weight_shape": (torch.int64, (2,)),
    }


# What the engines take for a [128, 256] projection: config, tensors, and the error of Gaussian weights.
CONTRACT = {
    "fp8-block": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        {"weight": (E4M3, (128, 256)), "weight_scale_inv": (F32, (1, 2))},
        0.026,
    ),
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
        {"weight": (E4M3, (128, 256)), "weight_scale": (F32, ())},
        0.026,
    ),
    "mxfp8": (
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
        {"weight": (E4M3, (128, 256)), "weight_scale": (U8, (128, 8))},
        0.027,
    ),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, NVFP4, 0.081),
    "nvfp4a16": ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}, NVFP4, 0.081),
    "mxfp4": (
        {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized", "quantization_status": "compressed"},
        {"weight_packed": (U8, (128, 128)), "weight_scale": (U8, (128, 8))},
        0.111,
    ),
    "int4": (PACKED, int4_parts(32), 0.083),
    "int4-g64": (PACKED, int4_parts(64), 0.093),
    "int4-g128": (PACKED, int4_parts(128), 0.100),
    "int4a8": (PACKED, int4_parts(128), 0.100),
    "int8": (
        {"quant_method": "compressed-tensors", "format": "int-quantized"},
        {"weight": (torch.int8, (128, 256)), "weight_scale": (F32, (128, 1))},
        0.0067,
    ),
    "fp8-channel": (
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
        {"weight": (E4M3, (128, 256)), "weight_scale": (F32, (128, 1))},
        0.026,
    ),
}


def without_experts(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".experts." not in name}


@pytest.mark.parametrize("fmt", FORMATS)
def test_each_format_in_its_default_dialect(qwen, converted, fmt):
    config, parts, error = CONTRACT[fmt]
    source = load(qwen)
    output = load(converted(fmt))
    assert config.items() <= quantization_config(converted(fmt)).items()
    prefix = f"{EXPERT}.gate_proj."
    stored = {
        name.removeprefix(prefix): (tensor.dtype, tensor.shape)
        for name, tensor in output.items()
        if name.startswith(prefix)
    }
    assert stored == parts
    for name in (name for name in source if ".experts." in name):
        assert relative_error(decode(output, name.removesuffix(".weight")), source[name]) == pytest.approx(
            error, rel=0.06
        )
    assert_same_tensors(without_experts(output), without_experts(source))
    assert read_json(converted(fmt)) == read_json(qwen) | {"quantization_config": quantization_config(converted(fmt))}


def test_the_report_is_returned_and_stored(qwen, tmp_path):
    report = moeconv.quantize(qwen, tmp_path / "out", format="nvfp4", device="cpu")
    stored = read_json(tmp_path / "out", "moeconv-report.json")
    assert stored == report.to_dict()
    assert stored["report_version"] == 1
    assert stored["command"] == f"moeconv quantize {qwen} --format nvfp4 --device cpu --output {tmp_path / 'out'}"
    assert (report.source.model, report.input_scales, report.rounding) == (str(qwen), "estimated", "search")
    assert {"moeconv", "torch"} <= set(report.versions)
    assert [(check.name, check.ran) for check in report.checks] == [("weights", True), ("kernel", False)]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == report.files
    source = load(qwen)
    output = load(tmp_path / "out")
    errors = [
        relative_error(decode(output, f"{EXPERT}.{name}_proj"), source[f"{EXPERT}.{name}_proj.weight"])
        for name in ("gate", "up", "down")
    ]
    assert report.layers[1].expert_errors[2] == pytest.approx(max(errors), abs=1e-5)


def test_a_dry_run_predicts_the_output_and_writes_nothing(qwen, converted, tmp_path):
    report = moeconv.quantize(qwen, tmp_path / "out", format="mxfp8", dry_run=True)
    assert not list(tmp_path.iterdir())
    assert report.output_bytes == (converted("mxfp8") / "model.safetensors").stat().st_size
    assert report.free_bytes > 0
    assert not report.checks


def test_the_default_output_is_named_after_the_model(qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert moeconv.quantize(f"{qwen}/", format="MXFP8").output == "tiny-qwen-mxfp8"
    assert (tmp_path / "tiny-qwen-mxfp8" / "config.json").exists()


@pytest.mark.parametrize("fmt", ["nvfp4", "fp8-block"])
def test_shards_and_groups_change_no_value(qwen, converted, fmt, tmp_path):
    expected = load(converted(fmt))
    moeconv.quantize(qwen, tmp_path, format=fmt, max_shard_size="200kB", max_memory="500.7MB", device="cpu")
    shards = {path.name: path.stat().st_size for path in tmp_path.glob("*.safetensors")}
    assert len(shards) > 4 and max(shards.values()) <= 200_000
    assert set(read_json(tmp_path, "model.safetensors.index.json")["weight_map"].values()) == set(shards)
    assert_same_tensors(load(tmp_path), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_source_dtypes(dtype, tmp_path):
    source = load(make_qwen(tmp_path / "source", dtype=dtype))
    moeconv.quantize(tmp_path / "source", tmp_path / "out", format="mxfp8")
    output = load(tmp_path / "out")
    assert relative_error(decode(output, f"{EXPERT}.up_proj"), source[f"{EXPERT}.up_proj.weight"]) < 0.03
    assert output["lm_head.weight"].dtype == dtype


@pytest.mark.parametrize("widened", [f"{name}_proj" for name in ("gate", "down")])
def test_projections_in_different_dtypes(qwen, converted, widened, tmp_path):
    def widen(tensors):
        tensors.update({name: tensor.float() for name, tensor in tensors.items() if widened in name})

    source = edited(qwen, tmp_path / "in", widen)
    moeconv.quantize(source, tmp_path / "out", format="nvfp4", device="cpu")
    assert_same_tensors(load(tmp_path / "out"), load(converted("nvfp4")))


def test_side_files_travel_and_stale_ones_do_not(qwen, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "my modèl")
    wanted = [
        "tokenizer.json",
        "chat_template.jinja",
        "preprocessor_config.json",
        "modeling_x.py",
        "LICENSE",
        "more/a.jinja",
    ]
    for name in [*wanted, "pytorch_model.bin", "consolidated.safetensors", "original/w.pt", "params.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (tmp_path / "secret").write_text("secret")
    (source / "link.txt").symlink_to(tmp_path / "secret")
    (source / "config.json").write_bytes(b"\xef\xbb\xbf" + (source / "config.json").read_bytes() + b"\r\n")
    output = tmp_path / "öut put"
    report = moeconv.quantize(source, output, format="mxfp8")
    written = ["config.json", "model.safetensors", "model.safetensors.index.json", "moeconv-report.json"]
    assert {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()} == {*wanted, *written}
    assert all((output / name).read_text() == name for name in wanted)
    assert "link.txt" in report.warnings[0]
    assert "original/, consolidated.safetensors, params.json, pytorch_model.bin" in report.warnings[1]
    assert report.serve["vllm"] == f"vllm serve '{output}'"


@pytest.mark.parametrize("fmt", FORMATS)
def test_an_all_zero_expert(qwen, fmt, tmp_path):
    def zero_one_expert(tensors):
        for name, tensor in tensors.items():
            if EXPERT in name:
                tensor.zero_()

    source = edited(qwen, tmp_path / "in", zero_one_expert)
    moeconv.quantize(source, tmp_path / "out", format=fmt)
    output = load(tmp_path / "out")
    assert not decode(output, f"{EXPERT}.gate_proj").any()
    scales = [tensor for name, tensor in output.items() if "scale" in name and tensor.dtype != U8]
    assert all((scale.float() > 0).all() for scale in scales)
