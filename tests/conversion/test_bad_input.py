import errno
import os
import shutil

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, make_qwen
from tests.support.weights import FORMATS

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"


def without(part_of_name):
    def remove(tensors):
        for name in list(tensors):
            if part_of_name in name:
                del tensors[name]

    return remove


@pytest.fixture
def refused(tmp_path):
    def check(source, message, **options):
        with pytest.raises(MoeconvError, match=message):
            moeconv.quantize(source, tmp_path / "out", **{"format": "mxfp8", "device": "cpu"} | options)
        assert not (tmp_path / "out").exists()

    return check


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "copy")


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_weight_that_is_not_finite(qwen, refused, tmp_path, fmt, value, backend):
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.up_proj.weight"][5, 7].fill_(value))
    refused(
        source, rf"{EXPERT}.up_proj.weight holds a NaN or infinite weight, at \[5, 7\]", format=fmt, backend=backend
    )


def test_a_nan_in_a_stacked_or_a_copied_tensor(family, refused, tmp_path):
    stacked = "model.layers.1.block_sparse_moe.input_linear.weight"
    copied = "model.layers.0.self_attn.q_proj.weight"
    for name, detail in ((stacked, r" \(expert 3, up\)"), (copied, "")):
        source = edited(
            family("granitemoe")[0],
            tmp_path / name,
            lambda tensors, name=name: tensors[name].view(-1)[-1].fill_(torch.nan),
        )
        refused(source, f"{name}{detail} holds a NaN")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(f"{EXPERT}.down_proj.weight"), f"{EXPERT}.down_proj.weight is absent"),
        (without("1.mlp.experts.3"), "experts.3.gate_proj.weight"),
        (without("1.mlp.experts"), "layers.1.mlp.experts.0"),
        (without(".mlp."), "has no experts"),
        (lambda tensors: tensors.update({f"{EXPERT}.up_proj.weight": torch.zeros(64, 256)}), "has the shape"),
        (lambda tensors: tensors.update({f"{EXPERT}.up_proj.weight": torch.zeros(128, 256)}), "another dtype"),
        (lambda tensors: tensors.update({f"{EXPERT}.up_proj.bias": torch.zeros(128)}), "up_proj.bias.*does not guess"),
    ],
)
def test_faulty_experts(qwen, refused, tmp_path, change, message):
    refused(edited(qwen, tmp_path / "in", change), message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"lacks the shard {SHARD}"),
        (lambda folder: os.truncate(folder / SHARD, 50_000), f"{SHARD} is damaged: it is truncated"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (
            lambda folder: (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/"),
            "tokenizer.json is a Git LFS",
        ),
        (lambda folder: [(folder / name).unlink() for name in (SHARD, INDEX)], f"lacks the shard {SHARD}"),
        (lambda folder: [path.unlink() for path in folder.glob("model*")], "has no weights"),
        (lambda folder: [path.rename(f"{path}.bin") for path in [*folder.glob("model*")]], "does not read pickled"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    ],
)
def test_faulty_files(copy, refused, damage, message):
    damage(copy)
    refused(copy, message)


@pytest.mark.parametrize(
    ("fmt", "width", "remedy"), [("fp8-block", 192, "mxfp8"), ("mxfp4", 48, "nvfp4"), ("nvfp4", 24, "fp8")]
)
def test_a_width_that_the_format_cannot_hold(refused, tmp_path, fmt, width, remedy):
    refused(
        make_qwen(tmp_path / "in", intermediate=width), f"up_proj.weight has a width of {width}.*{remedy}", format=fmt
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "nvfp"}, "Did you mean nvfp4"),
        ({"format": None}, "Choose a format"),
        ({"max_shard_size": "lots"}, "not a size"),
        ({"device": "tpu"}, "Choose cpu"),
        ({"device": "cuda:99"}, "is not here"),
        ({"revision": "main"}, "no revisions"),
        ({"validate": "kernel"}, "needs a fused kernel.*the device is the CPU"),
        ({"rounding": "search"}, "absmax only"),
        ({"power_of_two_scales": True}, "option of fp8-block"),
        ({"kernel": "cutlass", "arch": "sm90"}, "limit of the kernels.*--kernel cutile --arch sm90"),
        ({"packed": True}, "--kernel"),
    ],
)
def test_wrong_options(qwen, refused, options, message):
    refused(qwen, message, **options)


def test_a_source_that_is_not_there(refused, tmp_path):
    refused(tmp_path / "nothing", "neither a folder nor a Hub id")


def test_a_disk_that_is_full_or_fills_up(qwen, refused, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        refused(qwen, "The disk that holds .*out is full")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10, 9, 1))
    refused(qwen, "is full: the output needs .* and 1 B is free")


def test_the_source_is_never_the_output(qwen, copy, tmp_path):
    (tmp_path / "link").symlink_to(copy)
    for output in (copy, tmp_path / "link", copy / "inside"):
        with pytest.raises(MoeconvError, match="never changes a source"):
            moeconv.quantize(copy, output, format="mxfp8", overwrite=True)
    assert_same_tensors(load(copy), load(qwen))


def test_an_output_folder_that_holds_something_else(qwen, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(MoeconvError, match=r"holds something else: thesis\.tex"):
        moeconv.quantize(qwen, tmp_path, format="mxfp8", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_an_earlier_output_goes_only_on_request_and_on_success(qwen, converted, tmp_path):
    output = shutil.copytree(converted("nvfp4"), tmp_path / "out")
    broken = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.up_proj.weight"].fill_(torch.nan))
    for source, overwrite, message in ((qwen, False, "--overwrite"), (broken, True, "NaN")):
        with pytest.raises(MoeconvError, match=message):
            moeconv.quantize(source, output, format="mxfp8", overwrite=overwrite)
        assert_same_tensors(load(output), load(converted("nvfp4")))
    report = moeconv.quantize(qwen, output, format="mxfp8", overwrite=True)
    assert sorted(path.name for path in output.iterdir()) == report.files
    assert "hf_quant_config.json" not in report.files
