"""The output folder.

Work goes on in a hidden staging folder inside it, where it survives a kill. The finished files then move up, and
the config appears last, so that an unfinished output never looks like a model.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from moeconv.errors import GateError, Malformed, MoeconvError, listing
from moeconv.storage.file_layouts import FILE_LAYOUTS, TRANSFORMERS, FileLayout
from moeconv.storage.files import Files, parse_json
from moeconv.storage.journal import read_journals, sync
from moeconv.units import show_size

REPORT = "moeconv-report.json"
EVALUATION = "moeconv-eval.json"
REPORT_PAGE = "moeconv-report.html"
_CONFIGS = {layout.config for layout in FILE_LAYOUTS}
_STAGING = ".moeconv-partial"
# These lie in the staging folder, whose hidden files are never published.
_PENDING_CONFIG = ".config-pending"
_MOVING = ".moving.json"  # It lists what an interrupted `publish` may have left outside the staging folder.
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STAT_BLOCK_BYTES = 512


class Output:
    """A folder that a conversion may write. Making one refuses a folder that overlaps the source, and writes nothing.

    A conversion enters `claimed`, calls `open_staging`, fills `staging`, and ends with `publish`.
    """

    def __init__(self, folder: Path, source: Files, overwrite: bool = False) -> None:
        self.folder = folder
        self.overwrite = overwrite
        self.staging = folder / _STAGING
        _require_apart(folder, source)
        if (os.path.lexists(folder) and not folder.is_dir()) or self.staging.is_symlink():
            raise MoeconvError(f"The output {folder} exists and is not a plain folder. Choose another with -o.")

    def free_bytes(self) -> int:
        folder = self.folder.resolve()
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        return shutil.disk_usage(nearest_existing).free

    def finished_report(self) -> dict[str, Any]:
        """Return the stored report of the finished conversion in the folder. It is empty if there is none."""
        if not self._has_config():
            return {}
        return _read_or_empty(self.folder / REPORT)

    def check(self, replacing: bool = False) -> list[str]:
        """Refuse a folder that holds anything but moeconv's own output, and return the entries to replace.

        An earlier conversion is refused too, unless `overwrite` or `replacing` is set.
        """
        present = {path.name for path in self.folder.glob("*")} - {_STAGING, "lost+found"}
        own_files = self._own_files()
        own_entries = {name.partition("/")[0] for name in own_files}
        own_folders = (present & own_entries) - own_files
        foreign = present - own_entries
        foreign |= set(_files_under(self.folder, own_folders)) - own_files
        if foreign:
            raise MoeconvError(
                f"The output {self.folder} holds something else: {listing(sorted(foreign))}. "
                "Move that away, or choose a new or empty folder with -o."
            )
        if present & _CONFIGS and not (self.overwrite or replacing):
            raise MoeconvError(
                f"The output {self.folder} holds an earlier conversion. "
                "Pass --overwrite to replace it, or choose another folder with -o."
            )
        # The config is removed first, so that a half-removed model does not look whole.
        return sorted(present, key=lambda name: name not in _CONFIGS)

    @contextmanager
    def claimed(self, needed_bytes: int) -> Iterator[None]:
        """Keep other runs out. After an error the staging folder stays, if it holds work that a rerun can use."""
        is_new = not self.folder.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self._recover()
                try:
                    yield
                except BaseException as error:
                    would_fail_again = isinstance(error, GateError | Malformed)
                    if would_fail_again or not self._has_finished_work():
                        self.clear_staging()
                    raise
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            raise MoeconvError(
                f"The disk that holds {self.folder} is full: the output needs {show_size(needed_bytes)}, and "
                f"{show_size(self.free_bytes())} is free. Make space and run this again, or use another disk."
            ) from error
        finally:
            if is_new:
                with suppress(OSError):  # Only an empty folder is removed.
                    self.folder.rmdir()

    def open_staging(self, changes_since: Callable[[dict[str, Any]], list[str]], needed_bytes: int) -> None:
        """Make the staging folder. Unfinished work in it is kept only if it was making the same thing.

        `changes_since` takes the identity of an earlier run, and names what is different now.
        """
        earlier_identity, entries = read_journals(self.staging)
        changes = changes_since(earlier_identity or {})
        if changes:
            if entries and not self.overwrite:
                changed = " and ".join(changes)
                raise MoeconvError(
                    f"{self.folder} holds an unfinished conversion, and the {changed} changed since it began. "
                    "Restore that to resume, or pass --overwrite to start again."
                )
            self.clear_staging()
        self.staging.mkdir(exist_ok=True)
        allocated = sum(path.lstat().st_blocks * _STAT_BLOCK_BYTES for path in self.staging.iterdir())
        if needed_bytes - allocated > self.free_bytes():
            raise OSError(errno.ENOSPC, "")  # `claimed` explains it.

    def publish(self, config: bytes, layout: FileLayout = TRANSFORMERS) -> None:
        """Replace any earlier output with the staged files, and then write the config."""
        old = self.check(replacing=True)
        new = sorted((path.name for path in self.staging.glob("[!.]*")), key=lambda name: name == layout.index)
        files = [*_files_under(self.folder, old), *_files_under(self.staging, new)]
        pending_config = self.staging / _PENDING_CONFIG
        moving = self.staging / _MOVING
        pending_config.write_bytes(config)
        moving.write_bytes(json_bytes({"old": old, "new": new, "files": files}))
        for path in (*self.staging.rglob("[!.]*"), pending_config, moving, self.staging):
            sync(path)

        for name in old:
            _remove(self.folder / name)
        sync(self.folder)
        for name in new:
            (self.staging / name).rename(self.folder / name)
        sync(self.folder)
        pending_config.rename(self.folder / layout.config)
        sync(self.folder)
        self.clear_staging()

    def clear_staging(self) -> None:
        _remove(self.staging)

    def _has_config(self) -> bool:
        return any((self.folder / name).exists() for name in _CONFIGS)

    def _own_files(self) -> set[str]:
        """Return the paths in the folder that moeconv wrote, going by its report and by an interrupted `publish`."""
        names = _listed(self.folder / REPORT, "files")
        # The first release recorded only the top-level entries that it was moving.
        names |= _listed(self.staging / _MOVING, "files") or _listed(self.staging / _MOVING, "old", "new")
        if names:
            names |= {EVALUATION, REPORT_PAGE}
        return names

    def _has_finished_work(self) -> bool:
        _, entries = read_journals(self.staging)
        return bool(entries)

    def _recover(self) -> None:
        """After a `publish` that was cut short, take its files back into the staging folder."""
        moving = self.staging / _MOVING
        old = _listed(moving, "old")
        new = _listed(moving, "new")
        if not new:
            return
        if not self._has_config():
            for path in self.folder.glob("*"):
                if path.name in new and not (self.staging / path.name).exists():
                    path.rename(self.staging / path.name)
                elif path.name in old:
                    _remove(path)
        if (self.staging / _PENDING_CONFIG).exists():
            _remove(moving)
        else:
            self.clear_staging()  # The config had moved, so the output is whole.

    @contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoeconvError(f"Another moeconv is writing {self.folder}. Wait for it to end.") from None
            except OSError:
                pass  # Some network file systems cannot lock.
            yield
        finally:
            os.close(descriptor)


def json_bytes(value: Any) -> bytes:
    """Return the content of a JSON file, in the one form in which moeconv writes them all."""
    return json.dumps(value, indent=2).encode() + b"\n"


def replace_file(path: Path, data: bytes) -> None:
    """Write the file whole or not at all, and never through a link that stands in its place."""
    pending = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with pending.open("xb") as file:
            file.write(data)
        pending.replace(path)
    finally:
        pending.unlink(missing_ok=True)


def digest(*parts: object) -> str:
    """Return a short hash of the parts. Anything but bytes is hashed by its `repr`, which must therefore be stable."""
    encoded = [part if isinstance(part, bytes) else repr(part).encode() for part in parts]
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()[:16]


def _read_or_empty(record: Path) -> dict[str, Any]:
    try:
        return parse_json(record.read_bytes(), str(record))
    except (OSError, MoeconvError):
        return {}


def _listed(record: Path, *keys: str) -> set[str]:
    """Return the paths that a JSON file lists under these keys. A missing or damaged file lists none."""
    table = _read_or_empty(record)
    try:
        return {Path(name).as_posix() for key in keys for name in table[key]}
    except (LookupError, TypeError):
        return set()


def _files_under(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield these entries, with a folder replaced by the files and links inside it. Python's caches do not count."""
    for name in names:
        path = folder / name
        if path.is_symlink() or not path.is_dir():
            yield name
        elif path.name != "__pycache__":
            yield from _files_under(folder, (f"{name}/{child.name}" for child in path.iterdir()))


def _require_apart(folder: Path, source: Files) -> None:
    remedy = "moeconv never changes a source: choose another folder with -o."
    output = Path(os.path.realpath(folder))
    if output.is_relative_to(source.folder):
        raise MoeconvError(
            f"The output {folder} is the source {source.folder}, links to it or lies inside it. {remedy}"
        )
    for name in sorted({*source.sizes, *(path.name for path in source.folder.iterdir())}):
        if Path(os.path.realpath(source.folder / name)).is_relative_to(output):
            raise MoeconvError(f"{source.show(name)} lies in the output {folder}, or links into it. {remedy}")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
