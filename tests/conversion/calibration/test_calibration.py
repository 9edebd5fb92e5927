import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.conversion.calibration import hessians, roundings
from moeconv.conversion.calibration.calibrator import Calibrator
from moeconv.models.reference.moe import expert_outputs
from moeconv.models.rescaling import rescaled
from tests.support.checkpoints import assert_same_tensors, edited, load, quantization_config, read_json
from tests.support.experts import RELU2, SWIGLU, make_experts
from tests.support.text import with_tokenizer
from tests.support.weights import gaussian, relative_error

SMALL = {"samples": 8, "sequence_length": 32, "generated_samples": 0, "device": "cpu"}


def faults(folder, source):
    findings = moeconv.verify(folder, source=source).findings
    return {finding.code for finding in findings if finding.severity == "fault"}


def test_each_rounding_beats_the_one_before_on_unseen_text(family, texts, tmp_path):
    def make_some_inputs_large(tensors):
        """Trained models have such channels. Without them, weighing the columns has nothing to gain."""
        for name in (name for name in tensors if "post_attention_layernorm" in name):
            tensors[name][::16] *= 6

    uneven = edited(family("granitemoe")[0], tmp_path / "uneven", make_some_inputs_large)
    source = with_tokenizer(uneven, tmp_path / "source")
    results = {}
    for rounding in ("search", "weighted", None):
        options = SMALL | {"samples": 150, "rounding": rounding}
        report = moeconv.quantize(source, tmp_path / str(rounding), format="nvfp4", calibration=texts[0], **options)
        measured = moeconv.evaluate(
            report.output, source=source, text=texts[1], weights_only=True, sequence_length=32, samples=32
        )
        results[report.rounding] = measured.texts[0].kl.value
    assert results["gptq"] < 0.7 * results["weighted"]
    assert results["weighted"] < 0.9 * results["search"]
    assert sum(report.calibration.expert_tokens["model.layers.1.block_sparse_moe.experts"]) == 2 * 150 * 32
    assert not faults(report.output, source)
    (tmp_path / "None" / "moeconv-rescaling.json").write_text(
        '{"version": 1, "layers": {"model.layers.0.block_sparse_moe.experts": "AA=="}}'
    )
    with pytest.raises(MoeconvError, match="does not fit"):
        faults(report.output, source)


@pytest.mark.parametrize(
    ("name", "fmt"),
    [
        ("gpt_oss", "mxfp4"),
        ("nemotron_h-latent", "nvfp4"),
        ("llama4", "nvfp4a16"),
        ("glm4_moe", "nvfp4"),
        ("qwen3_next", "nvfp4"),
    ],
)
def test_other_families(speaking, texts, name, fmt, tmp_path):
    report = moeconv.quantize(
        speaking(name),
        tmp_path,
        format=fmt,
        calibration=texts[0],
        **SMALL | {"generated_samples": 1, "sequence_length": 8},
    )
    assert report.calibration.generated_tokens == 8 and report.input_scales in ("measured", None)
    assert ("moeconv-rescaling.json" in report.files) == (name != "gpt_oss")
    assert faults(tmp_path, speaking(name)) <= {"processor-missing"}


@pytest.mark.parametrize("fmt", ["int4", "int4a8", "int8", "fp8-channel"])
def test_text_improves_the_integer_and_per_row_formats(speaking, texts, fmt, tmp_path):
    source = speaking("qwen3_moe")
    plain = moeconv.quantize(source, tmp_path / "plain", format=fmt, device="cpu")
    fitted = moeconv.quantize(source, tmp_path / "fitted", format=fmt, calibration=texts[0], **SMALL | {"samples": 64})
    assert fitted.rounding == "gptq" and not faults(fitted.output, source)

    def kl(report, weights_only):
        options = {"weights_only": weights_only, "sequence_length": 32, "samples": 16}
        return moeconv.evaluate(report.output, source=source, text=texts[1], **options).texts[0].kl.value

    assert kl(fitted, weights_only=True) < 0.9 * kl(plain, weights_only=True)
    rounds_activations = kl(plain, weights_only=False) > kl(plain, weights_only=True)
    assert rounds_activations == (fmt != "int4")


@pytest.mark.parametrize("activation", [SWIGLU, RELU2], ids=lambda activation: activation.kind)
def test_rescaling_keeps_the_function(activation):
    experts = make_experts(None, activation=activation)
    tokens = gaussian(4, 8, 256, scale=1)
    changed = rescaled(experts, torch.randint(-24, 25, (4, 128), generator=torch.Generator().manual_seed(0)))
    assert relative_error(changed.down, experts.down) > 0.3
    assert relative_error(expert_outputs(changed, tokens), expert_outputs(experts, tokens)) < 1e-5


def test_a_model_that_is_calibrated_twice_agrees_with_both_of_its_sources(speaking, texts, tmp_path):
    source = speaking("qwen3_moe")
    moeconv.quantize(source, tmp_path / "once", format="nvfp4", calibration=texts[0], **SMALL)
    again = {"format": "nvfp4", "calibration": texts[1], **SMALL}
    moeconv.quantize(tmp_path / "once", tmp_path / "twice", **again)
    assert not faults(tmp_path / "twice", source)
    assert not faults(tmp_path / "twice", tmp_path / "once")

    (tmp_path / "recipe.toml").write_text("keep_first_layers = 1")
    moeconv.quantize(tmp_path / "once", tmp_path / "partly", recipe=tmp_path / "recipe.toml", **again)
    before, after = (read_json(tmp_path / name, "moeconv-rescaling.json")["layers"] for name in ("once", "partly"))
    assert [after[module] == before[module] for module in before] == [True, False]


def test_an_expert_that_saw_no_tokens(family, texts, tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    source = with_tokenizer(
        edited(family("kimi_k2")[0], tmp_path / "a", lambda tensors: tensors[name][3].fill_(-9)), tmp_path / "b"
    )
    report = moeconv.quantize(source, tmp_path / "out", format="nvfp4", calibration=texts[0], **SMALL)
    assert report.calibration.expert_tokens["model.layers.1.mlp.experts"][3] == 0
    assert report.layers[0].expert_errors[3] < 0.2 and not faults(tmp_path / "out", source)


def test_one_huge_token_does_not_own_the_statistics():
    inputs = gaussian(100, 32, scale=1).float()
    inputs[0] *= 5000
    sizes = (inputs * hessians.capped(torch.ones(100, 1), inputs)).norm(dim=1)
    assert sizes[0] == pytest.approx(16 * sizes.median())
    torch.testing.assert_close(hessians.gram(inputs[1:]), inputs[1:].T @ inputs[1:])


def test_static_fp8_has_measured_scales_with_headroom(speaking, family, texts, tmp_path):
    report = moeconv.quantize(
        speaking("nemotron_h"), tmp_path, recipe="nemotron-fp8", calibration=texts[0], **SMALL | {"samples": 200}
    )
    assert report.format == "fp8-static"
    assert report.input_scales == "measured"
    assert quantization_config(tmp_path)["quant_algo"] == "FP8"
    assert "trtllm" in report.serve and read_json(tmp_path, "hf_quant_config.json")["producer"] == {"name": "modelopt"}
    model = family("nemotron_h")[1]
    peaks = []
    hook = model.model.layers[1].mixer.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
    with torch.no_grad():
        model(torch.randint(6, 64, (16, 32), generator=torch.Generator().manual_seed(0)))
    hook.remove()
    scales = {
        name: value
        for name, value in load(tmp_path).items()
        if "layers.1.mixer" in name and name.endswith("up_proj.input_scale")
    }
    assert len(scales) == 9 and all(1.5 < scale * 448 / peaks[0] < 3 for scale in scales.values())


# SGLang loads no mix of INT4 experts and FP8 ones.
@pytest.mark.parametrize(("fmt", "engine"), [("nvfp4", None), ("int4", "vllm")])
def test_target_bits_keeps_the_most_sensitive_layer_wider(family, texts, tmp_path, fmt, engine):
    def quieten_the_first_layer(tensors):
        for name in (name for name in tensors if "layers.0.mlp.experts" in name and "down" in name):
            tensors[name] *= 0.01

    source = with_tokenizer(edited(family("qwen3_moe")[0], tmp_path / "a", quieten_the_first_layer), tmp_path / "b")
    options = {"calibration": texts[0], "rounding": "search", "engine": engine, **SMALL}
    report = moeconv.quantize(source, tmp_path / "out", format=fmt, target_bits=6.5, **options)
    assert [layer.format for layer in report.layers] == [fmt, "fp8-static"]
    parts = [part for part in moeconv.inspect(tmp_path / "out").parts if part.weights == "routed experts"]
    assert 6 < 8 * sum(part.bytes for part in parts) / sum(part.parameters for part in parts) <= 6.5
    moeconv.quantize(source, tmp_path / "again", recipe=tmp_path / "out" / "moeconv-recipe.toml", **options)
    assert_same_tensors(load(tmp_path / "again"), load(tmp_path / "out"))


@pytest.mark.parametrize("fmt", ["nvfp4", "int4"])
def test_a_calibrated_run_resumes_by_layer(speaking, texts, tmp_path, monkeypatch, fmt):
    options = {"format": fmt, "calibration": texts[0], **SMALL, "generated_samples": 1, "sequence_length": 8}
    clean = moeconv.quantize(speaking("qwen3_moe"), tmp_path / "clean", **options)
    fitted = []
    run_experts = Calibrator._run_experts

    def interrupt_once(self, routed):
        fitted.append(routed.layer.index)
        if fitted == [0, 1]:
            raise KeyboardInterrupt
        return run_experts(self, routed)

    monkeypatch.setattr(Calibrator, "_run_experts", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        moeconv.quantize(speaking("qwen3_moe"), tmp_path / "out", **options)
    resumed = moeconv.quantize(speaking("qwen3_moe"), tmp_path / "out", **options)
    assert fitted == [0, 1, 1] and (resumed.layers, resumed.calibration) == (clean.layers, clean.calibration)
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


def test_the_weight_check_holds_fitted_weights_too(speaking, texts, tmp_path, monkeypatch):
    round_with_hessian = roundings.round_with_hessian

    def round_other_rows(weights, *rest, **named):
        return round_with_hessian(weights.roll(1, 1), *rest, **named)

    monkeypatch.setattr(roundings, "round_with_hessian", round_other_rows)
    with pytest.raises(moeconv.GateError, match="fitted too far from its source"):
        moeconv.quantize(speaking("qwen3_moe"), tmp_path / "out", format="nvfp4", calibration=texts[0], **SMALL)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "nvfp4", "rounding": "gptq"}, "rounding gptq needs text"),
        ({"format": "nvfp4", "samples": 4}, "--samples needs text"),
        ({"recipe": "nemotron-fp8"}, "With --calibration"),
        ({"format": "nvfp4", "target_bits": 4, "calibration": True}, "out of reach: nvfp4 takes 4.50"),
    ],
)
def test_refusals(speaking, texts, options, message, tmp_path):
    if "calibration" in options:
        options = options | {"calibration": texts[0]}
    with pytest.raises(MoeconvError, match=message):
        moeconv.quantize(speaking("qwen3_moe"), tmp_path, **options)


@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.nan, "q_proj.weight holds a NaN"), (1e38, "layers.0 gives NaN or infinite activations")],
)
def test_a_source_that_does_not_run(family, texts, value, message, tmp_path):
    broken = edited(
        family("olmoe")[0],
        tmp_path / "in",
        lambda tensors: tensors["model.layers.0.self_attn.q_proj.weight"].fill_(value),
    )
    with pytest.raises(MoeconvError, match=message):
        moeconv.quantize(
            with_tokenizer(broken, tmp_path / "source"), tmp_path / "out", format="nvfp4", calibration=texts[0], **SMALL
        )
    assert not (tmp_path / "out").exists()
