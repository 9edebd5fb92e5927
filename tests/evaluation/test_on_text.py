import pytest
import torch

import moeconv
from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer, token_rows
from tests.support.checkpoints import edited, read_json
from tests.support.commands import run
from tests.support.edits import exchange
from tests.support.text import with_tokenizer

SHORT = {"samples": 4, "sequence_length": 32, "device": "cpu"}


def test_the_figures_equal_those_from_transformers(speaking, family, quantized_copy, texts, tmp_path):
    from transformers import AutoModelForCausalLM

    source = speaking("qwen3_moe")
    folder = quantized_copy("nvfp4")
    (result,) = moeconv.evaluate(folder, source=source, text=texts[1], weights_only=True, **SHORT).texts

    moeconv.dequantize(folder, tmp_path / "bf16")
    _, source_model = family("qwen3_moe")
    quantized_model = AutoModelForCausalLM.from_pretrained(tmp_path / "bf16", dtype=torch.float32)
    rows = token_rows(texts[1], load_tokenizer(open_model(source)), 4, 32)
    with torch.no_grad():
        source_output = source_model(rows, labels=rows)
        p = source_output.logits[:, :-1].softmax(-1)
        q = quantized_model(rows).logits[:, :-1].softmax(-1)
    assert result.kl.value == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=0.15)
    assert result.source_perplexity.value == pytest.approx(float(source_output.loss.exp()), rel=1e-4)
    assert 0 < result.kl.standard_error < result.kl.value
    assert 0 < result.routing_changed.value < 0.3
    assert result.top1_agreement.value > 0.3

    (simulated,) = moeconv.evaluate(folder, source=source, text=texts[1], **SHORT).texts
    assert simulated.activations == "simulated"
    assert simulated.kl.value > result.kl.value
    assert len(read_json(folder, "moeconv-eval.json")["texts"]) == 2


def test_a_source_equals_itself_and_its_folder_stays_unchanged(speaking, texts):
    source = speaking("qwen3_moe")
    assert moeconv.evaluate(source, source=source, text=texts[1], **SHORT).texts[0].kl.value == 0
    assert not (source / "moeconv-eval.json").exists()


def test_exchanged_halves_fail_and_mxfp8_passes(family, texts, tmp_path):
    confident = edited(family("qwen3_moe")[0], tmp_path / "in", lambda tensors: tensors["lm_head.weight"].mul_(3))
    source = with_tokenizer(confident, tmp_path / "source")
    folder = tmp_path / "out"
    moeconv.quantize(source, folder, recipe="qwen3-mxfp8")
    text_flags = ["--text", texts[1], "--samples", 4, "--sequence-length", 32]
    flags = ["--source", source, *text_flags]

    passed = run("eval", folder, *flags)
    assert passed.exit_code == 0
    assert "±" in passed.stdout
    failed = run("eval", edited(folder, tmp_path / "bad", exchange("gate_proj", "up_proj")), *flags)
    assert failed.exit_code == 1
    assert "FAILED" in failed.stdout
    assert run("eval", folder, *flags, "--max-kl", 0).exit_code == 1
    for unjudgeable_flags in ([], text_flags, [*flags, "--kernel", "auto", "--device", "cpu"]):
        assert run("eval", folder, *unjudgeable_flags).exit_code == 2


def test_the_page_and_the_card_show_the_evaluation(speaking, texts, hub, tmp_path):
    source = speaking("qwen3_moe")
    folder = tmp_path / "<b>out"
    moeconv.quantize(source, folder, format="nvfp4", calibration=texts[0], rounding="search", **SHORT)
    kl = moeconv.evaluate(folder, source=source, text=texts[1], **SHORT).texts[0].kl.show(".4f")
    assert run("report", folder).exit_code == 0
    page = (folder / "moeconv-report.html").read_text()
    assert kl in page
    assert "seen.txt" in page
    assert page.count("<i style") == 2 * 2 * 4
    assert not any(text in page for text in ("<b>", "<script", "src=", "href="))
    assert kl in moeconv.push(folder, "owner/model").card
    assert "Give a folder that moeconv wrote" in run("report", source).stderr
