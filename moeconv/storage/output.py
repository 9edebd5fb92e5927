"""The output folder. Work goes on in a hidden subfolder, and `config.json` leaves it last."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError, listing
from moeconv.storage.checkpoint import CONFIG, INDEX
from moeconv.storage.files import parse_json
from moeconv.units import show_size

REPORT = "moeconv-report.json"
EVALUATION = "moeconv-eval.json"
REPORT_PAGE = "moeconv-report.html"
_STAGE = ".moeconv-partial"
_MOVING = ".moving.json"  # in the stage: the names that an interrupted publication may have left outside it


class Output:
    def __init__(self, folder: Path, source: Path, overwrite: bool = False) -> None:
        self.folder, self.overwrite = folder, overwrite
        self.stage = folder / _STAGE
        if folder.resolve().is_relative_to(source.resolve()):
            raise MoeconvError(
                f"The output {folder} is the source {source}, links to it or lies inside it. "
                "moeconv never changes a source: choose another folder with -o."
            )
        if os.path.lexists(folder) and not folder.is_dir():
            raise MoeconvError(f"The output {folder} exists and is not a folder. Choose another with -o.")

    def free_bytes(self) -> int:
        folder = self.folder.resolve()
        return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free

    def check(self) -> list[str]:
        """Refuse a folder that holds anything but moeconv's own output. Returns the entries to replace."""
        present = {path.name for path in self.folder.glob("*")} - {_STAGE, "lost+found"}
        finished = CONFIG in present
        ours = self._listed(self.folder / REPORT) | self._listed(self.stage / _MOVING) | {EVALUATION, REPORT_PAGE}
        if foreign := sorted(present - ours):
            raise MoeconvError(
                f"The output {self.folder} holds something else: {listing(foreign)}. "
                "Choose a new or empty folder with -o."
            )
        if finished and not self.overwrite:
            raise MoeconvError(
                f"The output {self.folder} holds an earlier conversion. "
                "Pass --overwrite to replace it, or choose another folder with -o."
            )
        return sorted(present, key=lambda name: name != CONFIG)

    @contextmanager
    def staging(self, needed_bytes: int) -> Iterator[Path]:
        """The folder to fill. Leaving the block publishes it; an error removes it."""
        self.check()
        made = not self.folder.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self._clear_stage()
                try:
                    if needed_bytes > self.free_bytes():
                        raise OSError(errno.ENOSPC, "")
                    self.stage.mkdir()
                    yield self.stage
                    self._publish()
                finally:
                    self._clear_stage()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise MoeconvError(
                f"The disk that holds {self.folder} is full: the output needs {show_size(needed_bytes)}, and "
                f"{show_size(self.free_bytes())} is free. Make space, or choose another disk with -o."
            ) from error
        finally:
            if made:
                with suppress(OSError):  # only an empty folder goes
                    self.folder.rmdir()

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

    def _clear_stage(self) -> None:
        if (self.stage / _MOVING).exists() and not (self.folder / CONFIG).exists():
            _remove([path for path in self.folder.glob("*") if path.name in self._listed(self.stage / _MOVING)])
        _remove([self.stage])

    def _publish(self) -> None:
        replaced = self.check()
        names = sorted((path.name for path in self.stage.iterdir()), key=lambda name: (name == CONFIG, name == INDEX))
        (self.stage / _MOVING).write_bytes(json_bytes({"files": replaced + names}))
        for path in self.stage.rglob("*"):
            _sync(path)
        _remove([self.folder / name for name in replaced])
        for name in names:
            if name == CONFIG:
                _sync(self.folder)
            (self.stage / name).rename(self.folder / name)
        _sync(self.folder)

    @staticmethod
    def _listed(record: Path) -> set[str]:
        try:
            return {Path(name).parts[0] for name in parse_json(record.read_bytes(), str(record))["files"]}
        except (OSError, MoeconvError, LookupError, TypeError):
            return set()


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
