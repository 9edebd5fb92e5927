import json
import shutil
import threading
import weakref
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest
import torch
from click.testing import CliRunner

import moeconv
from moeconv import MoeconvError
from moeconv.cli import main
from moeconv.evaluation import significance
from moeconv.evaluation.on_tasks import TaskSpec, server_model
from moeconv.evaluation.serving import rounded_inputs, serving_runner
from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer, token_rows
from moeconv.progress import Progress
from tests.support.checkpoints import edited, read_json
from tests.support.corpus import exchange
from tests.support.text import WORDS, babble, with_tokenizer
from tests.support.weights import FORMATS, gaussian, relative_error

SHORT = {"samples": 4, "sequence_length": 32, "device": "cpu"}
TASK = """
task: tiny
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/tiny.jsonl}}, cache_dir: {folder}/cache}}
test_split: test
doc_to_text: question
metric_list: [{{metric: {metric}}}]
"""
KINDS = {
    "acc": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: label",
    "exact_match": "output_type: generate_until\ndoc_to_target: answer\ngeneration_kwargs: {max_gen_toks: 1}",
}


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


@pytest.fixture
def own(converted, tmp_path):
    """A copy, since an evaluation is stored in the folder."""
    return lambda fmt, **options: shutil.copytree(converted(fmt, "qwen3_moe", **options), tmp_path / fmt)


@pytest.fixture
def task(family, tmp_path):
    """From a metric to a task file whose right answers are the source's own."""

    def write(metric):
        questions = [babble(6, seed) for seed in range(60)]
        with torch.no_grad():
            ids = torch.tensor([[WORDS.index(word) for word in question.split()] for question in questions])
            logits = family("qwen3_moe")[1](ids).logits[:, -1]
        rows = [
            {
                "question": question,
                "choices": WORDS[8:16],
                "label": int(row[8:16].argmax()),
                "answer": [*WORDS, "?"][min(int(row.argmax()), 64)],
            }
            for question, row in zip(questions, logits, strict=True)
        ]
        (tmp_path / "tiny.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "tiny.yaml").write_text(TASK.format(folder=tmp_path, metric=metric) + KINDS[metric])
        return str(tmp_path / "tiny.yaml")

    return write


def test_the_figures_equal_those_from_transformers(speaking, family, own, texts, tmp_path):
    from transformers import AutoModelForCausalLM

    source, folder = speaking("qwen3_moe"), own("nvfp4")
    (ours,) = moeconv.evaluate(folder, source=source, text=texts[1], weights_only=True, **SHORT).texts
    moeconv.dequantize(folder, tmp_path / "bf16")
    rows = token_rows(texts[1], load_tokenizer(open_model(source)), 4, 32)
    with torch.no_grad():
        models = family("qwen3_moe")[1], AutoModelForCausalLM.from_pretrained(tmp_path / "bf16", dtype=torch.float32)
        before, after = (model(rows, labels=rows) for model in models)
    p, q = (each.logits[:, :-1].softmax(-1) for each in (before, after))
    assert ours.kl.value == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=0.15)
    assert ours.source_perplexity.value == pytest.approx(float(before.loss.exp()), rel=1e-4)
    assert (
        0 < ours.kl.standard_error < ours.kl.value and 0 < ours.routing_changed.value < 0.3 < ours.top1_agreement.value
    )

    (simulated,) = moeconv.evaluate(folder, source=source, text=texts[1], **SHORT).texts
    assert simulated.activations == "simulated" and simulated.kl.value > ours.kl.value
    assert len(read_json(folder, "moeconv-eval.json")["texts"]) == 2
    assert moeconv.evaluate(source, source=source, text=texts[1], **SHORT).texts[0].kl.value == 0
    assert not (source / "moeconv-eval.json").exists()


@pytest.mark.parametrize(
    ("name", "error"), [("fp8", 0.026), ("fp8-block", 0.026), ("mxfp8", 0.027), ("nvfp4", 0.095), ("mxfp4", 0)]
)
def test_simulated_activations(name, error):
    values, scale = gaussian(3, 20, 192, scale=1).float(), torch.tensor([0.01]) if name == "nvfp4" else None
    assert relative_error(rounded_inputs(FORMATS[name], values, scale), values) == pytest.approx(error, rel=0.1)


def test_exchanged_halves_fail_and_mxfp8_passes(family, texts, tmp_path):
    confident = edited(family("qwen3_moe")[0], tmp_path / "in", lambda tensors: tensors["lm_head.weight"].mul_(3))
    source, folder = with_tokenizer(confident, tmp_path / "source"), tmp_path / "out"
    moeconv.quantize(source, folder, recipe="qwen3-mxfp8")
    flags = ["--source", source, "--text", texts[1], "--samples", 4, "--sequence-length", 32]
    passed, failed = (
        run("eval", each, *flags)
        for each in (folder, edited(folder, tmp_path / "bad", exchange("gate_proj", "up_proj")))
    )
    assert (passed.exit_code, failed.exit_code) == (0, 1) and "±" in passed.stdout and "FAILED" in failed.stdout
    assert run("eval", folder, *flags, "--max-kl", 0).exit_code == 1
    assert [
        run("eval", folder, *words).exit_code
        for words in ([], flags[2:], [*flags, "--kernel", "auto", "--device", "cpu"])
    ] == [2] * 3


@pytest.mark.parametrize(("samples", "drop", "margin"), [(4096, 2.747, 1.817), (1319, 4.841, 3.203)])
def test_the_unpaired_test(samples, drop, margin):
    results = [significance.unpaired("task", "acc", [80 - margin + step] * samples, 80) for step in (0.01, -0.01)]
    assert (results[0].detectable_drop, 80 - results[0].threshold) == pytest.approx((drop, margin), abs=5e-4)
    assert [result.passed for result in results] == [True, False]


def test_the_paired_test_sees_what_the_unpaired_cannot():
    source, worse = [100] * 700 + [0] * 300, [0] * 20 + [100] * 685 + [0] * 295
    assert (
        significance.unpaired("task", "acc", worse, 70).passed
        and not significance.paired("task", "acc", worse, source).passed
    )
    assert significance.paired("task", "acc", source, source).detectable_drop > 0


def test_tests_that_could_not_fail_are_refused():
    with pytest.raises(MoeconvError, match=r"reference score .* is 0"):
        significance.unpaired("task", "acc", [0] * 1000, 0)
    with pytest.raises(MoeconvError, match="even a score of zero would pass"):
        significance.unpaired("task", "acc", [100] * 8, 40)
    with pytest.raises(MoeconvError, match="even a score of zero would pass"):
        significance.paired("task", "acc", [0] * 50, [100] * 2 + [0] * 48)


@pytest.mark.parametrize("metric", KINDS)
def test_a_local_task(speaking, own, task, metric, tmp_path):
    folder, given = own("mxfp8"), {"source": speaking("qwen3_moe"), "tasks": task(metric), "device": "cpu"}
    (result,) = moeconv.evaluate(folder, **given).tasks
    assert (result.passed, result.test, result.samples) == (True, "paired", 60)
    assert read_json(folder, "moeconv-eval.json")["tasks"][0]["score"] == result.score
    assert result.reference == 100 or metric == "exact_match"
    assert not moeconv.evaluate(edited(folder, tmp_path / "bad", exchange("gate_proj", "up_proj")), **given).passed


@pytest.mark.parametrize("key", ["max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"])
def test_a_task_limits_its_answers_under_any_name(speaking, key, monkeypatch):
    from lm_eval.api.instance import Instance

    from moeconv.evaluation.harness_model import HarnessModel

    model, requests = open_model(speaking("qwen3_moe")), [Instance("generate_until", {}, ("w1 w2", {key: 3}), 0)]
    tokenizer = load_tokenizer(model)
    runner, _ = serving_runner(model, torch.device("cpu"), False)
    runner.logits = lambda hidden: torch.eye(len(WORDS))[[WORDS.index("yes")]]  # so that it never stops by itself
    assert HarnessModel(runner, tokenizer, Progress()).generate_until(requests) == ["yes yes yes"]

    sent = []

    def post(url, json, **_):
        sent.append(json)
        return Mock(json=lambda: {"choices": [{"index": 0, "text": "w3"}]})

    monkeypatch.setattr("requests.post", post)
    assert server_model("http://127.0.0.1:1", "name", tokenizer).generate_until(requests) == ["w3"]
    assert [(name, value) for name, value in sent[0].items() if "max" in name] == [("max_tokens", 3)]


def test_tasks_that_cannot_be_told_apart_or_found(speaking, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").touch()
    source = speaking("qwen3_moe")
    with pytest.raises(MoeconvError, match="have one name"):
        moeconv.evaluate(source, source=source, tasks=[f"gsm8k={tmp_path}/{name}.jsonl" for name in "ab"])
    with pytest.raises(MoeconvError, match="is not a file"):
        TaskSpec.parse("~nouser/task.yaml")


def test_one_model_is_in_memory_at_a_time(speaking, task, monkeypatch):
    alive, counts = weakref.WeakSet(), []

    def counted(*arguments):
        runner, activations = serving_runner(*arguments)
        alive.add(runner)
        counts.append(len(alive))
        return runner, activations

    monkeypatch.setattr("moeconv.evaluation.api.serving_runner", counted)
    moeconv.evaluate(speaking("qwen3_moe"), source=speaking("qwen3_moe"), tasks=task("acc"), device="cpu")
    assert counts == [1, 1]


def test_lm_evals_own_task_on_local_data(speaking, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = [json.dumps({"question": f"w{at} w1", "answer": f"w2\n#### {at}"}) for at in range(12)]
    (data := tmp_path / "gsm8k-test.jsonl").write_text("\ufeff" + "\r\n".join(rows) + "\r\n\r\n")
    assert TaskSpec.parse(f"GSM8K={data}") == TaskSpec.parse(str(data))
    (result,) = moeconv.evaluate(speaking("qwen3_moe"), tasks=str(data), reference="90", device="cpu").tasks
    assert (result.task, result.metric, result.samples) == ("gsm8k", "exact_match, strict-match", 12)
    assert (result.score, result.passed) == (0, False)


def test_a_server(speaking, task, tmp_path):
    spec = task("exact_match")
    answers = {
        row["question"]: row["answer"] for row in map(json.loads, (tmp_path / "tiny.jsonl").read_text().splitlines())
    }

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            right = self.path == "/v1/completions" and request["model"] == "good"
            prompt = request["prompt"] if isinstance(request["prompt"], str) else request["prompt"][0]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"index": 0, "text": answers[prompt] if right else "wrong"}]}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        words = [
            "eval",
            speaking("qwen3_moe"),
            "--tasks",
            spec,
            "--server",
            f"http://127.0.0.1:{server.server_port}/v1",
        ]
        results = [run(*words, "--reference", "tiny=90", "--served-model", name) for name in ("good", "bad")]
        server.shutdown()
    assert [result.exit_code for result in results] == [0, 1] and "unpaired" in results[0].stdout


def test_the_page_and_the_card_show_the_evaluation(speaking, texts, hub, tmp_path):
    folder, source = tmp_path / "<b>out", speaking("qwen3_moe")
    moeconv.quantize(source, folder, format="nvfp4", calibration=texts[0], rounding="search", **SHORT)
    kl = moeconv.evaluate(folder, source=source, text=texts[1], **SHORT).texts[0].kl.show(".4f")
    assert run("report", folder).exit_code == 0
    page = (folder / "moeconv-report.html").read_text()
    assert kl in page and "seen.txt" in page and page.count("<i style") == 2 * 2 * 4
    assert not any(text in page for text in ("<b>", "<script", "src=", "href="))
    assert kl in moeconv.push(folder, "owner/model").card
    assert "Give a folder that moeconv wrote" in run("report", source).stderr
