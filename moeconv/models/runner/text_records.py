"""Reads the records of a text file, of JSON lines or of a Hub data set, and renders each as plain text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError, require_extra
from moeconv.paths import typed_path
from moeconv.storage.hub import is_hub_id
from moeconv.storage.hub_files import hub_errors_explained

_TEXT_KEYS = ("text", "content", "article")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_PAIRED_KEYS = (("question", "answer"), ("prompt", "completion"), ("instruction", "output"))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MAX_DATA_SET_RECORDS = 20_000  # a streamed data set may be endless
_JSON_WHITESPACE = re.compile(r"[ \t\n\r]*")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold half of an emoji, and no tokenizer takes that


@dataclass(frozen=True)
class _LineInFile:
    """Counts the lines only if an error has to name one."""

    path: Path
    content: str
    offset: int

    def __str__(self) -> str:
        line = self.content.count("\n", 0, self.offset) + 1
        return f"{self.path}, line {line}"


@dataclass(frozen=True)
class _TextRecord:
    value: Any  # a string, a list of chat messages, or a table
    place: str | _LineInFile  # for error messages


def read_texts(source: str | Path, tokenizer: Any) -> list[str]:
    """Return the text of every record that has any. A plain text file is one record.

    `source` is a file, or a data set given as `owner/name[:config[:split]]`. The tokenizer renders chat messages.
    """
    path = typed_path(source)
    looks_like_a_file = path.suffix.lower().startswith((".txt", ".json"))
    if path.is_file():
        records = _read_file(path)
    elif is_hub_id(str(source).partition(":")[0]) and not looks_like_a_file:
        records = _read_data_set(str(source))
    else:
        raise MoeconvError(
            f"{source} is neither a file nor a data set such as owner/name[:config[:split]]. Check the path."
        )
    texts = (_render(record, tokenizer) for record in records)
    return [_LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text) for text in texts if text.strip()]


def _read_file(path: Path) -> Iterator[_TextRecord]:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MoeconvError(f"{path} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error
    if "\0" in content:
        raise MoeconvError(f"{path} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        yield from _read_json_values(path, content)
    else:
        yield _TextRecord(content, str(path))


def _read_json_values(path: Path, content: str) -> Iterator[_TextRecord]:
    """Read any number of JSON values, each of which is a record or a list of records."""
    decoder = json.JSONDecoder()
    offset = _skip_whitespace(content, 0)
    while offset < len(content):
        place = _LineInFile(path, content, offset)
        try:
            value, end = decoder.raw_decode(content, offset)
        except (ValueError, RecursionError) as error:
            raise MoeconvError(f"{path} is not JSON lines: {error}. Correct that line.") from error
        if isinstance(value, list) and not all(map(_is_message, value)):
            yield from (_TextRecord(item, place) for item in value)
        else:
            yield _TextRecord(value, place)
        offset = _skip_whitespace(content, end)


def _skip_whitespace(content: str, offset: int) -> int:
    match = _JSON_WHITESPACE.match(content, offset)
    return match.end() if match else offset


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _read_data_set(spec: str) -> Iterator[_TextRecord]:
    datasets = require_extra("datasets", "eval")
    name, _, rest = spec.partition(":")
    config, _, split = rest.partition(":")
    with hub_errors_explained(f"The data set {spec}"):
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = split or _default_split(list(splits))
        if split not in splits:
            raise MoeconvError(f"{name} has no split {split}. Choose from: {', '.join(splits)}.")
        for index, value in enumerate(islice(splits[split], _MAX_DATA_SET_RECORDS)):
            yield _TextRecord(value, f"{spec}, record {index}")


def _default_split(splits: list[str]) -> str:
    return next((split for split in splits if split.startswith("train")), splits[0])


def _render(record: _TextRecord, tokenizer: Any) -> str:
    value = record.value
    if isinstance(value, str):
        return value
    if value in (None, {}, []):
        return ""
    if isinstance(value, dict):
        fields = {str(key).strip().lower(): item for key, item in value.items()}
    else:
        fields = {"messages": value}

    messages = next((fields[key] for key in _CHAT_KEYS if fields.get(key)), None)
    if isinstance(messages, list):
        return _render_chat(messages, tokenizer, record.place)
    for key in _TEXT_KEYS:
        if key in fields:
            text = fields[key] or ""
            if isinstance(text, str):
                return text
    for keys in _PAIRED_KEYS:
        if all(isinstance(fields.get(key), str) for key in keys):
            return "\n".join(fields[key] for key in keys)
    raise MoeconvError(f'{record.place} has neither "text" nor "messages". Put the text under one of these keys.')


def _render_chat(messages: list[Any], tokenizer: Any, place: str | _LineInFile) -> str:
    if not tokenizer.chat_template:
        raise MoeconvError(f"{place} holds chat messages, and the model has no chat template. Give plain text.")
    try:
        standard_messages = [_standard_message(message) for message in messages]
        return str(tokenizer.apply_chat_template(standard_messages, tokenize=False))
    except Exception as error:  # a template may raise any type of error
        raise MoeconvError(
            f"{place}: the chat template refuses these messages ({error!r}). Give each a role and content."
        ) from error


def _standard_message(message: dict[str, Any]) -> dict[str, Any]:
    """Give a message `role` and `content`, which ShareGPT calls `from` and `value`."""
    fields = {key.lower(): value for key, value in message.items()}
    role = (fields.get("role") or fields["from"]).strip().lower()
    content = fields["content"] if "content" in fields else fields["value"]
    return fields | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
