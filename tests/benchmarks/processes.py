"""Times a whole Python process."""

import os
import subprocess
import sys
import tempfile
import time


def measure(*arguments):
    """Seconds, peak resident GB, and the last line that it printed."""
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=printed, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        printed.seek(0)
        log.seek(0)
        if status:
            raise RuntimeError(log.read()[-3000:])
        return seconds, usage.ru_maxrss * 1024 / 1e9, ["", *printed.read().splitlines()][-1]
