"""Whole jobs on the GPU, with the kernel check on."""

import pytest
import torch

import moeconv
from moeconv.kernels.archs import arch_of
from moeconv.kernels.table import KERNELS
from moeconv.models.model import open_model
from moeconv.models.reference.moe import routed_output
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, make_qwen, read_json
from tests.support.commands import run
from tests.support.corpus import AGAINST_SOURCE, VALUES
from tests.support.faults import plant
from tests.support.moe_block import load_block
from tests.support.ranks import two_ranks
from tests.support.weights import FORMATS, gaussian, relative_error

ON_GPU = {"device": "cuda", "validate": "kernel"}


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_layer_of_qwen3_30b(fmt, tmp_path):
    has_kernel = any(kernel.takes(FORMATS[fmt]) and arch_of("cuda") in kernel.archs for kernel in KERNELS.values())
    source = make_qwen(tmp_path / "in", layers=1, experts=128, hidden=2048, intermediate=768, device="cuda")
    report = moeconv.quantize(source, tmp_path / "gpu", format=fmt, device="cuda")
    print("CHECK", fmt, report.checks[1].detail)
    assert report.backend == "triton" and [check.ran for check in report.checks[:2]] == [True, has_kernel]
    assert ("128 experts" if has_kernel else "No kernel takes") in report.checks[1].detail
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


def zero_one_expert(tensors):
    for name, tensor in tensors.items():
        if EXPERT in name:
            tensor.zero_()


def test_quantized_sources_and_an_all_zero_expert(converted, qwen, tmp_path):
    source = edited(qwen, tmp_path / "in", zero_one_expert)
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
    layer = moeconv.load_packed_layer(tmp_path / "packed", 1)
    model = open_model(source)
    tokens = gaussian(32, 256, scale=1)
    weights, ids = gaussian(32, 4, scale=1).float().softmax(-1).topk(2)
    expected = routed_output(load_block(model, model.layers[1]).routed, tokens, ids, weights)
    assert relative_error(layer(tokens.cuda(), ids.cuda(), weights.cuda()).cpu(), expected) < 0.06
    moeconv.unpack(tmp_path / "packed", tmp_path / "out")
    assert_same_tensors(load(tmp_path / "out"), load(source))


def test_an_update_reaches_a_captured_graph(qwen, converted):
    served = converted("fp8-block", kernel="cutlass", arch="sm90", packed=True)
    layer = moeconv.load_packed_layer(served, 1)
    inputs = gaussian(8, 256, scale=1).cuda(), torch.arange(16).view(8, 2).cuda() % 4, torch.ones(8, 2).cuda()
    before = layer(*inputs).clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    weights = {name: value.cuda() * (2 if "down" in name else 1) for name, value in load(qwen).items()}
    buffers = {f"model.layers.1.mlp.experts.{key}": value for key, value in layer.tensors.items()}
    assert all(tensor.is_cuda for _, tensor in moeconv.WeightSync(served)(weights.items(), out=buffers))
    graph.replay()
    assert relative_error(output, 2 * before) < 0.01


def test_bench(converted, tmp_path):
    result = run("bench", converted("fp8-block"), "--tokens", "1,64", "--kernel", "cutlass", "-o", tmp_path)
    assert result.exit_code == 0, result.output
    timings = read_json(tmp_path, "bench.json")["timings"]
    print(result.output)
    assert {timing["kernel"][:2] for timing in timings} == {"C3", "C1"}
    assert {timing["name"] for timing in timings} == {"cutlass-fp8-block", "cutlass-bf16"}
    assert (tmp_path / "bench.png").exists()
    for timing in timings:
        assert 0 < timing["error"] <= timing["limit"]
        assert min(timing["microseconds"]) > 0


def test_verify_reaches_the_kernel(qwen, converted):
    for fmt in ("fp8-block", "nvfp4"):
        result = moeconv.verify(converted(fmt), source=qwen, device="cuda")
        assert result.sound and all(check.ran for check in result.checks)


@pytest.mark.parametrize("name", ["one nan block scale", "swizzled mxfp8", "halves nvfp4", "two experts"])
def test_verify_finds_on_a_gpu_what_it_finds_on_a_cpu(qwen, converted, name, tmp_path):
    case = (VALUES | AGAINST_SOURCE)[name]
    result = moeconv.verify(case.build(converted, tmp_path), source=qwen, device="cuda")
    assert case.code in {finding.code for finding in result.findings}


def test_calibrating_and_evaluating(speaking, texts, tmp_path):
    source = speaking("qwen3_moe")
    short = {"sequence_length": 32, "device": "cuda"}

    def evaluated(folder, **options):
        return moeconv.evaluate(folder, source=source, text=texts[1], **options, **short).texts[0]

    kl = {}
    for rounding in ("search", "gptq"):
        options = {"calibration": texts[0], "samples": 150, "generated_samples": 2, "rounding": rounding}
        report = moeconv.quantize(source, tmp_path / rounding, format="nvfp4", validate="kernel", **options, **short)
        assert all(check.ran for check in report.checks)
        kl[rounding] = evaluated(report.output, weights_only=True).kl.value
    on_kernel = evaluated(report.output, kernel="auto")
    simulated = evaluated(report.output)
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
