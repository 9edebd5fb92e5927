"""No command turns a faulty source into an output that looks valid."""

import re
import shutil

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import EXPERT, edited, make_qwen, quantization_config
from tests.support.commands import run
from tests.support.corpus import DOWN, STRUCTURE, UP, VALUES
from tests.support.edits import add, change_all, declare, drop, scale

JOBS = {
    "quantize": lambda source, output: moeconv.quantize(source, output, format="mxfp8", device="cpu"),
    "convert": lambda source, output: moeconv.convert(source, output, dialect="compressed-tensors"),
    "dequantize": lambda source, output: moeconv.dequantize(source, output, device="cpu"),
    "pack": lambda source, output: moeconv.pack(source, output, kernel="cutile", arch="sm90", device="cpu"),
}
COMPRESSED_TENSORS = {"dialect": "compressed-tensors"}


@pytest.fixture
def refused(tmp_path):
    def check(job, source, message):
        with pytest.raises(MoeconvError, match=message):
            JOBS[job](source, tmp_path / "out")
        assert not (tmp_path / "out").exists()

    return check


def zero_the_tail(shard, count):
    with shard.open("r+b") as file:
        file.seek(-count, 2)
        file.write(bytes(count))


@pytest.mark.parametrize("job", JOBS)
def test_an_unfinished_download(converted, refused, job, tmp_path):
    source = edited(converted("nvfp4"), tmp_path / "in")
    zero_the_tail(source / "model.safetensors", 40_037)
    refused(job, source, "model.safetensors ends in 40,0.. bytes of zeros.*Download or copy the shard again")


@pytest.mark.parametrize("name", ["mlp.gate", "self_attn.k_proj", "input_layernorm", "model.norm", "lm_head"])
def test_a_tensor_that_cannot_be_all_zeros(qwen, refused, name, tmp_path):
    source = edited(qwen, tmp_path / "in", change_all(f"{name}.weight", torch.zeros_like))
    refused("quantize", source, f"holds only zeros for .*{name}.weight")


@pytest.mark.parametrize(
    ("name", "warning"), [("o_proj", "only zeros for .*o_proj"), (f"{EXPERT}.up_proj", f"dead experts.*{EXPERT}")]
)
def test_zeros_that_may_be_meant_give_a_warning(qwen, name, warning, tmp_path):
    report = JOBS["quantize"](
        edited(qwen, tmp_path / "in", change_all(f"{name}.weight", torch.zeros_like)), tmp_path / "out"
    )
    assert re.search(warning, " ".join(report.warnings))


def test_a_tail_of_whole_rows_gives_a_warning(tmp_path):
    source = edited(
        make_qwen(tmp_path / "a"),
        tmp_path / "in",
        lambda tensors: tensors.update(padded=torch.ones(64, 256).bfloat16()),
    )
    zero_the_tail(source / "model.safetensors", 16 * 512)
    assert any("ends in 8,192 bytes of zeros" in line for line in JOBS["quantize"](source, tmp_path / "out").warnings)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", ["mlp.gate.", "layers.1.self_attn.o_proj", "o_proj", "lm_head", "embed_tokens"])
def test_an_absent_tensor(converted, refused, job, name, tmp_path):
    refused(job, edited(converted("nvfp4"), tmp_path / "in", drop(name)), "tensor-missing")


@pytest.mark.parametrize("name", VALUES)
def test_convert_refuses_what_verify_faults(converted, name, tmp_path):
    case = VALUES[name]
    source = case.build(converted, tmp_path / "in")
    dialect = "native" if quantization_config(source)["quant_method"] == "fp8" else "compressed-tensors"
    with pytest.raises(MoeconvError, match=case.code):
        moeconv.convert(source, tmp_path / "out", dialect=dialect)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["router not skipped", "mxfp8 scales named _inv", "e8m0-typed scales"])
def test_convert_still_mends_what_it_can(converted, name, tmp_path):
    moeconv.convert(STRUCTURE[name].build(converted, tmp_path / "in"), tmp_path / "out", dialect="native")
    assert moeconv.verify(tmp_path / "out").sound


@pytest.mark.parametrize("job", ["quantize", "dequantize"])
@pytest.mark.parametrize("name", ["swizzled nvfp4", "a global scale not inverted", "a zero scale"])
def test_a_fault_that_decoding_would_hide(converted, refused, job, name, tmp_path):
    refused(job, VALUES[name].build(converted, tmp_path / "in"), f"would decode to wrong values .{VALUES[name].code}")


@pytest.mark.parametrize(
    "change", [change_all("input_scale", torch.reciprocal), scale("model.layers.0.self_attn.o_proj.input_scale", 0)]
)
def test_quantize_does_not_inherit_a_wrong_input_scale(whole_nvfp4, change, tmp_path):
    with pytest.raises(MoeconvError, match=r"input.scale"):
        moeconv.quantize(edited(whole_nvfp4, tmp_path / "in", change), tmp_path / "out", format="nvfp4")


def test_quantize_mends_unequal_global_scales(converted, tmp_path):
    source = edited(converted("nvfp4"), tmp_path / "in", scale(f"{UP}.weight_scale_2", 1.1))
    moeconv.quantize(source, tmp_path / "out", format="nvfp4")
    assert moeconv.verify(tmp_path / "out").sound


def test_no_serve_command_is_printed_for_a_sources_own_fault(qwen, family, tmp_path):
    sources = {
        "weights-implausible": edited(qwen, tmp_path / "in", scale(f"{DOWN}.weight", 100)),
        "processor-missing": family("qwen3_vl_moe")[0],
    }
    for code, source in sources.items():
        text = run("quantize", source, "--format", "mxfp8", "-o", tmp_path / code).stdout
        assert f"FAULT in the source  {code}" in text and "vllm serve" not in text


def test_an_engine_that_a_fault_would_stop_gets_no_serve_command(converted, tmp_path):
    source = edited(converted("nvfp4"), tmp_path / "in", scale(f"{UP}.input_scale", 2))
    assert set(moeconv.convert(source, tmp_path / "a", dialect="modelopt").serve) == {"vllm", "sglang"}
    with pytest.raises(MoeconvError, match="input-scales-differ"):
        moeconv.convert(source, tmp_path / "b", engine="trtllm")


def transforms(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return declare(transform_config={"config_groups": {"R": {"type": "hadamard", "apply": steps}}})


def in_the_group(part=None, **settings):
    def change(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        table = group[part] if part else group
        table.update(settings)

    return change


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("key", "options", "change"),
    [
        ("transform_config", COMPRESSED_TENSORS, transforms("input", "weight_input")),
        ("transform_config", COMPRESSED_TENSORS, declare(transform_config="hadamard")),
        ("sparsity_config", COMPRESSED_TENSORS, declare(sparsity_config={"format": "sparse-24-bitmask"})),
        ("output_activations", COMPRESSED_TENSORS, in_the_group(output_activations={"num_bits": 8})),
        ("actorder", COMPRESSED_TENSORS, in_the_group("weights", actorder="group")),
        ("weights.rotated", COMPRESSED_TENSORS, in_the_group("weights", rotated=True)),
        ("pre_quant_scale", {"dialect": "modelopt"}, declare(pre_quant_scale=True)),
        ("hadamard_block_size", {}, declare(hadamard_block_size=32)),
    ],
)
def test_a_setting_that_we_cannot_carry(converted, refused, job, key, options, change, tmp_path):
    refused(job, edited(converted("mxfp8", **options), tmp_path / "in", config=change), f"sets .*{key}, which")


def test_settings_that_change_nothing_are_let_through(converted, tmp_path):
    harmless = declare(
        transform_config={}, sparsity_config={}, version="0.20.1", global_compression_ratio=None, new=False
    )
    source = edited(converted("mxfp8", **COMPRESSED_TENSORS), tmp_path / "in", config=harmless)
    assert not JOBS["dequantize"](source, tmp_path / "a").warnings
    folded = edited(source, tmp_path / "folded", config=transforms("weight_input", "weight_output"))
    assert "rotations are folded" in JOBS["dequantize"](folded, tmp_path / "b").warnings[0]


def test_an_unknown_setting_in_modelopts_own_file(converted, refused, tmp_path):
    source = shutil.copytree(converted("nvfp4"), tmp_path / "in")
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "rotation": "hadamard"}}')
    refused("dequantize", source, "sets rotation, which")


def test_eval_refuses_a_transform_that_it_would_not_apply(speaking, converted, texts, tmp_path):
    rotated = edited(converted("mxfp8", "qwen3_moe", **COMPRESSED_TENSORS), tmp_path, config=transforms("input"))
    with pytest.raises(MoeconvError, match="sets transform_config"):
        moeconv.evaluate(rotated, source=speaking("qwen3_moe"), text=texts[1], device="cpu")


@pytest.mark.parametrize("job", ["quantize", "convert", "dequantize"])
def test_a_tensor_that_only_one_engine_raises_on_is_a_fault_and_no_refusal(converted, job, tmp_path):
    source = edited(converted("nvfp4"), tmp_path / "in", add("v_head.weight", torch.ones(1, 256).bfloat16()))
    (fault,) = JOBS[job](source, tmp_path / "out").faults
    assert "v_head.weight" in fault and "vLLM" in fault
