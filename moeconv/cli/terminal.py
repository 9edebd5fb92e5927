"""Prints progress, notices and tables. Names from a checkpoint stay plain text."""

import io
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
    """Write control characters as escapes, so that none can drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str = "", err: bool = False) -> None:
    click.echo(printable(text), err=err)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def say_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print columns two spaces apart. Nothing is wrapped, cut or styled, so that commands can be copied from it."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))  # A `Text` is never read as markup.
    if not table.rows:
        return
    console = Console(file=io.StringIO(), width=sys.maxsize, height=1)
    for line in console.render_lines(table, pad=False):
        say(indent + "".join(segment.text for segment in line).rstrip())


class _NoVerdict(click.ClickException):
    exit_code = 2


@contextmanager
def verdict_command() -> Iterator[None]:
    """Exit with status 2 on an error, since this command keeps status 1 for a bad verdict."""
    try:
        yield
    except MoeconvError as error:
        raise _NoVerdict(printable(str(error))) from error


class TerminalProgress(Progress):
    """Shows progress on standard error: as a bar on a terminal, and elsewhere as a line every few seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        self._total = 0
        self._done = 0
        self._started = 0.0
        self._last_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def start(self, total_bytes: int) -> None:
        self._total = total_bytes
        self._done = 0
        self._started = time.monotonic()
        self._last_line = self._started
        if sys.stderr.isatty():
            self._bar = self._bar or _new_bar()
            self._bar.reset(self._bar.task_ids[0], total=total_bytes, status="")

    def advance(self, done_bytes: int) -> None:
        with self._lock:
            self._done += done_bytes
            now = time.monotonic()
            just_finished = done_bytes > 0 and self._done >= self._total
            if self._bar:
                self._bar.update(self._bar.task_ids[0], completed=self._done, status=self._status(now))
            elif just_finished or now - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line = now
                say(f"{self._done / max(self._total, 1):4.0%}  {self._status(now)}", err=True)

    def _status(self, now: float) -> str:
        rate = max(self._done, 1) / max(now - self._started, 1e-6)
        left = timedelta(seconds=round(max(self._total - self._done, 0) / rate))
        decimals = 2 if rate > 1e8 else 4
        return f"{show_size(self._done)} of {show_size(self._total)}, {rate / 1e9:.{decimals}f} GB/s, {left} left"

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
