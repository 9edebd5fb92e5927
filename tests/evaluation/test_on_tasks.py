import json
import threading
import weakref
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest
import torch

import moeconv
from moeconv import Progress
from moeconv.evaluation.options import TaskSpec
from moeconv.evaluation.serving import ServedModel
from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer
from tests.support.checkpoints import edited, read_json
from tests.support.commands import run
from tests.support.edits import exchange
from tests.support.text import WORDS, babble

TASK = """
task: tiny
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/tiny.jsonl}}, cache_dir: {folder}/cache}}
test_split: test
doc_to_text: question
metric_list: [{{metric: {metric}}}]
"""
SETTINGS_BY_METRIC = {
    "acc": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: label",
    "exact_match": "output_type: generate_until\ndoc_to_target: answer\ngeneration_kwargs: {max_gen_toks: 1}",
}


@pytest.fixture
def task(family, tmp_path):
    """From a metric to a task file whose right answers are the source's own."""

    def write(metric):
        _, model = family("qwen3_moe")
        questions = [babble(6, seed) for seed in range(60)]
        ids = torch.tensor([[WORDS.index(word) for word in question.split()] for question in questions])
        with torch.no_grad():
            all_logits = model(ids).logits[:, -1]
        records = []
        for question, logits in zip(questions, all_logits, strict=True):
            next_token = int(logits.argmax())
            answer = WORDS[next_token] if next_token < len(WORDS) else "?"
            label = int(logits[8:16].argmax())
            records.append({"question": question, "choices": WORDS[8:16], "label": label, "answer": answer})
        (tmp_path / "tiny.jsonl").write_text("\n".join(map(json.dumps, records)))
        (tmp_path / "tiny.yaml").write_text(TASK.format(folder=tmp_path, metric=metric) + SETTINGS_BY_METRIC[metric])
        return str(tmp_path / "tiny.yaml")

    return write


@pytest.mark.parametrize("metric", SETTINGS_BY_METRIC)
def test_a_local_task(speaking, quantized_copy, task, metric, tmp_path):
    folder = quantized_copy("mxfp8")
    options = {"source": speaking("qwen3_moe"), "tasks": task(metric), "device": "cpu"}
    (result,) = moeconv.evaluate(folder, **options).tasks
    assert (result.passed, result.test, result.samples) == (True, "paired", 60)
    assert read_json(folder, "moeconv-eval.json")["tasks"][0]["score"] == result.score
    if metric == "acc":
        assert result.reference == 100
    broken = edited(folder, tmp_path / "bad", exchange("gate_proj", "up_proj"))
    assert not moeconv.evaluate(broken, **options).passed


@pytest.mark.parametrize("key", ["max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"])
def test_a_task_limits_its_answers_under_any_name(speaking, key, monkeypatch):
    from lm_eval.api.instance import Instance

    from moeconv.evaluation.runner_model import RunnerModel
    from moeconv.evaluation.server_model import ServerModel

    model = open_model(speaking("qwen3_moe"))
    tokenizer = load_tokenizer(model)
    requests = [Instance("generate_until", {}, ("w1 w2", {key: 3}), 0)]
    runner = ServedModel(model, torch.device("cpu")).runner()
    runner.logits = lambda hidden: torch.eye(len(WORDS))[[WORDS.index("yes")]]  # so that it never stops by itself
    assert RunnerModel(runner, tokenizer, Progress()).generate_until(requests) == ["yes yes yes"]

    sent = []

    def post(url, json, **_):
        sent.append(json)
        return Mock(json=lambda: {"choices": [{"index": 0, "text": "w3"}]})

    monkeypatch.setattr("requests.post", post)
    assert ServerModel("http://127.0.0.1:1", "name", tokenizer).generate_until(requests) == ["w3"]
    assert [(name, value) for name, value in sent[0].items() if "max" in name] == [("max_tokens", 3)]


def test_one_model_is_in_memory_at_a_time(speaking, task, monkeypatch):
    living_runners = weakref.WeakSet()
    counts = []
    make_runner = ServedModel.runner

    def make_and_count(served, **options):
        runner = make_runner(served, **options)
        living_runners.add(runner)
        counts.append(len(living_runners))
        return runner

    monkeypatch.setattr(ServedModel, "runner", make_and_count)
    moeconv.evaluate(speaking("qwen3_moe"), source=speaking("qwen3_moe"), tasks=task("acc"), device="cpu")
    assert counts == [1, 1]


def test_lm_evals_own_task_on_local_data(speaking, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    lines = [json.dumps({"question": f"w{index} w1", "answer": f"w2\n#### {index}"}) for index in range(12)]
    data = tmp_path / "gsm8k-test.jsonl"
    data.write_text("\ufeff" + "\r\n".join(lines) + "\r\n\r\n")
    assert TaskSpec.parse(f"GSM8K={data}") == TaskSpec.parse(str(data))
    (result,) = moeconv.evaluate(speaking("qwen3_moe"), tasks=str(data), reference="90", device="cpu").tasks
    assert (result.task, result.metric, result.samples) == ("gsm8k", "exact_match, strict-match", 12)
    assert (result.score, result.passed) == (0, False)


def test_a_server(speaking, task, tmp_path):
    task_file = task("exact_match")
    records = map(json.loads, (tmp_path / "tiny.jsonl").read_text().splitlines())
    answers = {record["question"]: record["answer"] for record in records}

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = request["prompt"] if isinstance(request["prompt"], str) else request["prompt"][0]
            answer = "wrong"
            if self.path == "/v1/completions" and request["model"] == "good":
                answer = answers[prompt]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"index": 0, "text": answer}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        command = ["eval", speaking("qwen3_moe"), "--tasks", task_file, "--server", url, "--reference", "tiny=90"]
        good = run(*command, "--served-model", "good")
        bad = run(*command, "--served-model", "bad")
        server.shutdown()
    assert (good.exit_code, bad.exit_code) == (0, 1)
    assert "unpaired" in good.stdout
