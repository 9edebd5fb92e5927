"""Whole jobs on the GPU, with the kernel gate on."""

import pytest
import torch
from click.testing import CliRunner

import moeconv
from moeconv.cli import main
from moeconv.models.model import open_model
from moeconv.models.reference.loading import load_block
from moeconv.models.reference.moe import routed_output
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, make_qwen, read_json
from tests.support.corpus import AGAINST_SOURCE, VALUES
from tests.support.faults import plant
from tests.support.ranks import two_ranks
from tests.support.weights import FORMATS, gaussian, relative_error

ON_GPU = {"device": "cuda", "validate": "kernel"}


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_layer_of_qwen3_30b(fmt, tmp_path):
    source = make_qwen(tmp_path / "in", layers=1, experts=128, hidden=2048, intermediate=768, device="cuda")
    report = moeconv.quantize(source, tmp_path / "gpu", format=fmt, **ON_GPU)
    print("CHECK", fmt, report.checks[1].detail)
    assert report.backend == "triton" and all(check.ran for check in report.checks)
    assert "128 experts" in report.checks[1].detail
    moeconv.quantize(source, tmp_path / "cpu", format=fmt, device="cpu")
    assert_same_tensors(load(tmp_path / "gpu"), load(tmp_path / "cpu"))


@pytest.mark.parametrize(("name", "fmt"), [("gpt_oss", "mxfp4"), ("nemotron_h", "fp8-block"), ("nemotron_h", "nvfp4")])
def test_a_familys_own_activation_and_biases(family, converted, name, fmt, tmp_path):
    report = moeconv.quantize(family(name)[0], tmp_path, format=fmt, **ON_GPU)
    print("CHECK", name, report.checks[1].detail)
    assert_same_tensors(load(tmp_path), load(converted(fmt, name)))


def test_a_fault_or_a_nan_stops_the_run(qwen, tmp_path, monkeypatch):
    source = edited(qwen, tmp_path / "in", lambda tensors: tensors[f"{EXPERT}.up_proj.weight"][5, 7].fill_(torch.nan))
    for fmt in ("fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4"):
        with pytest.raises(moeconv.MoeconvError, match=f"{EXPERT}.up_proj.weight holds a NaN"):
            moeconv.quantize(source, tmp_path / "out", format=fmt, device="cuda", validate="weights")
    with pytest.raises(moeconv.GateError, match=plant(monkeypatch, "halves")):
        moeconv.quantize(qwen, tmp_path / "out", format="fp8-block", **ON_GPU)
    assert not (tmp_path / "out").exists()


def test_quantized_sources_and_an_all_zero_expert(converted, qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", lambda all: [each.zero_() for name, each in all.items() if EXPERT in name])
    for fmt in ("fp8", "fp8-block"):
        moeconv.quantize(source, tmp_path / fmt, format=fmt, **ON_GPU)
    for device in ("cuda", "cpu"):
        moeconv.quantize(converted("mxfp4"), tmp_path / device, format="nvfp4", device=device, validate="weights")
        moeconv.dequantize(tmp_path / device, tmp_path / f"{device}-bf16", device=device)
    assert_same_tensors(load(tmp_path / "cuda"), load(tmp_path / "cpu"))
    assert_same_tensors(load(tmp_path / "cuda-bf16"), load(tmp_path / "cpu-bf16"))


def test_pack_load_run_and_unpack(converted, tmp_path):
    source = converted("mxfp4", "gpt_oss")
    moeconv.pack(source, tmp_path / "packed", kernel="cutlass", **ON_GPU)
    layer, model = moeconv.load_packed_layer(tmp_path / "packed", 1), open_model(source)
    inputs = gaussian(32, 256, scale=1), *reversed(gaussian(32, 4, scale=1).float().softmax(-1).topk(2))
    expected = routed_output(load_block(model, model.layers[1]).routed, *inputs)
    assert relative_error(layer(*(each.cuda() for each in inputs)).cpu(), expected) < 0.06
    moeconv.unpack(tmp_path / "packed", tmp_path / "out")
    assert_same_tensors(load(tmp_path / "out"), load(source))


def test_an_update_reaches_a_captured_graph(qwen, converted):
    served = converted("fp8-block", kernel="cutlass", arch="sm90", packed=True)
    layer = moeconv.load_packed_layer(served, 1)
    inputs = gaussian(8, 256, scale=1).cuda(), torch.arange(16).view(8, 2).cuda() % 4, torch.ones(8, 2).cuda()
    before, graph = layer(*inputs).clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    weights = {name: value.cuda() * (2 if "down" in name else 1) for name, value in load(qwen).items()}
    buffers = {f"model.layers.1.mlp.experts.{key}": value for key, value in layer.tensors.items()}
    assert all(tensor.is_cuda for _, tensor in moeconv.WeightSync(served)(weights.items(), out=buffers))
    graph.replay()
    assert relative_error(output, 2 * before) < 0.01


def test_bench(converted, tmp_path):
    result = CliRunner().invoke(
        main, ["bench", str(converted("fp8-block")), "--tokens", "1,64", "--kernel", "cutlass", "-o", str(tmp_path)]
    )
    assert result.exit_code == 0, result.output
    timings = read_json(tmp_path, "bench.json")["timings"]
    assert {each["kernel"][:2] for each in timings} == {"C3", "C1"} and (tmp_path / "bench.png").exists()
    assert all(0 < each["error"] <= each["limit"] and min(each["microseconds"]) > 0 for each in timings)


def test_verify_reaches_the_kernel(qwen, converted):
    for fmt in ("fp8-block", "nvfp4"):
        result = moeconv.verify(converted(fmt), source=qwen, device="cuda")
        assert result.sound and all(check.ran for check in result.checks)


@pytest.mark.parametrize("name", ["one nan block scale", "swizzled mxfp8", "halves nvfp4", "two experts"])
def test_verify_finds_on_a_gpu_what_it_finds_on_a_cpu(qwen, converted, name, tmp_path):
    case = (VALUES | AGAINST_SOURCE)[name]
    assert case.code in {
        each.code for each in moeconv.verify(case.build(converted, tmp_path), source=qwen, device="cuda").findings
    }


def test_calibrating_and_evaluating(speaking, texts, tmp_path):
    source, kl, short = speaking("qwen3_moe"), {}, {"sequence_length": 32, "device": "cuda"}
    for rounding in ("search", "gptq"):
        given = {"calibration": texts[0], "samples": 150, "generated_samples": 2, "rounding": rounding}
        report = moeconv.quantize(source, tmp_path / rounding, format="nvfp4", validate="kernel", **given, **short)
        assert all(check.ran for check in report.checks)
        kl[rounding] = (
            moeconv.evaluate(report.output, source=source, text=texts[1], weights_only=True, **short).texts[0].kl.value
        )
    on_kernel, simulated = (
        moeconv.evaluate(report.output, source=source, text=texts[1], kernel=each, **short).texts[0]
        for each in ("auto", None)
    )
    assert kl["gptq"] < kl["search"] and kl["gptq"] < simulated.kl.value
    assert on_kernel.activations.startswith("kernel") and on_kernel.kl.value == pytest.approx(kl["gptq"], rel=0.3)
    report = moeconv.quantize(
        source, tmp_path / "bits", format="nvfp4", calibration=texts[0], samples=2, target_bits=6.5, **short
    )
    assert {layer.format for layer in report.layers} == {"nvfp4", "fp8-static"}


def test_two_ranks_on_gpus(qwen, converted, tmp_path):
    ((text, status),) = two_ranks(
        qwen, tmp_path, "torchrun", "--format", "fp8-block", "--device", "cuda", "--validate", "kernel"
    )
    assert status == 0 and "8 experts" in text, text
    assert_same_tensors(load(tmp_path), load(converted("fp8-block")))
