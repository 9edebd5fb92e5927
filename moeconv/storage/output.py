"""The output folder. Work goes on in a hidden stage, where it survives a kill. `config.json` appears last."""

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
from moeconv.storage.checkpoint import CONFIG, INDEX
from moeconv.storage.files import Files, parse_json
from moeconv.storage.journal import read_journals, sync
from moeconv.units import show_size

REPORT = "moeconv-report.json"
EVALUATION = "moeconv-eval.json"
REPORT_PAGE = "moeconv-report.html"
_STAGE = ".moeconv-partial"
# In the stage. Hidden files there are never published.
_PENDING_CONFIG = ".config-pending"
_MOVING = ".moving.json"  # the names that an interrupted publication may have left outside the stage


class Output:
    def __init__(self, folder: Path, source: Files, overwrite: bool = False) -> None:
        self.folder, self.overwrite = folder, overwrite
        self.stage = folder / _STAGE
        _require_apart(folder, source)
        if (os.path.lexists(folder) and not folder.is_dir()) or self.stage.is_symlink():
            raise MoeconvError(f"The output {folder} exists and is not a plain folder. Choose another with -o.")

    def free_bytes(self) -> int:
        folder = self.folder.resolve()
        return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free

    def finished_report(self) -> dict[str, Any]:
        """The report of the conversion that is here, if one is."""
        return _read(self.folder / REPORT) if (self.folder / CONFIG).exists() else {}

    def check(self, replacing: bool = False) -> list[str]:
        """Refuse a folder that holds anything but moeconv's own output. Returns the entries to replace."""
        present = {path.name for path in self.folder.glob("*")} - {_STAGE, "lost+found"}
        ours = _listed(self.folder / REPORT, "files")
        ours |= _listed(self.stage / _MOVING, "files") or _listed(self.stage / _MOVING, "old", "new")
        if ours:
            ours |= {EVALUATION, REPORT_PAGE}
        folders_in_use = {name.partition("/")[0] for name in ours}
        foreign = present - folders_in_use
        foreign |= set(_files_under(self.folder, present & folders_in_use - ours)) - ours
        if foreign:
            raise MoeconvError(
                f"The output {self.folder} holds something else: {listing(sorted(foreign))}. "
                "Move that away, or choose a new or empty folder with -o."
            )
        if CONFIG in present and not (self.overwrite or replacing):
            raise MoeconvError(
                f"The output {self.folder} holds an earlier conversion. "
                "Pass --overwrite to replace it, or choose another folder with -o."
            )
        return sorted(present, key=lambda name: name != CONFIG)

    @contextmanager
    def claimed(self, needed_bytes: int) -> Iterator[None]:
        """Keeps other runs out. On an error the stage stays, if it holds work that a rerun can use."""
        made = not self.folder.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self._recover()
                try:
                    yield
                except BaseException as error:
                    if isinstance(error, GateError | Malformed) or not read_journals(self.stage)[1]:
                        _remove([self.stage])
                    raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise MoeconvError(
                f"The disk that holds {self.folder} is full: the output needs {show_size(needed_bytes)}, and "
                f"{show_size(self.free_bytes())} is free. Make space and run this again, or use another disk."
            ) from error
        finally:
            if made:
                with suppress(OSError):  # only an empty folder goes
                    self.folder.rmdir()

    def open_stage(self, changes_since: Callable[[dict[str, Any]], list[str]], needed_bytes: int) -> None:
        """Keep unfinished work only if it was making the same thing.

        `changes_since` takes the identity of an earlier run, and names what is different now.
        """
        earlier, entries = read_journals(self.stage)
        if changes := changes_since(earlier or {}):
            if entries and not self.overwrite:
                changed = " and ".join(changes)
                raise MoeconvError(
                    f"{self.folder} holds an unfinished conversion, and the {changed} changed since it began. "
                    "Restore that to resume, or pass --overwrite to start again."
                )
            _remove([self.stage])
        self.stage.mkdir(exist_ok=True)
        if needed_bytes - sum(path.lstat().st_blocks * 512 for path in self.stage.iterdir()) > self.free_bytes():
            raise OSError(errno.ENOSPC, "")

    def publish(self, config: bytes) -> None:
        old = self.check(replacing=True)
        new = sorted((path.name for path in self.stage.glob("[!.]*")), key=lambda name: name == INDEX)
        files = [*_files_under(self.folder, old), *_files_under(self.stage, new)]
        (self.stage / _PENDING_CONFIG).write_bytes(config)
        (self.stage / _MOVING).write_bytes(json_bytes({"old": old, "new": new, "files": files}))
        for path in (*self.stage.rglob("[!.]*"), self.stage / _PENDING_CONFIG, self.stage / _MOVING, self.stage):
            sync(path)
        _remove([self.folder / name for name in old])
        sync(self.folder)
        for name in new:
            (self.stage / name).rename(self.folder / name)
        sync(self.folder)
        (self.stage / _PENDING_CONFIG).rename(self.folder / CONFIG)
        sync(self.folder)
        _remove([self.stage])

    def _recover(self) -> None:
        """After a publication that was cut short, take its files back into the stage."""
        old, new = (_listed(self.stage / _MOVING, key) for key in ("old", "new"))
        if not new:
            return
        if not (self.folder / CONFIG).exists():
            for path in self.folder.glob("*"):
                if path.name in new and not (self.stage / path.name).exists():
                    path.rename(self.stage / path.name)
                elif path.name in old:
                    _remove([path])
        _remove([self.stage / _MOVING if (self.stage / _PENDING_CONFIG).exists() else self.stage])

    def clear_stage(self) -> None:
        _remove([self.stage])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoeconvError(f"Another moeconv is writing {self.folder}. Wait for it to end.") from None
            except OSError:
                pass  # some network file systems cannot lock
            yield
        finally:
            os.close(descriptor)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def replace_file(path: Path, data: bytes) -> None:
    """Whole or not at all, and never through a link that stands in its place."""
    pending = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with pending.open("xb") as file:
            file.write(data)
        pending.replace(path)
    finally:
        pending.unlink(missing_ok=True)


def digest(*parts: object) -> str:
    return hashlib.sha256(
        b"\0".join(part if isinstance(part, bytes) else repr(part).encode() for part in parts)
    ).hexdigest()[:16]


def _read(record: Path) -> dict[str, Any]:
    try:
        return parse_json(record.read_bytes(), str(record))
    except (OSError, MoeconvError):
        return {}


def _listed(record: Path, *keys: str) -> set[str]:
    try:
        table = _read(record)
        return {Path(name).as_posix() for key in keys for name in table[key]}
    except (LookupError, TypeError):
        return set()


def _files_under(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """These entries, with each folder replaced by the files and links inside it. Python's caches do not count."""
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


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
