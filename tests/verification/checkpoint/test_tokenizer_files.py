"""Faults in the files beside the weights."""

import json
import shutil

import pytest

import moeconv
from tests.support.checkpoints import make_qwen, read_json
from tests.support.findings import fault_codes, warning_codes

TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}{{ 'assistant' }}"
END = {"id": 63, "content": "<|end|>", "special": True}
FILES = {
    "tokenizer.json": {
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": 62, "content": "<|eos|>", "special": True}, END],
        "model": {"vocab": {f"w{index}": index for index in range(62)}},
    },
    "tokenizer_config.json": {"eos_token": "<|eos|>"},
    "special_tokens_map.json": {},
    "generation_config.json": {"eos_token_id": [62, 63]},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = make_qwen(tmp_path_factory.mktemp("with-side-files"), layers=1, experts=2)
    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


def update(name, **settings):
    return lambda folder: (folder / name).write_text(json.dumps(read_json(folder, name) | settings))


def cut(name, count):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-count])


def delete(name):
    return lambda folder: (folder / name).unlink()


def write(name, text):
    return lambda folder: (folder / name).write_bytes(text.encode())


def add_token(**token):
    return update("tokenizer.json", added_tokens=[*FILES["tokenizer.json"]["added_tokens"], token])


def move_template_into_config(folder):
    delete("chat_template.jinja")(folder)
    update("tokenizer_config.json", chat_template=[{"name": "default", "template": TEMPLATE}])(folder)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (cut("tokenizer.json", 100), "file-damaged"),
        (cut("special_tokens_map.json", 1), "file-damaged"),
        (cut("chat_template.jinja", 32), "file-damaged"),
        (write("tokenizer.model", ""), "file-damaged"),
        (update("tokenizer.json", truncation={"max_length": 128}), "tokenizer-truncates"),
        (update("tokenizer.json", padding={"strategy": {"Fixed": 128}}), "tokenizer-truncates"),
        (add_token(id=64, content="word"), "tokens-beyond-embeddings"),
    ],
)
def test_a_fault_that_shows_without_the_source(source, copy, change, code):
    change(copy)
    assert fault_codes(moeconv.verify(copy, headers_only=True)) == {code}
    assert code in fault_codes(moeconv.verify(copy, source=source))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (update("generation_config.json", eos_token_id=62), "stop-tokens-lost"),
        (delete("generation_config.json"), "stop-tokens-lost"),
        (delete("chat_template.jinja"), "chat-template-lost"),
        (cut("chat_template.jinja", 17), "chat-template-lost"),
        (update("tokenizer.json", added_tokens=[END]), "tokenizer-changed"),
        (update("tokenizer.json", model={"vocab": {"w1": 0, "w0": 1}}), "tokenizer-changed"),
        (update("tokenizer_config.json", eos_token="w3"), "tokenizer-changed"),
    ],
)
def test_a_fault_that_shows_against_the_source(source, copy, change, code):
    change(copy)
    assert moeconv.verify(copy, headers_only=True).sound
    assert fault_codes(moeconv.verify(copy, source=source)) == {code}


@pytest.mark.parametrize(
    ("change", "warnings"),
    [
        (move_template_into_config, set()),
        (write("chat_template.jinja", f"\ufeff{TEMPLATE}\r\n"), set()),
        (write("modules.json", "[]"), set()),
        (update("generation_config.json", eos_token_id=63), set()),  # The tokenizer gives the other.
        (update("tokenizer_config.json", eos_token={"content": "<|eos|>"}, pad_token="<|eos|>"), set()),
        (update("tokenizer.json", truncation={"max_length": 512}, padding={"strategy": "BatchLongest"}), set()),
        (add_token(id=64, content="<image>", special=True), {"spare-tokens"}),
        (write("chat_template.jinja", "{{ messages }}"), {"chat-template-changed"}),
    ],
)
def test_a_change_that_is_no_fault(source, copy, change, warnings):
    change(copy)
    result = moeconv.verify(copy, source=source)
    assert result.sound
    assert warning_codes(result) == warnings


@pytest.mark.parametrize("value", [None, 3, "text", [[]], [3], {"x": []}])
def test_values_of_the_wrong_type_raise_nothing(source, copy, value):
    update("tokenizer.json", added_tokens=value, model={"vocab": value}, truncation=value)(copy)
    update("tokenizer_config.json", added_tokens_decoder=value, eos_token=value, chat_template=value)(copy)
    update("generation_config.json", eos_token_id=value)(copy)
    assert "tokenizer-changed" in fault_codes(moeconv.verify(copy, source=source))


def test_quantize_copies_a_flawed_tokenizer_and_says_so(copy, tmp_path):
    update("tokenizer.json", truncation={"max_length": 128})(copy)
    (fault,) = moeconv.quantize(copy, tmp_path / "out", format="fp8", device="cpu").faults
    assert "tokenizer-truncates" in fault
    assert read_json(tmp_path / "out", "tokenizer.json") == read_json(copy, "tokenizer.json")
