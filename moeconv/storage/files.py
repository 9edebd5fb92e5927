"""A model's files, in a folder or on the Hub."""

import json
import os
from pathlib import Path
from typing import Any

from moeconv.errors import Malformed
from moeconv.storage.hub_cache import snapshot_name
from moeconv.storage.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_JSON_VALUES
from moeconv.storage.stamps import Stamps

LFS_POINTER = b"version https://git-lfs"


class Files:
    """A folder's regular files, less the hidden ones. A linked folder is listed only if it lies inside this one.

    Attributes:
        folder: The resolved folder. For a Hub model this is its snapshot in the cache, which may lack some files.
        label: What the user typed, for messages.
        revision: The commit of a Hub model or of a snapshot.
        sizes: The size of each file, by its path from the folder.
        unfollowed_links: Broken links, and linked folders that are not listed.
        cached_before: The files that were already on this disk, and so must never be dropped.
        stamps: The state of the files when they were listed.
    """

    def __init__(self, folder: Path, label: str, revision: str | None = None) -> None:
        self.folder = folder
        self.label = label
        self.revision = revision
        self.unfollowed_links: list[str] = []
        self.sizes = self._list()
        self.cached_before = {name for name in self.sizes if (folder / name).exists()}
        self.stamps = self._stamp()

    @property
    def name(self) -> str:
        """The model's own name, without its owner or the folders above it."""
        return snapshot_name(self.folder) or self.folder.name

    def read(self, name: str, offset: int, count: int) -> bytes:
        with (self.folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(count)

    def fetch(self, names: list[str]) -> None:
        """Make sure that these files are in `folder`."""

    def drop(self, name: str) -> None:
        """Delete a file that `fetch` downloaded. For a local folder this does nothing."""

    def modified(self, name: str) -> int:
        """Return the file's time of modification, in nanoseconds."""
        return (self.folder / name).stat().st_mtime_ns

    def show(self, name: str) -> str:
        """Return the file's path as the user would write it, for messages."""
        return f"{self.label.rstrip('/')}/{name}"

    def read_json(self, name: str) -> dict[str, Any]:
        if self.sizes[name] > MAX_JSON_BYTES:
            raise Malformed(
                "over-limit", name, f"{self.show(name)} is over {MAX_JSON_BYTES:,} bytes, the limit for JSON."
            )
        return parse_json(self.read(name, 0, self.sizes[name]), self.show(name))

    def _stamp(self) -> Stamps:
        return Stamps(self.folder, self.sizes)

    def _list(self) -> dict[str, int]:
        sizes, links = self._walk(self.folder)
        top = self.folder.resolve()
        followed = set()
        for link in links:
            target = link.resolve()
            is_inside = target.is_relative_to(top) and not any(map(_is_hidden, target.relative_to(top).parts))
            leads_to_own_parent = link.parent.resolve().is_relative_to(target)
            if is_inside and target not in followed and not leads_to_own_parent:
                followed.add(target)
                # Links to folders are not followed any further from here, so no loop can form.
                linked_sizes, unfollowed = self._walk(link)
                sizes |= linked_sizes
            else:
                unfollowed = [link]
            self.unfollowed_links += [f"{path.relative_to(self.folder).as_posix()}/" for path in unfollowed]
        return dict(sorted(sizes.items()))

    def _walk(self, start: Path) -> tuple[dict[str, int], list[Path]]:
        """Return the size of each file under `start`, and the links to folders, which are not entered."""
        sizes = {}
        links = []
        for parent, folders, names in os.walk(start):
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            links += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
            for path in (Path(parent, name) for name in names if not _is_hidden(name)):
                name = path.relative_to(self.folder).as_posix()
                if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises at a link into a closed folder)
                    sizes[name] = path.stat().st_size
                elif path.is_symlink():
                    self.unfollowed_links.append(name)
        return sizes, links


class ReplacedFiles(Files):
    """Another model's files, with `configs` in place of its own. Its `hf_quant_config.json` is always left out."""

    def __init__(self, files: Files, configs: dict[str, bytes]) -> None:
        vars(self).update(vars(files))
        self._files = files
        self._configs = configs
        kept = {name: size for name, size in files.sizes.items() if name != "hf_quant_config.json"}
        self.sizes = kept | {name: len(data) for name, data in configs.items()}

    def read(self, name: str, offset: int, count: int) -> bytes:
        if name in self._configs:
            return self._configs[name][offset : offset + count]
        return self._files.read(name, offset, count)

    def fetch(self, names: list[str]) -> None:
        self._files.fetch([name for name in names if name not in self._configs])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__pycache__"))


def refuse_lfs_pointer(start: bytes, where: str) -> None:
    if start.startswith(LFS_POINTER):
        raise Malformed(
            "file-damaged", where, f"{where} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder."
        )


def has_too_many_values(data: bytes) -> bool:
    """Estimate the number of values in JSON text without parsing it, since parsing is what takes the memory."""
    return sum(data.count(mark) for mark in (b",", b"[", b"{")) > MAX_JSON_VALUES


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """Parse an untrusted JSON object, within the limits on its size and depth. `where` names it in errors."""
    refuse_lfs_pointer(data, where)
    if has_too_many_values(data):
        raise Malformed("over-limit", where, f"{where} holds over {MAX_JSON_VALUES:,} JSON values, which is the limit.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed(
            "file-damaged", where, f"{where} is not valid JSON ({error}). Mend it or download it again."
        ) from error
    if not isinstance(value, dict):
        raise Malformed("file-damaged", where, f"{where} must hold a JSON object. Mend it or download it again.")
    if _nests_too_deep(value):
        raise Malformed("over-limit", where, f"{where} nests more than {MAX_JSON_DEPTH} deep, which is the limit.")
    return value


def _nests_too_deep(value: dict[str, Any]) -> bool:
    containers: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = []
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            inner += [child for child in children if isinstance(child, dict | list)]
        containers = inner
    return bool(containers)
