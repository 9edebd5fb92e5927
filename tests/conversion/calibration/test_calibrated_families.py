"""Each family is calibrated and evaluated. These take seconds each, so without `--all-families` only a few run."""

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.conversion.calibration.observers import HEADROOM
from moeconv.conversion.execution.layer_feed import LayerFeed
from moeconv.evaluation.serving import ServedModel
from moeconv.models.model import open_model
from moeconv.models.reference.moe import down_inputs
from moeconv.models.runner.texts import load_tokenizer, token_rows
from moeconv.numerics.tensor import dequantize
from moeconv.storage.records import read_evaluation
from moeconv.storage.tensors import CPU
from tests.support.checkpoints import assert_same_tensors, load, read_json
from tests.support.findings import unexpected_faults
from tests.support.lively import lively, load_in_transformers, logits_in_transformers, skip_unless_all_families, variant
from tests.support.text import with_text
from tests.support.weights import relative_error
from tests.support.zoo import ONLY_MXFP4, ONLY_NVFP4

ROWS = {"samples": 4, "sequence_length": 32, "device": "cpu"}
ALWAYS = ("deepseek_v4",)


@pytest.fixture
def speaking_model(request, zoo, model_type, tmp_path):
    if model_type not in ALWAYS:
        skip_unless_all_families(request)
    return with_text(lively(zoo(model_type), tmp_path / "lively"), tmp_path)[:2]


def faults(folder, source):
    return unexpected_faults(moeconv.verify(folder, source=source, device="cpu"), read_json(source)["model_type"])


def logits(folder, rows):
    runner = ServedModel(open_model(folder), CPU).runner()
    return runner.logits(runner.hidden_states(rows).last_hidden_state)


def test_fitted_experts_verify_and_are_no_worse(model_type, zoo, speaking_model, tmp_path, monkeypatch):
    monkeypatch.setattr("moeconv.conversion.calibration.fitting._ENOUGH_TOKENS", 32)  # so that down is refitted
    source, text = speaking_model
    # Two layers are enough for the second to make up for the first. DeepSeek-V4's first layers route by a hash.
    model = open_model(source)
    quantized = model.routed[0 if model_type in (*ONLY_MXFP4, "deepseek_v4") else -2 :]
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"keep_first_layers = {quantized[0][0].index}")
    options = {"format": "mxfp4" if model_type in ONLY_MXFP4 else "nvfp4", "recipe": recipe}
    with_samples = options | {"calibration": text, "generated_samples": 0, **ROWS}
    if model_type == "flex_olmo":  # its input scales can only be measured, which leaves the weights as without text
        moeconv.quantize(source, tmp_path / "plain", rounding="search", **with_samples)
    else:
        moeconv.quantize(source, tmp_path / "plain", device="cpu", **options)
    report = moeconv.quantize(source, tmp_path / "fitted", **with_samples)
    assert report.rounding == "gptq" and not faults(tmp_path / "fitted", source)

    rescaled = set()
    if "moeconv-rescaling.json" in report.files:
        rescaled = set(read_json(tmp_path / "fitted", "moeconv-rescaling.json")["layers"])
    bounded = {mlp.module for _, mlp in quantized if mlp.activation.largest_output < torch.inf}
    assert not rescaled & bounded and (rescaled or bounded)

    # The logits are compared, because some of these models' KL divergence is below what float32 resolves.
    rows = token_rows(text, load_tokenizer(model), ROWS["samples"], ROWS["sequence_length"])
    expected, before, after = (logits(folder, rows) for folder in (source, tmp_path / "plain", tmp_path / "fitted"))
    assert 0 < relative_error(after, expected) < relative_error(before, expected)


def calls_of_experts(reference, rows):
    """For each layer with experts, in order: the arguments of each call of them in transformers' own model."""
    calls = {}
    for name, module in reference.named_modules():
        is_experts = name.endswith(".experts") and "attention" not in name
        if (is_experts or type(module).__name__ == "JetMoeMoE") and "model.decoder." not in name:
            module.register_forward_pre_hook(
                lambda _, arguments, name=name: calls.setdefault(name, []).append(arguments)
            )
    logits_in_transformers(reference, rows)
    return calls.values()


def test_measured_input_scales_are_those_of_the_experts_in_transformers(model_type, zoo, speaking_model, tmp_path):
    source, text = speaking_model
    options = {"format": "fp8", "calibration": text, **ROWS}
    largest = 448
    if model_type in ONLY_NVFP4:
        options |= {"format": "nvfp4", "rounding": "search"}  # a fit would change the inputs
        largest = 6 * 448
    if model_type in ONLY_MXFP4:
        with pytest.raises(MoeconvError, match="mxfp4"):
            moeconv.quantize(source, tmp_path / "out", **options)
        moeconv.quantize(source, tmp_path / "out", format="mxfp4", device="cpu")
        result = moeconv.evaluate(tmp_path / "out", source=source, text=text, **ROWS).texts[0]
        assert result.kl.value > 0 and (result.perplexity is None) == (model_type == "openai_privacy_filter")
        assert read_evaluation(open_model(tmp_path / "out").checkpoint.files).texts == [result]
        return
    moeconv.quantize(source, tmp_path / "out", **options)
    assert not faults(tmp_path / "out", source)
    assert moeconv.evaluate(tmp_path / "out", source=source, text=text, **ROWS).texts[0].activations == "simulated"

    model, output = open_model(source), open_model(tmp_path / "out")
    rows = token_rows(text, load_tokenizer(model), ROWS["samples"], ROWS["sequence_length"])
    by_layer = calls_of_experts(load_in_transformers(source), rows)
    for (_, mlp), (_, quantized), calls in zip(model.routed, output.routed, by_layer, strict=True):
        stored = output.stored(quantized).load(output.folder, range(1), CPU)
        peak = max(tokens.abs().max() for tokens, *_ in calls)
        assert 0.999 < stored.input_scale * largest / (HEADROOM * peak) < 1.126, mlp.module  # rounded up to 4 bits
        if len(calls[0]) == 1:  # Llama 4's and JetMoE's experts are given no routing
            continue
        experts = model.stored(mlp).load(model.folder, range(mlp.count), CPU).map(dequantize)
        peaks = []
        for tokens, ids, weights in calls:
            every_expert = down_inputs(experts, tokens.flatten(0, -2).expand(mlp.count, -1, -1)).abs().amax(2)
            peaks.append(every_expert.T.gather(1, ids)[weights != 0].max())
        assert 0.999 < stored.down_input_scale * largest / (HEADROOM * max(peaks)) < 1.126, mlp.module


LOOPING = {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3}


@pytest.mark.parametrize(
    ("name", "settings", "resumes"),
    [
        ("glm_moe_dsa", {"indexer_types": ["full"] + ["shared"] * 3, "index_topk": 8}, True),
        ("zaya", {}, True),  # each router hands a state to the next
        ("gemma4", {"num_kv_shared_layers": 2}, False),
        ("inkling2_loop", LOOPING, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_that_hand_on_more_than_hidden_states(request, name, settings, resumes, tmp_path, monkeypatch):
    if name != "glm_moe_dsa":
        skip_unless_all_families(request)
    source, text, _ = with_text(variant(name, tmp_path, **settings), tmp_path)
    finish_layer = LayerFeed.finish_layer
    finished, last_outputs = [], []

    def interrupt_once(self, layer, record, output):
        finished.append(layer.index)
        if finished == [0, 1, 2]:
            raise KeyboardInterrupt
        if layer.index == 3:
            last_outputs.append(output.hidden_states)
        finish_layer(self, layer, record, output)

    monkeypatch.setattr(LayerFeed, "finish_layer", interrupt_once)
    options = {"format": "fp8", "calibration": text, **ROWS}
    with pytest.raises(KeyboardInterrupt):
        moeconv.quantize(source, tmp_path / "out", **options)
    moeconv.quantize(source, tmp_path / "out", **options)
    assert finished[3:] == ([2, 3] if resumes else [0, 1, 2, 3])
    moeconv.quantize(source, tmp_path / "clean", **options)
    assert torch.equal(*last_outputs)
    assert_same_tensors(load(tmp_path / "out"), load(tmp_path / "clean"))


@pytest.mark.parametrize("name", ["diffusion_gemma", "openai_privacy_filter"])
def test_a_model_that_does_not_write_token_by_token_is_not_asked_to(request, zoo, name, tmp_path):
    if name == "diffusion_gemma":
        skip_unless_all_families(request)
    source, text, _ = with_text(zoo(name), tmp_path)
    options = {"format": "mxfp4", "calibration": text, "dry_run": True, **ROWS}
    moeconv.quantize(source, tmp_path / "out", **options)
    with pytest.raises(MoeconvError, match="Leave out --generated-samples"):
        moeconv.quantize(source, tmp_path / "out", generated_samples=1, **options)
    with pytest.raises(MoeconvError, match="Use --text"):
        moeconv.evaluate(source, source=source, tasks="gsm8k")
