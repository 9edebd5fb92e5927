"""Families whose quantized experts the engines take only in stacks of the family's own.

The engines' loaders prove names and shapes. Here the values are read as the engines' code after the load reads them.
"""

import json
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from torch.nn.functional import silu

import moeconv
from moeconv import MoeconvError, WeightSync
from tests.support import encoders, releases
from tests.support.checkpoints import assert_same_tensors, decode, edited, load, quantization_config, read_json
from tests.support.lively import lively, skip_unless_all_families
from tests.support.published import inkling_nvfp4
from tests.support.text import with_text
from tests.support.weights import gaussian, relative_error

LARGEST = 6 * 448
ROWS = {"sequence_length": 16, "samples": 7, "device": "cpu"}


def matrix(codes, block_scales, global_scale):
    parts = {"m.weight": codes, "m.weight_scale": block_scales, "m.weight_scale_2": global_scale.double()}
    return decode(parts, "m")


def stack(codes, block_scales, global_scales):
    return torch.stack([matrix(*parts) for parts in zip(codes, block_scales, global_scales, strict=True)])


@dataclass
class Served:
    """A layer's experts as an engine computes with them."""

    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    input_scales: tuple[float, float] | None = None

    def __call__(self, tokens):
        return (silu(tokens @ self.gate.mT) * (tokens @ self.up.mT)) @ self.down.mT


class MuseSpark:
    """Gate is the first half of the rows, and has column 0 of the scalars. The largest input scale serves all."""

    layers = "model.language_model.layers"
    input_norm, gain_offset = "mlp.pre_expert_norm", 1

    @staticmethod
    def read(tensors, module):
        first, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        codes = tensors[first].chunk(2, 1)
        if tensors[first].dtype != torch.uint8:
            return Served(codes[0].double(), codes[1].double(), tensors[down].double())
        count = len(tensors[first])
        assert tensors[f"{first}_weight_scale_2"].shape == tensors[f"{first}_input_scale"].shape == (count, 2)
        assert tensors[f"{down}_weight_scale_2"].shape == tensors[f"{down}_input_scale"].shape == (count,)
        scales = tensors[f"{first}_weight_scale"].chunk(2, 1)
        return Served(
            *(stack(codes[half], scales[half], tensors[f"{first}_weight_scale_2"][:, half]) for half in (0, 1)),
            stack(tensors[down], tensors[f"{down}_weight_scale"], tensors[f"{down}_weight_scale_2"]),
            tuple(float(tensors[f"{name}_input_scale"].max()) for name in (first, down)),
        )


class Inkling:
    """Codes and block scales are both interleaved. An input scale is the stored amax over 448 * 6."""

    layers = "model.llm.layers"
    input_norm, gain_offset = "mlp_norm", 0

    @staticmethod
    def read(tensors, module):
        names = f"{module}.w13_weight", f"{module}.w2_weight"
        if tensors[names[0]].dtype != torch.uint8:
            first, down = (tensors[name].double() for name in names)
            return Served(first[:, 0::2], first[:, 1::2], down)
        first, down = (stack(tensors[name], tensors[f"{name}.scale"], tensors[f"{name}.scale2"]) for name in names)
        assert [tensors[f"{name}.original_shape"].tolist() for name in names] == [list(first.shape), list(down.shape)]
        input_scales = tuple(tensors[f"{name}.input_amax"].item() / LARGEST for name in names)
        return Served(first[:, 0::2], first[:, 1::2], down, input_scales)


FAMILIES = {"muse_spark": MuseSpark, "inkling_mm_model": Inkling}
each_family = pytest.mark.parametrize("name", FAMILIES)


def served(name, folder, layer=3):
    return FAMILIES[name].read(load(folder), f"{FAMILIES[name].layers}.{layer}.mlp.experts")


def faults(folder, **options):
    findings = moeconv.verify(folder, device="cpu", **options).findings
    return {finding.code for finding in findings if finding.severity == "fault"}


def last_layers(folder):
    path = folder / "recipe.toml"
    path.write_text("keep_first_layers = 2")
    return path


@pytest.fixture(scope="module")
def quantized(zoo, tmp_path_factory):
    """From a family to its output and the report. Two layers stay in BF16, and each expert is a group of its own."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "moeconv.models.budget.Budget.groups", lambda _, mlp: [range(e, e + 1) for e in range(mlp.count)]
            )
            options = {"format": "nvfp4", "recipe": last_layers(folder), "device": "cpu"}
            return folder / "out", moeconv.quantize(zoo(name), folder / "out", **options)

    return make


@each_family
def test_the_engines_decode_the_sources_weights(name, zoo, quantized):
    folder, report = quantized(name)
    assert {"vllm", "sglang"} <= report.serve.keys()
    source, output = served(name, zoo(name)), served(name, folder)
    for projection in ("gate", "up", "down"):
        for actual, expected in zip(getattr(output, projection), getattr(source, projection), strict=True):
            assert 0.05 < relative_error(actual, expected) < 0.1
    assert torch.equal(served(name, folder, layer=0).up, served(name, zoo(name), layer=0).up)

    # The norm before the experts bounds their input, and the scale is that bound rounded up to four bits.
    family = FAMILIES[name]
    gain = load(folder)[f"{family.layers}.3.{family.input_norm}.weight"].double() + family.gain_offset
    assert 0.999 < output.input_scales[0] * LARGEST / (gain.abs().max() * len(gain) ** 0.5) < 1.13
    assert output.input_scales == (report.layers[-1].input_scale, report.layers[-1].down_input_scale)


@each_family
def test_the_output_is_read_back(name, zoo, quantized, tmp_path):
    folder, _ = quantized(name)
    assert moeconv.inspect(folder).parameters == moeconv.inspect(zoo(name)).parameters
    assert not faults(folder, source=zoo(name))
    assert not {"vllm", "sglang"} & set(moeconv.verify(folder, headers_only=True).unknown)

    moeconv.dequantize(folder, tmp_path / "decoded", device="cpu")
    assert load(tmp_path / "decoded").keys() == load(zoo(name)).keys()
    decoded, expected = served(name, tmp_path / "decoded"), served(name, folder)
    for projection in ("gate", "up", "down"):
        torch.testing.assert_close(getattr(decoded, projection), getattr(expected, projection), rtol=2**-8, atol=0)

    moeconv.quantize(folder, tmp_path / "again", format="nvfp4", recipe=last_layers(tmp_path), device="cpu")
    assert_same_tensors(load(tmp_path / "again"), load(folder))
    moeconv.convert(folder, tmp_path / "moved", engine="vllm")
    assert_same_tensors(load(tmp_path / "moved"), load(folder))
    moeconv.pack(folder, tmp_path / "packed", kernel="cutlass", arch="sm100")
    moeconv.unpack(tmp_path / "packed", tmp_path / "unpacked")
    assert_same_tensors(load(tmp_path / "unpacked"), load(folder))
    options = {"recipe": last_layers(tmp_path), "packed": True, "kernel": "cutlass", "arch": "sm100", "device": "cpu"}
    moeconv.quantize(zoo(name), tmp_path / "at-once", format="nvfp4", **options)
    assert_same_tensors(load(tmp_path / "at-once"), load(tmp_path / "packed"))


@each_family
def test_calibration_and_evaluation(name, request, zoo, tmp_path):
    skip_unless_all_families(request)
    source, text, _ = with_text(lively(zoo(name), tmp_path / "lively"), tmp_path)
    config = read_json(source)
    if "logits_mup_width_multiplier" in config["text_config"]:  # the tiny model's logits are too flat to measure
        config["text_config"]["logits_mup_width_multiplier"] = 0.1
        (source / "config.json").write_text(json.dumps(config))
    options = {"recipe": last_layers(tmp_path), "calibration": text, "generated_samples": 0, **ROWS}
    report = moeconv.quantize(source, tmp_path / "out", format="nvfp4", **options)
    assert report.rounding == "gptq" and not faults(tmp_path / "out", source=source)

    # Calibration may rescale up against down, so only the experts' function stays the same.
    before, after = served(name, source), served(name, tmp_path / "out")
    tokens = gaussian(32, before.up.shape[-1], scale=1, dtype=torch.float64)
    assert relative_error(after(tokens), before(tokens)) < 0.35
    assert after.input_scales == (report.layers[-1].input_scale, report.layers[-1].down_input_scale)

    moeconv.dequantize(tmp_path / "out", tmp_path / "decoded", device="cpu")

    def kl(reference, **more):
        return moeconv.evaluate(tmp_path / "out", source=reference, text=text, **more, **ROWS).texts[0].kl.value

    of_weights = kl(source, weights_only=True)
    assert abs(kl(tmp_path / "decoded", weights_only=True)) < of_weights / 20
    assert of_weights < kl(source) < 10 * of_weights


@each_family
def test_what_no_engine_loads_is_refused(name, zoo, quantized, tmp_path):
    for fmt in ("fp8-block", "mxfp4", "nvfp4a16"):
        with pytest.raises(MoeconvError, match="loads only as nvfp4"):
            moeconv.quantize(zoo(name), tmp_path / "out", format=fmt, dry_run=True)
    with pytest.raises(MoeconvError, match="Use --dialect modelopt"):
        moeconv.quantize(zoo(name), tmp_path / "out", format="nvfp4", dialect="compressed-tensors", dry_run=True)
    (tmp_path / "recipe.toml").write_text('attention = "nvfp4"')
    with pytest.raises(MoeconvError, match="nothing but routed experts"):
        moeconv.quantize(zoo(name), tmp_path / "out", format="nvfp4", recipe=tmp_path / "recipe.toml", dry_run=True)
    with pytest.raises(MoeconvError, match="release's own"):
        WeightSync(quantized(name)[0])


MUSE = "model.language_model.layers.3.mlp.experts.gate_up_proj"
INKLING = "model.llm.layers.3.mlp.experts.w13_weight"


def test_gate_and_up_keep_global_scales_of_their_own(quantized, tmp_path):
    folder = edited(
        quantized("muse_spark")[0], tmp_path / "in", lambda tensors: tensors[f"{MUSE}_weight_scale_2"][1, 1].mul_(2)
    )
    moeconv.dequantize(folder, tmp_path / "out", device="cpu")
    decoded, expected = served("muse_spark", tmp_path / "out"), served("muse_spark", folder)
    torch.testing.assert_close((decoded.gate, decoded.up), (expected.gate, expected.up), rtol=2**-8, atol=0)
    assert "global-scales-differ" in faults(folder)  # on Hopper, SGLang takes gate's for both


@pytest.mark.parametrize(
    ("name", "tensor", "change", "code"),
    [
        ("muse_spark", f"{MUSE}_weight_scale_2", lambda scales: scales[:, 0].clone(), "expert-names"),
        ("muse_spark", f"{MUSE}_input_scale", lambda scales: scales * LARGEST, "input-scale-invalid"),
        ("muse_spark", f"{MUSE}_input_scale", None, "input-scale-missing"),
        ("inkling_mm_model", f"{INKLING}.input_amax", lambda amax: amax / LARGEST, "input-scale-invalid"),
        ("inkling_mm_model", f"{INKLING}.scale2", torch.reciprocal, "global-scale-inverted"),
    ],
)
def test_a_wrong_convention_is_caught(name, tensor, change, code, quantized, tmp_path):
    def edit(tensors):
        stored = tensors.pop(tensor)
        if change:
            tensors[tensor] = change(stored)
            if tensors[tensor].shape != stored.shape:  # the input scale loses its halves too
                tensors[f"{MUSE}_input_scale"] = change(tensors[f"{MUSE}_input_scale"])

    assert code in faults(edited(quantized(name)[0], tmp_path, edit))


@pytest.mark.parametrize("key", ["modelopt_quant_config", "exclude_modules"])
def test_sglang_needs_more_of_inklings_config(key, quantized, tmp_path):
    folder, _ = quantized("inkling_mm_model")
    assert quantization_config(folder)["exclude_modules"] == quantization_config(folder)["ignore"]
    changed = edited(folder, tmp_path, config=lambda config: config["quantization_config"].pop(key))
    assert "config-mismatch" in faults(changed, engine="sglang", headers_only=True)
    assert "config-mismatch" not in faults(changed, engine="vllm", headers_only=True)


def test_inklings_release_is_read(zoo, tmp_path):
    release = inkling_nvfp4(releases.from_zoo(zoo, "inkling_mm_model"))
    folder = release.save(tmp_path / "release")
    assert not faults(folder, source=zoo("inkling_mm_model"))
    moeconv.dequantize(folder, tmp_path / "decoded", device="cpu")
    decoded, source = load(tmp_path / "decoded"), load(zoo("inkling_mm_model"))
    assert decoded.keys() == source.keys()
    for name in release.matching(r"\.experts\.w(13|2)_weight$"):
        torch.testing.assert_close(decoded[name].float(), encoders.nvfp4(source[name]).values, rtol=2**-8, atol=0)

    # Blocks of 16 by 16 are sound too, and are not read.
    release.tensors[f"{INKLING}.scale"] = release.tensors[f"{INKLING}.scale"][:, ::16]
    with pytest.raises(MoeconvError, match="cannot read"):
        moeconv.verify(release.save(tmp_path / "square"))


def test_experts_that_are_quantized_one_by_one_become_stacks(zoo, tmp_path):
    release = releases.split_experts(releases.from_zoo(zoo, "muse_spark"))
    for name in release.matching(r"\.experts\.\d"):
        encoded = encoders.nvfp4(release.tensors[name], amax=torch.tensor(1.0))
        scales = {f"{name}_scale": encoded.scales, f"{name}_scale_2": encoded.global_scale}
        release.tensors |= {name: encoded.codes, name.replace(".weight", ".input_scale"): torch.tensor(2**-7), **scales}
    release.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    folder = release.save(tmp_path / "in")
    with pytest.raises(MoeconvError, match="quantize --format nvfp4"):
        moeconv.convert(folder, tmp_path / "moved", engine="vllm")
    moeconv.quantize(folder, tmp_path / "out", format="nvfp4", device="cpu")
    expected = decode(release.tensors, MUSE.replace("gate_up_proj", "2.up_proj"))
    assert torch.equal(served("muse_spark", tmp_path / "out").up[2], expected)
