"""Turns a file or a Hub data set into rows of token ids."""

import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import MoeconvError, require_extra
from moeconv.models.model import Model
from moeconv.storage.hub import hub_errors_explained, is_hub_id
from moeconv.storage.side_files import side_files

_TEXT_KEYS, _CHAT_KEYS = ("text", "content", "article"), ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
_MOST_RECORDS = 20_000  # of a data set, which may be endless
_CHARACTERS_PER_TOKEN = 12  # generously: more than this is not tokenized
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold half of an emoji, and no tokenizer takes that


def load_tokenizer(model: Model, trust_remote_code: bool = False) -> Any:
    transformers, files = require_extra("transformers", "eval"), model.checkpoint.files
    files.fetch(side_files(model.checkpoint).copied)
    try:
        if not any(name.startswith(("tokenizer", "vocab", "tiktoken")) for name in files.sizes):
            raise FileNotFoundError("it has no tokenizer files")
        return transformers.AutoTokenizer.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each kind of tokenizer fails in its own way
        cause = str(error).strip().partition("\n")[0]
        raise MoeconvError(
            f"The tokenizer of {files.label} does not load ({cause}). Copy its files into the folder, "
            "or pass --trust-remote-code if it is the model's own code and you trust that."
        ) from error


def token_rows(source: str | Path, tokenizer: Any, samples: int, length: int) -> Tensor:
    """At most `samples` rows, spread evenly over the text. Records follow each other, as in training."""
    if samples < 1 or length < 2:
        raise MoeconvError(
            f"{samples} samples of {length} tokens hold nothing to predict. Raise --samples or --sequence-length."
        )
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib raises at an unknown user)
    if path.is_file():
        records = _read_file(path)
    elif is_hub_id(str(source).partition(":")[0]) and not path.suffix.lower().startswith((".txt", ".json")):
        records = _read_data_set(str(source))
    else:
        raise MoeconvError(
            f"{source} is neither a file nor a data set such as owner/name[:config[:split]]. Check the path."
        )
    texts = [text for where, record in records if (text := _render(record, tokenizer, where)).strip()]
    texts = [_LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text) for text in texts]
    size, wanted = 4 * length * _CHARACTERS_PER_TOKEN, samples * length * _CHARACTERS_PER_TOKEN
    if len(texts) == 1:
        pieces, joint = [texts[0][start : start + size] for start in range(0, len(texts[0]), size)], []
    else:
        pieces, joint = (
            [text[:size] for text in texts],
            [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        )
    pieces = pieces[:: max(sum(map(len, pieces)) // wanted, 1)]
    ids = [
        token
        for piece in pieces
        for token in (*tokenizer(piece, add_special_tokens=False, verbose=False).input_ids, *joint)
    ]
    if len(ids) < 16:
        raise MoeconvError(f"{source} holds {len(ids)} tokens of text, which is too little. Give a longer one.")
    first = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    width = min(length - len(first), len(ids))
    rows = torch.tensor(ids[: len(ids) // width * width]).view(-1, width)
    rows = rows[torch.linspace(0, len(rows) - 1, min(samples, len(rows))).long()]
    return torch.cat([torch.tensor(first, dtype=rows.dtype).expand(len(rows), -1), rows], 1)


def require_known_tokens(rows: Tensor, model: Model) -> None:
    if rows.max() >= (size := model.config.count("vocab_size") or 2**31):
        raise MoeconvError(
            f"The tokenizer gives the id {int(rows.max())}, and the model has {size} tokens. Use its own tokenizer."
        )


def _read_file(path: Path) -> Iterator[tuple[object, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MoeconvError(f"{path} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error
    if "\0" in text:
        raise MoeconvError(f"{path} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield str(path), text
        return
    decoder, at = json.JSONDecoder(), 0
    while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, at = decoder.raw_decode(text, start := at)
        except (ValueError, RecursionError) as error:
            raise MoeconvError(f"{path} is not JSON lines: {error}. Mend that line.") from error
        is_chat = isinstance(value, list) and all(
            isinstance(item, dict) and {"role", "from"} & item.keys() for item in value
        )
        for record in value if isinstance(value, list) and not is_chat else [value]:
            yield _Place(path, text, start), record


class _Place:
    """Counts lines only if an error has to name one."""

    def __init__(self, path: Path, text: str, at: int) -> None:
        self._path, self._text, self._at = path, text, at

    def __str__(self) -> str:
        return f"{self._path}, line {self._text.count(chr(10), 0, self._at) + 1}"


def _read_data_set(spec: str) -> Iterator[tuple[object, Any]]:
    datasets = require_extra("datasets", "eval")
    name, config, split = [*spec.split(":", 2), "", ""][:3]
    with hub_errors_explained(f"The data set {spec}"):
        splits = datasets.load_dataset(name, config or None, streaming=True)
        chosen = split or next((each for each in splits if each.startswith("train")), next(iter(splits)))
        if chosen not in splits:
            raise MoeconvError(f"{name} has no split {chosen}. Choose from: {', '.join(splits)}.")
        yield from ((f"{spec}, record {at}", record) for at, record in enumerate(islice(splits[chosen], _MOST_RECORDS)))


def _render(record: Any, tokenizer: Any, where: object) -> str:
    if isinstance(record, str) or record in (None, {}, []):
        return record or ""
    fields = (
        {str(key).strip().lower(): value for key, value in record.items()}
        if isinstance(record, dict)
        else {"messages": record}
    )
    if isinstance(messages := next((fields[key] for key in _CHAT_KEYS if fields.get(key)), None), list):
        if not tokenizer.chat_template:
            raise MoeconvError(f"{where} holds chat messages, and the model has no chat template. Give plain text.")
        try:
            return str(tokenizer.apply_chat_template([_message(each) for each in messages], tokenize=False))
        except Exception as error:  # a template raises what it likes
            raise MoeconvError(
                f"{where}: the chat template refuses these messages ({error!r}). Give each a role and content."
            ) from error
    for key in _TEXT_KEYS:
        if key in fields and isinstance(fields[key] or "", str):
            return fields[key] or ""
    for pair in (("question", "answer"), ("prompt", "completion"), ("instruction", "output")):
        if all(isinstance(fields.get(key), str) for key in pair):
            return "\n".join(fields[key] for key in pair)
    raise MoeconvError(f'{where} has neither "text" nor "messages". Put the text under one of these keys.')


def _message(message: dict[str, Any]) -> dict[str, Any]:
    fields = {key.lower(): value for key, value in message.items()}
    role = (fields.get("role") or fields["from"]).strip().lower()
    return fields | {
        "role": _ROLES.get(role, role),
        "content": fields["content"] if "content" in fields else fields["value"],
    }
