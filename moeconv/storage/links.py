"""Decides which of a checkpoint's links are followed. A link's own name says nothing about what it leads to."""

import os
from pathlib import Path

from moeconv.storage.checkpoint import Checkpoint
from moeconv.storage.file_kinds import is_secret
from moeconv.storage.hub_cache import cache_of_blob

_ANNEX = ".git/annex/objects/"  # where git-annex keeps the content of every large file


def untrusted_links(checkpoint: Checkpoint) -> set[str]:
    """The files that lead to a secret, or out of the folder to anything but the model's own files."""
    folder = checkpoint.files.folder.resolve()
    # A source may be made of links into the Hub's cache, or into the folder that a model was saved in.
    stored = [_target(folder / name) for name in (checkpoint.layout.config, *checkpoint.shards)]
    caches = {cache_of_blob(path) for path in stored} - {None}
    origins = {path.parent for path in stored}

    def is_trusted(name: str) -> bool:
        target = _target(folder / name)
        if target == folder / name:
            return True
        if target.is_relative_to(folder):
            inside = target.relative_to(folder).as_posix()
            return inside.startswith(_ANNEX) or not is_secret(inside)
        return cache_of_blob(target) in caches or any(target == origin / name for origin in origins)

    return {name for name in checkpoint.files.sizes if not is_trusted(name)}


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, this does not raise at a loop
