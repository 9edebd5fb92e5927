import json

import pytest

from moeconv import MoeconvError
from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer, token_rows
from tests.support.text import babble

A = babble(10, 1)
B = babble(10, 2)
CHAT = [{"role": "user", "content": A}, {"role": "assistant", "content": B}]


@pytest.fixture
def read(speaking, tmp_path):
    """From a name to the words of its first row. With a content, that is first saved as a file of this name."""
    tokenizer = load_tokenizer(open_model(speaking("qwen3_moe")))

    def first_row(name, content=None):
        source = name
        if content is not None:
            source = tmp_path / name
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tokenizer.decode(token_rows(source, tokenizer, 4, 64)[0])

    return first_row


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", f"\ufeff{A}\r\n\r\n{B}\r\n", f"{A} {B}"),
        (
            "a.JSONL",
            f'\ufeff{{"Text": "{A}"}}\r\n\r\n{{"text": null}}\n{{"text": "{B}", "id": 2}}',
            f"{A} </s> {B} </s>",
        ),
        ("a.json", json.dumps([{"text": A}, {"text": B}], indent=1), f"{A} </s> {B} </s>"),
        ("a.jsonl", json.dumps({"messages": CHAT}), f"user : {A} assistant : {B}"),
        (
            "a.jsonl",
            json.dumps({"conversations": [{"from": "human", "value": A}, {"from": "gpt", "value": B}]}),
            f"user : {A} assistant : {B}",
        ),
        ("a.jsonl", json.dumps({"question": A, "answer": B}), f"{A} {B}"),
        ("a.jsonl", json.dumps({"text": f"{A} \ud83d {B}"}), f"{A} <unk> {B}"),
        ("a.jsonl", json.dumps([{"role": "user", "content": f"{A} \udc00 {B}"}]), f"user : {A} <unk> {B}"),
    ],
)
def test_files_as_people_save_them(read, name, content, expected):
    assert read(name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "0 tokens"),
        ("a.txt", A.encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}', 'line 3 has neither "text" nor "messages"'),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "Give each a role"),
        ("some/where.txt", None, "neither a file nor a data set"),
        ("~nouser/where.txt", None, "unknown home folder"),
    ],
)
def test_faulty_files(read, name, content, message):
    with pytest.raises(MoeconvError, match=message):
        read(name, content)


def test_a_data_set(read, tmp_path, monkeypatch):
    """Through the real datasets library, which takes a folder of that name as it takes a Hub repository."""
    (tmp_path / "owner/corpus").mkdir(parents=True)
    for split, text in (("train", f"{A} {B}"), ("test", f"{B} {A}")):
        (tmp_path / f"owner/corpus/{split}.jsonl").write_text(json.dumps({"text": text}))
    monkeypatch.chdir(tmp_path)
    assert (read("owner/corpus"), read("owner/corpus::test")) == (f"{A} {B}", f"{B} {A}")
    with pytest.raises(MoeconvError, match="no split dev"):
        read("owner/corpus::dev")


def test_a_model_without_a_tokenizer(qwen):
    pytest.importorskip("transformers")
    with pytest.raises(MoeconvError, match="no tokenizer files"):
        load_tokenizer(open_model(qwen))


def test_loading_a_tokenizer_downloads_no_weights(speaking, hub):
    files = {path.name: path.read_bytes() for path in speaking("qwen3_moe").iterdir()}
    sub_model = {"audio_tokenizer/config.json": b"{}", "audio_tokenizer/model.safetensors": b"weights"}
    hub.commit("owner/model", files | sub_model)
    model = open_model("owner/model")
    assert load_tokenizer(model).eos_token == "</s>"
    assert (model.folder / "audio_tokenizer/config.json").exists()
    assert list(model.folder.rglob("*.safetensors")) == []
