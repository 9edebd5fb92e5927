"""Checks the files beside the weights: on their own, against the embeddings, and against the source's."""

import re
from typing import Any

from moeconv.errors import Malformed, listing
from moeconv.models.model import Model
from moeconv.storage import file_kinds
from moeconv.storage.files import LFS_POINTER, Files, refuse_lfs_pointer
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.roles import token_embeddings
from moeconv.verification.checkpoint.tokenizer import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    TokenizerFiles,
)

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_LOADED_KINDS = (file_kinds.TOKENIZER, file_kinds.TEMPLATE, file_kinds.SETTINGS)
_ALWAYS_OBJECTS = (TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, *_PROCESSORS)
_ROLES = ("bos_token", "eos_token")


def check_side_files(model: Model, findings: Findings) -> None:
    files, config = model.checkpoint.files, model.checkpoint.config
    tokenizer = TokenizerFiles(model)
    if not tokenizer.has_vocabulary:
        findings.add("tokenizer-missing", TOKENIZER, "The folder has no tokenizer.")
    needs_processor = config.get("vision_config") and model.family.towers_need_processor
    if needs_processor and not any(name in files.sizes for name in _PROCESSORS):
        findings.add("processor-missing", _PROCESSORS[0], "The config has a vision_config.")
    findings.add("code-missing", sorted(_code_files(config) - files.sizes.keys()), "The config's auto_map names it.")
    _check_readable(files, tokenizer, findings)
    _check_truncation_and_padding(model, tokenizer, findings)
    _check_token_ids(model, tokenizer, findings)
    _check_chat_template(tokenizer, findings)


def compare_side_files(model: Model, source: Model, findings: Findings) -> None:
    ours, theirs = TokenizerFiles(model), TokenizerFiles(source)
    _check_readable(model.checkpoint.files, ours, findings)
    if ours.errors:
        return  # A damaged file would seem to have lost all that it held.
    _compare_stop_tokens(ours, theirs, findings)
    if ours.has_vocabulary:  # Otherwise it is served with another model's tokenizer.
        _compare_tokens(ours, theirs, findings)
        _compare_chat_templates(ours, theirs, findings)


def _code_files(config: dict[str, Any]) -> set[str]:
    """The modules that `auto_map` expects in the folder. A class with `--` in its name lies in another repository."""
    auto_map = config.get("auto_map")
    if not isinstance(auto_map, dict):
        return set()
    classes = [name for name in auto_map.values() if isinstance(name, str) and "--" not in name]
    return {f"{name.rpartition('.')[0]}.py" for name in classes}


def _check_readable(files: Files, tokenizer: TokenizerFiles, findings: Findings) -> None:
    for name, size in tokenizer.sizes.items():
        if "/" in name or not any(kind.fullmatch(name) for kind in _LOADED_KINDS):
            continue
        if name.endswith(".json"):
            if name in _ALWAYS_OBJECTS or not _holds_a_list(files, name):
                tokenizer.json(name)
        elif name in (*VOCABULARIES, CHAT_TEMPLATE):
            if size == 0:
                findings.add("file-damaged", name, f"{files.show(name)} is empty.")
            try:
                refuse_lfs_pointer(files.read(name, 0, min(len(LFS_POINTER), size)), files.show(name))
            except Malformed as error:
                findings.add_error(error)
    for damage in tokenizer.errors.values():
        findings.add_error(damage)


def _holds_a_list(files: Files, name: str) -> bool:
    """A few side files do, such as `modules.json`. No engine reads those."""
    return files.read(name, 0, min(files.sizes[name], 64)).lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"[")


def _check_truncation_and_padding(model: Model, tokenizer: TokenizerFiles, findings: Findings) -> None:
    """A tokenizer remembers the options of its last call, and a tool that saves it after calibrating stores them."""
    settings = tokenizer.json(TOKENIZER)
    truncation, padding = settings.get("truncation"), settings.get("padding")
    if isinstance(truncation, dict):
        length, context = truncation.get("max_length"), model.config.get("max_position_embeddings")
        if type(length) is int and (type(context) is not int or length < context):
            findings.add("tokenizer-truncates", TOKENIZER, f"It cuts every text to {length:,} tokens.")
    # Padding to the longest text of a batch leaves a single prompt as it is.
    if isinstance(padding, dict) and (padding.get("strategy") != "BatchLongest" or padding.get("pad_to_multiple_of")):
        findings.add("tokenizer-truncates", TOKENIZER, "It pads every text.")


def _check_token_ids(model: Model, tokenizer: TokenizerFiles, findings: Findings) -> None:
    rows = max((weight.shape[0] for weight in token_embeddings(model)), default=None)
    if rows is None:
        return
    tokens = tokenizer.ordinary_tokens | tokenizer.added_tokens
    beyond = [token for token, index in tokens.items() if index >= rows]
    # Some releases list special tokens for which they have no row, such as a placeholder for images in a text model.
    spare = tokenizer.special_tokens - {tokenizer.token_for(role) for role in _ROLES}
    used = [token for token in beyond if token not in spare or token in (tokenizer.chat_template or "")]
    if beyond:
        detail = f"The embeddings have {rows:,} rows, and none for {_shown(used or beyond)}."
        findings.add("tokens-beyond-embeddings" if used else "spare-tokens", TOKENIZER, detail)


def _check_chat_template(tokenizer: TokenizerFiles, findings: Findings) -> None:
    """A template is code, so it is never run. One that is cut short nearly always leaves a block open."""
    template = re.sub(r"\{#.*?(#\}|$)", "", tokenizer.chat_template or "", flags=re.DOTALL)
    tags = re.findall(r"\{%[-+]?\s*(\w+)", template)
    if "raw" not in tags and any(tags.count(block) > tags.count(f"end{block}") for block in ("if", "for", "macro")):
        findings.add("file-damaged", CHAT_TEMPLATE, "The chat template ends inside one of its blocks.")


def _compare_stop_tokens(ours: TokenizerFiles, theirs: TokenizerFiles, findings: Findings) -> None:
    serving = ours if ours.has_vocabulary else theirs
    lost = theirs.declared_stop_ids - ours.declared_stop_ids - {serving.id_of(serving.token_for("eos_token"))}
    if lost:
        detail = f"The source also stops at the token {listing(sorted(lost))}."
        findings.add("stop-tokens-lost", GENERATION_CONFIG, detail)


def _compare_tokens(ours: TokenizerFiles, theirs: TokenizerFiles, findings: Findings) -> None:
    expected = theirs.added_tokens
    if ours.ordinary_tokens:  # Otherwise its vocabulary is in a form that moeconv does not read.
        expected = theirs.ordinary_tokens | expected
    else:
        expected = {token: index for token, index in expected.items() if token not in theirs.ordinary_tokens}
    changed = [token for token, index in expected.items() if ours.id_of(token) != index]
    if changed:
        findings.add("tokenizer-changed", TOKENIZER, f"It lacks the source's {_shown(changed)}, or gives other ids.")
    for role in _ROLES:
        token, source_token = ours.token_for(role), theirs.token_for(role)
        if source_token is not None and token != source_token:
            detail = f"Its {role} is {token!r:.40}, and the source's is {source_token!r:.40}."
            findings.add("tokenizer-changed", TOKENIZER_CONFIG, detail)


def _compare_chat_templates(ours: TokenizerFiles, theirs: TokenizerFiles, findings: Findings) -> None:
    template, source_template = ours.chat_template, theirs.chat_template
    if source_template is None or template == source_template:
        return
    if template is None:
        findings.add("chat-template-lost", CHAT_TEMPLATE, "The source has a chat template.")
    elif source_template.startswith(template):
        findings.add("chat-template-lost", CHAT_TEMPLATE, "It is only the beginning of the source's.")
    else:
        findings.add("chat-template-changed", CHAT_TEMPLATE, "It differs from the source's.")


def _shown(tokens: list[str]) -> str:
    return listing(f"{token!r:.40}" for token in tokens)
