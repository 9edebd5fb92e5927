"""Loads a model's tokenizer, and turns a file or a Hub data set into rows of token ids."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import MoeconvError, require_extra
from moeconv.models.model import Model
from moeconv.models.runner.text_records import read_texts
from moeconv.storage.file_kinds import WEIGHTS
from moeconv.storage.side_files import side_files

_CHARACTERS_PER_TOKEN = 12  # a generous bound, which limits how much of a long text is tokenized
_ROWS_PER_PASSAGE = 4
_MIN_TEXT_TOKENS = 16


def load_tokenizer(model: Model, trust_remote_code: bool = False) -> Any:
    """Return transformers' tokenizer. For a model on the Hub, this downloads its side files but no weights."""
    transformers = require_extra("transformers", "eval")
    files = model.checkpoint.files
    files.fetch([name for name in side_files(model.checkpoint).copied if not WEIGHTS.fullmatch(name)])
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
    """Return token ids `[rows, length]`, spread evenly over a file or a data set.

    A short text gives fewer than `samples` rows, or one shorter row. Records follow each other within a row, as in
    training, and every row begins with the tokenizer's BOS token if it adds one.
    """
    if samples < 1 or length < 2:
        raise MoeconvError(
            f"{samples} samples of {length} tokens hold nothing to predict. Raise --samples or --sequence-length."
        )
    ids = _tokenize_evenly(read_texts(source, tokenizer), tokenizer, samples, length)
    if len(ids) < _MIN_TEXT_TOKENS:
        raise MoeconvError(f"{source} holds {len(ids)} tokens of text, which is too little. Give a longer one.")

    prefix = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    width = min(length - len(prefix), len(ids))
    row_count = len(ids) // width
    rows = torch.tensor(ids[: row_count * width]).view(row_count, width)
    rows = rows[torch.linspace(0, row_count - 1, min(samples, row_count)).long()]
    prefixes = torch.tensor(prefix, dtype=rows.dtype).expand(len(rows), -1)
    return torch.cat([prefixes, rows], 1)


def require_known_tokens(rows: Tensor, model: Model) -> None:
    """Raise if a token id lies beyond the model's vocabulary, as it may with another model's tokenizer."""
    vocabulary_size = model.config.count("vocab_size")
    largest = int(rows.max())
    if vocabulary_size and largest >= vocabulary_size:
        raise MoeconvError(
            f"The tokenizer gives the id {largest}, and the model has {vocabulary_size} tokens. Use its own tokenizer."
        )


def _tokenize_evenly(texts: list[str], tokenizer: Any, samples: int, length: int) -> list[int]:
    """Tokenize evenly spaced passages: enough of them for the samples, and not the whole of a large corpus."""
    passage_size = _ROWS_PER_PASSAGE * length * _CHARACTERS_PER_TOKEN
    separator = []
    if len(texts) == 1:
        passages = [texts[0][start : start + passage_size] for start in range(0, len(texts[0]), passage_size)]
    else:
        passages = [text[:passage_size] for text in texts]
        if tokenizer.eos_token_id is not None:
            separator = [tokenizer.eos_token_id]

    needed_characters = samples * length * _CHARACTERS_PER_TOKEN
    stride = max(sum(map(len, passages)) // needed_characters, 1)
    ids = []
    for passage in passages[::stride]:
        ids += tokenizer(passage, add_special_tokens=False, verbose=False).input_ids
        ids += separator
    return ids
