"""Times a whole Python process."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class ProcessCost:
    seconds: float
    resident_gb: float  # at its peak
    stdout: str


def measure(*arguments):
    """Run Python with these arguments."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = status  # so that Popen does not wait for it again
        stdout.seek(0)
        stderr.seek(0)
        if status != 0:
            raise RuntimeError(stderr.read()[-3000:])
        return ProcessCost(seconds, resident_gb=usage.ru_maxrss * 1024 / 1e9, stdout=stdout.read())
