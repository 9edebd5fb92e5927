"""`w4afp8`, under both spellings of its config."""

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.models.model import open_model
from tests.support.checkpoints import EXPERT, assert_same_tensors, decode, load, qwen_config, qwen_tensors
from tests.support.findings import fault_codes, warning_codes
from tests.support.other_dialects import INPUT_SCALE
from tests.support.published import unquantized_linears, w4afp8
from tests.support.releases import Release

UP = f"{EXPERT}.up_proj"
MIX = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}
LAYERS = {
    "model.layers.0.mlp.experts": {"quant_algo": "W4A8_AWQ"},
    "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8_BLOCK_SCALES"},
}


@pytest.fixture
def release():
    release = w4afp8(Release(qwen_config(intermediate=256), qwen_tensors(intermediate=256)), r"_proj\.weight$")
    release.config["quantization_config"]["ignored_layers"] = unquantized_linears(release)
    return release


def in_modelopts_file(release, settings=MIX):
    del release.config["quantization_config"]
    release.files["hf_quant_config.json"] = {"quantization": settings}
    return release


@pytest.mark.parametrize("settings", [None, MIX, MIX | {"quantized_layers": LAYERS}])
def test_it_is_sound_and_decodes_to_its_values(release, settings, tmp_path):
    folder = (in_modelopts_file(release, settings) if settings else release).save(tmp_path / "source")
    assert (moeconv.inspect(folder).dialect, open_model(folder).formats) == ("w4afp8", ["fp8-block", "int4a8"])
    moeconv.dequantize(folder, tmp_path / "bf16", device="cpu")
    expected = release.unquantized() | {name: values.bfloat16() for name, values in release.values.items()}
    assert_same_tensors(load(tmp_path / "bf16"), expected)
    assert not fault_codes(moeconv.verify(folder, source=tmp_path / "bf16", engine="sglang"))
    in_vllm = fault_codes(moeconv.verify(folder, engine="vllm", headers_only=True))
    assert in_vllm == ({"unsupported"} if settings else set())


def test_convert_leaves_the_files_of_the_other_spelling_behind(release, tmp_path):
    in_modelopts_file(release).files["quant_cfg.json"] = MIX | {"quantized_layers": LAYERS}
    source = release.save(tmp_path / "source")
    assert "wrongly-skipped" not in warning_codes(moeconv.verify(source, headers_only=True))
    moeconv.convert(source, tmp_path / "moved", engine="vllm")
    assert not list((tmp_path / "moved").glob("*quant*"))


def test_known_codes(release, tmp_path):
    release.tensors[f"{UP}.weight"][0, :3] = torch.tensor([0x78, 0x0F, -0x7F])
    release.tensors[f"{UP}.weight_scale_inv"][0, 0] = 0.5
    assert open_model(release.save(tmp_path)).read(f"{UP}.weight")[0, :6].tolist() == [-4, 3.5, -0.5, 0, 0.5, -4]


def test_convert_keeps_every_value(release, tmp_path):
    report = moeconv.convert(release.save(tmp_path / "source"), tmp_path / "moved", dialect="compressed-tensors")
    assert "input scales are dropped" in report.warnings[0]
    moved = load(tmp_path / "moved")
    for name, values in release.values.items():
        assert torch.equal(decode(moved, name.removesuffix(".weight")).float(), values), name
    assert not [name for name in moved if name.endswith("input_scale")]
    assert open_model(tmp_path / "moved").formats == ["fp8-block", "int4a8"]


def test_its_input_scales_keep_their_range_in_another_format(release, tmp_path):
    moeconv.quantize(release.save(tmp_path / "source"), tmp_path / "new", format="nvfp4", dialect="modelopt")
    assert load(tmp_path / "new")[f"{UP}.input_scale"] * 6 * 448 == pytest.approx(448 * INPUT_SCALE)


def test_codes_with_an_offset_are_found(release, tmp_path):
    moeconv.dequantize(release.save(tmp_path / "sound"), tmp_path / "bf16", device="cpu")
    release.tensors[f"{UP}.weight"].view(torch.uint8).bitwise_xor_(0x88)
    assert fault_codes(moeconv.verify(release.save(tmp_path / "faulty"), source=tmp_path / "bf16")) == {"offset-twice"}


def test_only_vllm_reads_its_skip_list(release, tmp_path):
    linear = "model.layers.0.self_attn.o_proj"
    release.drop(f"{linear}.weight_scale_inv")
    release.tensors[f"{linear}.weight"] = release.values[f"{linear}.weight"].bfloat16()
    release.config["quantization_config"]["ignored_layers"].append(linear)
    findings = moeconv.verify(release.save(tmp_path), headers_only=True).findings
    assert [(item.tensor, item.engines) for item in findings if item.code == "not-skipped"] == [(linear, ["sglang"])]


def test_other_sizes_and_modelopts_own_w4a8_are_named_and_are_no_fault(release, tmp_path):
    release.config["quantization_config"]["group_size"] = 64
    with pytest.raises(MoeconvError, match=r"group_size 64.* cannot read"):
        moeconv.verify(release.save(tmp_path / "groups"))
    for name in release.matching(r"experts\..*weight$"):
        rows, columns = release.values[name].shape
        release.tensors[name] = torch.ones(rows // 2, columns, dtype=torch.uint8)
    with pytest.raises(MoeconvError, match="cannot read"):
        moeconv.verify(in_modelopts_file(release).save(tmp_path / "awq"))
