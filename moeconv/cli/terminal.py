"""Prints progress, notices and tables. Names from a checkpoint stay plain text."""

import json
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import click

from moeconv.errors import MoeconvError
from moeconv.progress import Progress
from moeconv.units import show_size

_SECONDS_BETWEEN_LINES = 5


def printable(text: str) -> str:
    """Control characters are spelled out, so that none can drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str = "", err: bool = False) -> None:
    click.echo(printable(text), err=err)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def say_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


class _NoVerdict(click.ClickException):
    exit_code = 2


@contextmanager
def verdict_command() -> Iterator[None]:
    """Status 1 is kept for a verdict, so whatever prevents one gives 2."""
    try:
        yield
    except MoeconvError as error:
        raise _NoVerdict(printable(str(error))) from error


class TerminalProgress(Progress):
    """On standard error: a bar on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        self._total = self._done = 0
        self._started = self._shown = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def start(self, total_bytes: int) -> None:
        self._total, self._done = total_bytes, 0
        self._started = self._shown = time.monotonic()
        if sys.stderr.isatty():
            self._bar = self._bar or _new_bar()
            self._bar.reset(self._bar.task_ids[0], total=total_bytes, status="")

    def advance(self, done_bytes: int) -> None:
        with self._lock:
            self._done += done_bytes
            now = time.monotonic()
            rate = max(self._done, 1) / max(now - self._started, 1e-6)
            left = timedelta(seconds=round(max(self._total - self._done, 0) / rate))
            speed = f"{rate / 1e9:.{2 if rate > 1e8 else 4}f} GB/s"
            status = f"{show_size(self._done)} of {show_size(self._total)}, {speed}, {left} left"
            if self._bar:
                self._bar.update(self._bar.task_ids[0], completed=self._done, status=status)
            elif now - self._shown >= _SECONDS_BETWEEN_LINES or (done_bytes and self._done >= self._total):
                self._shown = now
                say(f"{self._done / max(self._total, 1):4.0%}  {status}", err=True)

    def notice(self, message: str) -> None:
        if self._bar:
            self._bar.console.out(printable(f"Note: {message}"), highlight=False)
        else:
            say(f"Note: {message}", err=True)


def _new_bar() -> Any:
    from rich import console, progress

    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TextColumn("{task.fields[status]}")
    bar = progress.Progress(*columns, console=console.Console(stderr=True))
    bar.add_task("", status="")
    bar.start()
    return bar
