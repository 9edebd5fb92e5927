"""Finds the files that a model needs beside its weights: those with a known name, and those that they name."""

import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from moeconv.errors import Malformed
from moeconv.storage import file_kinds as kinds
from moeconv.storage import references
from moeconv.storage.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint
from moeconv.storage.limits import MAX_SEARCHED_BYTES
from moeconv.storage.output import REPORT

_KNOWN_KINDS = (kinds.TOKENIZER, kinds.TEMPLATE, kinds.SETTINGS, kinds.CODE, kinds.LICENCE, kinds.CARD)
_SECRET_TEXT = re.compile(r"PRIVATE KEY-----|\b(hf_[A-Za-z0-9]{30,}|gh[pos]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})\b")
_MOST_SECRET_BYTES = 2**16  # a file of keys is small
_TOP = PurePosixPath()


def needed_files(checkpoint: Checkpoint, candidates: set[str]) -> set[str]:
    """Those of `candidates` that belong to the model. No other file is read, and no weights are."""
    return _Search(checkpoint, candidates).run()


class _Search:
    def __init__(self, checkpoint: Checkpoint, candidates: set[str]) -> None:
        self._files, self._config = checkpoint.files, checkpoint.config
        self._candidates = {
            PurePosixPath(name)
            for name in candidates
            if not kinds.is_secret(name) and not kinds.TRAINING_STATE.fullmatch(posixpath.basename(name))
        }
        self._by_name: dict[str, list[PurePosixPath]] = defaultdict(list)
        self._by_folder: dict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
        for path in self._candidates:
            self._by_name[path.name].append(path)
            self._by_folder[path.parent].append(path)
        self._folders = {parent for folder in self._by_folder for parent in (folder, *folder.parents)}
        self._model_folders = {
            path.parent
            for path in map(PurePosixPath, self._files.sizes)
            if path.name in (CONFIG, ADAPTER_CONFIG) or kinds.MAIN_WEIGHTS.fullmatch(path.name)
        }
        self._own_folders: set[PurePosixPath] = set()  # the top, and each sub-model's
        self._needed: set[PurePosixPath] = set()
        self._unread: list[PurePosixPath] = []

    def run(self) -> set[str]:
        self._add_model(_TOP)
        searched: set[PurePosixPath] = set()
        # A new sub-model puts more files within reach. Searching again makes the result independent of the order.
        while searched != self._own_folders:
            searched, self._unread = set(self._own_folders), list(self._needed)
            self._follow_config(_TOP, self._config)
            while self._unread:
                self._follow(self._unread.pop())
        return {str(path) for path in self._needed}

    def _add(self, path: PurePosixPath) -> None:
        if path not in self._needed:
            self._needed.add(path)
            self._unread.append(path)

    def _add_model(self, folder: PurePosixPath) -> None:
        """Add the files with a known name, of the model itself or of a sub-model."""
        self._own_folders.add(folder)
        for path in self._by_folder.get(folder, ()):
            if any(kind.fullmatch(path.name) for kind in _KNOWN_KINDS):
                self._add(path)
            elif folder != _TOP and (
                kinds.WEIGHTS.fullmatch(path.name) or kinds.SUB_MODEL_SETTINGS.fullmatch(path.name)
            ):
                self._add_unless_secret(path)
        for path in self._candidates:
            if path.is_relative_to(folder) and _is_known_at_depth(path.relative_to(folder)) and self._is_own(path):
                self._add(path)
        for child in self._folders:
            if child.parent == folder and kinds.SUB_MODEL_FOLDER.fullmatch(child.name):
                self._add_sub_model(child)

    def _add_sub_model(self, folder: PurePosixPath) -> None:
        if folder not in self._own_folders and self._is_own(folder) and not self._is_another_copy(folder):
            self._add_model(folder)

    def _add_unless_secret(self, path: PurePosixPath) -> None:
        """A name that untrusted text chose is no evidence, so a small file's content is looked at too."""
        if path in self._needed:
            return
        is_small_text = self._files.sizes[str(path)] <= _MOST_SECRET_BYTES and not kinds.WEIGHTS.fullmatch(path.name)
        if not (is_small_text and _SECRET_TEXT.search(self._text(path))):
            self._add(path)

    def _follow(self, path: PurePosixPath) -> None:
        if path.suffix == ".py":
            code = self._text(path)
            self._add_modules(path.parent, references.imported_modules(code))
            self._add_named(path.parent, references.path_parts_in_code(code))
        elif path.suffix == ".json" and (path.name == CONFIG or kinds.SETTINGS.fullmatch(path.name)):
            self._follow_config(path.parent, self._json(path))
        elif kinds.CARD.fullmatch(path.name):
            for picture in self._existing(path.parent, references.links_in_card(self._text(path))):
                if kinds.PICTURE.fullmatch(picture.name):
                    self._add(picture)

    def _follow_config(self, folder: PurePosixPath, config: dict[str, Any]) -> None:
        self._add_modules(folder, references.modules_in_config(config))
        self._add_named(folder, references.path_parts_in_config(config))

    def _add_modules(self, folder: PurePosixPath, names: set[str]) -> None:
        for module in self._existing(folder, names):
            self._add_unless_secret(module)

    def _add_named(self, folder: PurePosixPath, parts: set[str]) -> None:
        """Add the sub-models and the assets whose path, from `folder`, is made of these parts."""

        def is_named(path: PurePosixPath) -> bool:
            return parts.issuperset(path.relative_to(folder).parts if path.is_relative_to(folder) else path.parts)

        for config in sorted(self._by_name[CONFIG]):
            if is_named(config.parent) and self._json(config).keys() & {"model_type", "architectures", "_class_name"}:
                self._add_sub_model(config.parent)
        for name in parts & self._by_name.keys():
            for path in self._by_name[name]:
                if kinds.ASSET.fullmatch(name) and is_named(path) and self._is_own(path):
                    self._add_unless_secret(path)

    def _is_own(self, path: PurePosixPath) -> bool:
        """Whether no folder above the path holds another model, or the leftovers of a run."""
        return not any(
            folder in self._model_folders or kinds.WORK_FOLDER.fullmatch(folder.name)
            for folder in path.parents
            if folder not in self._own_folders
        )

    def _is_another_copy(self, folder: PurePosixPath) -> bool:
        marks = (REPORT, ADAPTER_CONFIG)
        if kinds.WORK_FOLDER.fullmatch(folder.name) or any(str(folder / name) in self._files.sizes for name in marks):
            return True
        config = self._json(folder / CONFIG) if folder / CONFIG in self._candidates else {}
        return any(config.get(key) and config[key] == self._config.get(key) for key in ("model_type", "architectures"))

    def _existing(self, folder: PurePosixPath, names: set[str]) -> set[PurePosixPath]:
        return {PurePosixPath(posixpath.normpath(folder / name)) for name in names} & self._candidates

    def _text(self, path: PurePosixPath) -> str:
        data = self._files.read(str(path), 0, min(self._files.sizes[str(path)], MAX_SEARCHED_BYTES))
        return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")

    def _json(self, path: PurePosixPath) -> dict[str, Any]:
        with suppress(Malformed):  # a damaged config names nothing, and `verify` reports it
            return self._files.read_json(str(path))
        return {}


def _is_known_at_depth(path: PurePosixPath) -> bool:
    """Whether the path, from a model's folder, is of a kind that may lie in a subfolder."""
    if kinds.LICENCE_FOLDER.fullmatch(path.parent.name) and path.suffix in ("", ".txt", ".md"):
        return True
    return bool(kinds.TEMPLATE.fullmatch(path.name) or kinds.LOADED_BY_TRANSFORMERS.fullmatch(str(path)))
