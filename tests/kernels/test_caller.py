"""A new kernel is one caller and one row of the table. The toy kernel here owes nothing to FlashInfer."""

from dataclasses import replace

import pytest
import torch

import moeconv
from moeconv import GateError, MoeconvError
from moeconv.evaluation.bench.timing import time_kernel
from moeconv.evaluation.bench.workload import make_workload
from moeconv.kernels.caller import Caller
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layout import Layout
from moeconv.kernels.steps import TRANSPOSE
from moeconv.kernels.table import KERNELS
from moeconv.models.model import open_model
from tests.support.checkpoints import assert_same_tensors, load, read_json
from tests.support.weights import gaussian

MODULE = "model.layers.1.mlp.experts"
ON_TOY = {"kernel": "toy", "arch": "sm90", "device": "cpu"}


def toy_moe(tokens, ids, weights, w13, w13_scale, w2, w2_scale):
    """It takes transposed FP8 weights with gate first, and a scale for each expert."""
    fc1 = w13.float() * w13_scale[:, None, None]
    fc2 = w2.float() * w2_scale[:, None, None]
    gate, up = (tokens.float() @ fc1).chunk(2, -1)
    outputs = (torch.nn.functional.silu(gate) * up) @ fc2
    routed = outputs[ids.long(), torch.arange(len(ids))[:, None]]
    return (routed * weights[..., None]).sum(1).bfloat16()


class ToyIsBusy(Exception):
    pass


class ToyCaller(Caller):
    provider = "toy"
    error = None

    def unavailable(self, kernel, device):
        return None

    def entry_points(self, layer):
        return ["toy_moe"]

    def arguments(self, layer):
        return {
            "w13": layer.tensors["fc1_weight"],
            "w13_scale": layer.tensors["fc1_global_scale"],
            "w2": layer.tensors["fc2_weight"],
            "w2_scale": layer.tensors["fc2_global_scale"],
        }

    def run(self, layer, function, batch):
        if self.error:
            raise self.error
        return toy_moe(*batch, **layer.arguments)

    def known_cause(self, error):
        return "the toy is busy" if isinstance(error, ToyIsBusy) else None


@pytest.fixture
def toy(monkeypatch):
    kernel = Kernel(
        id="X1",
        name="toy-fp8-bf16",
        caller=ToyCaller(),
        weights="fp8",
        inputs="bf16",
        archs=(90,),
        layout=Layout(first="gate", weights=(TRANSPOSE,), hidden_multiple=96),
        activations=("swiglu",),
    )
    monkeypatch.setitem(KERNELS, kernel.id, kernel)
    return kernel


def test_the_kernel_check_runs_it(toy, qwen, tmp_path):
    report = moeconv.quantize(qwen, tmp_path / "out", format="fp8", validate="kernel", **ON_TOY)
    assert report.checks[1].ran
    assert "toy-fp8-bf16" in report.checks[1].detail
    assert all(0 < layer.kernel_error < toy.tolerance for layer in report.layers)


def test_the_kernel_check_catches_a_wrong_row(toy, qwen, monkeypatch, tmp_path):
    monkeypatch.setitem(KERNELS, toy.id, replace(toy, layout=replace(toy.layout, first="up")))
    with pytest.raises(GateError, match=r"toy_moe, kernel toy-fp8-bf16, .* gate and up are exchanged"):
        moeconv.quantize(qwen, tmp_path / "out", format="fp8", **ON_TOY)


def test_only_its_own_known_causes_let_a_run_go_on(toy, qwen, tmp_path):
    toy.caller.error = ToyIsBusy()
    check = moeconv.quantize(qwen, tmp_path / "unchecked", format="fp8", **ON_TOY).checks[1]
    assert not check.ran
    assert "the toy is busy" in check.detail

    toy.caller.error = RuntimeError("No valid tactics available")  # from FlashInfer, this would be a known limit
    with pytest.raises(MoeconvError, match="toy-fp8-bf16 failed for no known reason"):
        moeconv.quantize(qwen, tmp_path / "out", format="fp8", **ON_TOY)


def test_pack_uses_it(toy, converted, tmp_path):
    packed = tmp_path / "packed"
    moeconv.pack(converted("fp8"), packed, kernel="toy-fp8-bf16", arch="sm90", device="cpu", validate="kernel")
    assert read_json(packed)["quantization_config"]["layers"][MODULE]["kernel"] == "X1"

    layer = moeconv.load_packed_layer(packed, 1, device="cpu")
    assert layer.function == "toy_moe"
    assert layer.arguments["w13"].shape == (4, 288, 256)
    assert layer(gaussian(4, 256), torch.arange(4)[:, None], torch.ones(4, 1)).shape == (4, 256)

    moeconv.unpack(packed, tmp_path / "out")
    assert_same_tensors(load(tmp_path / "out"), load(converted("fp8")))


def test_bench_times_it_without_an_autotuner(toy, converted, monkeypatch, tmp_path):
    monkeypatch.setattr("moeconv.evaluation.bench.timing._microseconds", lambda call, device: 1.0)
    model = open_model(converted("fp8"))
    layer, spec = model.routed[0]
    experts = model.stored(spec).load(model.folder, range(spec.count), torch.device("cpu"))
    (timing,), notes = time_kernel(toy, experts, make_workload(model, layer, experts, [1, 8]), tmp_path)
    assert (timing.name, timing.tactic, notes) == ("toy-fp8-bf16", "default", [])
    assert 0 < timing.error <= timing.limit
