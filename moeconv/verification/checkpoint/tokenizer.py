"""Reads what the engines take from a checkpoint's side files. The files are untrusted, and any may be absent."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from moeconv.errors import Malformed
from moeconv.models.model import Model
from moeconv.storage.limits import MAX_SEARCHED_BYTES
from moeconv.storage.links import untrusted_links

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
VOCABULARIES = (TOKENIZER, "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json", "vocab.txt")


class TokenizerFiles:
    """Each file is parsed at most once. A damaged one reads as empty, and its error is kept in `errors`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._files = model.checkpoint.files
        # Nothing is read through a link that leads out of the folder.
        unread = untrusted_links(model.checkpoint)
        self.sizes = {name: size for name, size in self._files.sizes.items() if name not in unread}
        self._parsed: dict[str, dict[str, Any]] = {}
        self.errors: dict[str, Malformed] = {}

    @property
    def has_vocabulary(self) -> bool:
        return any(name in self._files.sizes for name in VOCABULARIES)

    def json(self, name: str) -> dict[str, Any]:
        if name not in self._parsed:
            self._parsed[name] = {}
            try:
                if name in self.sizes:
                    self._parsed[name] = self._files.read_json(name)
            except Malformed as error:
                self.errors[name] = error
        return self._parsed[name]

    @cached_property
    def ordinary_tokens(self) -> dict[str, int]:
        """The ids of the vocabulary proper, where a JSON file holds it."""
        vocabulary = _table(self.json(TOKENIZER).get("model")).get("vocab") or self.json("vocab.json")
        if isinstance(vocabulary, list):  # a unigram model lists each token with its score
            return {str(entry[0]): index for index, entry in enumerate(vocabulary) if isinstance(entry, list) and entry}
        return {token: index for token, index in _table(vocabulary).items() if type(index) is int}

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        entries = [entry for entry in self._added_entries if type(entry.get("id")) is int]
        return {str(entry.get("content")): entry["id"] for entry in entries}

    @cached_property
    def special_tokens(self) -> set[str]:
        return {str(entry.get("content")) for entry in self._added_entries if entry.get("special")}

    def token_for(self, role: str) -> str | None:
        """The text of the token with a role such as `eos_token`."""
        token = self.json(TOKENIZER_CONFIG).get(role) or self.json("special_tokens_map.json").get(role)
        if isinstance(token, dict):
            token = token.get("content")
        return token if isinstance(token, str) else None

    def id_of(self, token: str | None) -> int | None:
        if token is None:
            return None
        return self.added_tokens[token] if token in self.added_tokens else self.ordinary_tokens.get(token)

    @property
    def declared_stop_ids(self) -> set[int]:
        """Those that end an answer beside the tokenizer's own. `config.json` counts only without the other file."""
        if GENERATION_CONFIG in self.sizes:
            declared = self.json(GENERATION_CONFIG).get("eos_token_id")
        else:
            declared = self._model.config.get("eos_token_id")
        return {value for value in (declared if isinstance(declared, list) else [declared]) if type(value) is int}

    @cached_property
    def chat_template(self) -> str | None:
        """The default template, from any of the places where releases keep it."""
        template = None
        if CHAT_TEMPLATE in self.sizes:
            data = self._files.read(CHAT_TEMPLATE, 0, min(self.sizes[CHAT_TEMPLATE], MAX_SEARCHED_BYTES))
            template = data.decode("utf-8-sig", "replace")
        for name in (TOKENIZER_CONFIG, "chat_template.json"):
            if template is None:
                template = _default_template(self.json(name).get("chat_template"))
        return template.replace("\r\n", "\n").strip() if template else None

    @cached_property
    def _added_entries(self) -> list[dict[str, Any]]:
        entries = [{"content": token, "id": index} for token, index in self.json("added_tokens.json").items()]
        for index, entry in _table(self.json(TOKENIZER_CONFIG).get("added_tokens_decoder")).items():
            with suppress(ValueError):
                entries.append(_table(entry) | {"id": int(index)})
        listed = self.json(TOKENIZER).get("added_tokens")
        return entries + [_table(entry) for entry in (listed if isinstance(listed, list) else [])]


def _default_template(value: Any) -> str | None:
    if isinstance(value, list):  # of named templates
        value = {str(_table(entry).get("name")): _table(entry).get("template") for entry in value}
    if isinstance(value, dict):
        value = value.get("default")
    return value if isinstance(value, str) else None


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
