"""Run vLLM's or SGLang's own checkpoint loader on the CPU.

usage: python -m tests.engines.loaders.engine_load vllm|sglang [-v] CHECKPOINT [CHECKPOINT ...]

`ok` proves names, shapes and skip lists at TP 1: every parameter is written and every tensor is consumed.
It proves nothing about values or kernels. The first run installs both engines, 2.7 GB, in the user's cache.

Prints one line per checkpoint: ok, FAIL with the reason, or UNJUDGED with the reason.
Exits 0 if all are ok, 1 if any fails, otherwise 2. -v shows engine logs and tracebacks.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moeconv-engine-load"
VENV = CACHE.absolute() / "venv"
PYTHON = VENV / "bin" / "python"
TORCH = "torch==2.13.0"

# Engine settings in the caller's environment could change a verdict, so they are dropped.
DROPPED = ("VLLM_", "SGLANG_", "SGL_", "OTEL_", "PYTHON")
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_TARGET_DEVICE": "cpu",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
}


def clean_env():
    return {k: v for k, v in os.environ.items() if not k.startswith(DROPPED)}


def setup():
    """Build the venv, unless a finished one with the same pins is there."""
    pins = HERE / "requirements.txt"
    wanted = f"{TORCH}\n{pins.read_text()}"
    stamp = VENV / "installed.txt"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
            return
        if sys.platform != "linux" or sys.version_info < (3, 11):
            raise RuntimeError("the engines need Linux and Python 3.11 or newer")
        print(f"engine-load: installing the engines in {VENV}", file=sys.stderr)
        shutil.rmtree(VENV, ignore_errors=True)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
        for step in (
            [sys.executable, "-m", "venv", VENV],
            [*pip, TORCH, "--constraint", pins],
            [*pip, "--no-deps", "--requirement", pins],
        ):
            done = subprocess.run(step, env=clean_env(), capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"setup failed:\n{(done.stdout + done.stderr)[-2000:]}")
        stamp.write_text(wanted)


class Loader:
    """One engine in a process of its own, which is started when it is needed, and again if it dies."""

    def __init__(self, engine, verbose=False):
        self._engine = engine
        self._verbose = verbose
        self._resources = ExitStack()
        self._worker = None

    def verdict(self, path, flags=()):
        """`flags` are those of the engine's command line."""
        if self._worker is None:
            self._start()
        print(json.dumps([str(Path(path).resolve()), *flags]), file=self._worker.stdin, flush=True)
        if line := self._worker.stdout.readline():
            return line.rstrip()
        status = self._worker.wait()
        self.close()
        return f"UNJUDGED worker ended with status {status}: run with -v for its log"

    def close(self):
        self._resources.close()
        self._worker = None

    def _start(self):
        setup()
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory())
        log = self._resources.enter_context(Path(scratch, "log").open("w+"))  # noqa: SIM115
        worker = subprocess.Popen(
            [PYTHON, HERE / f"{self._engine}_worker.py"],
            cwd=scratch,
            env=worker_env(scratch),
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._verbose else log,
        )
        self._worker = self._resources.enter_context(worker)
        if "ready\n" not in worker.stdout:
            log.seek(0)
            message = f"{self._engine} did not start:\n{log.read()[-2000:]}"
            self.close()
            raise RuntimeError(message)


def worker_env(scratch):
    # The engines keep caches under the home folder; give them a throwaway one.
    homes = {"HOME": scratch, "XDG_CACHE_HOME": scratch}
    return {**clean_env(), **SETTINGS, **homes, "PYTHONPYCACHEPREFIX": str(VENV / "bytecode")}


def verdicts(engine, paths, verbose=False, flags=()):
    with closing(Loader(engine, verbose)) as loader:
        return [loader.verdict(path, flags) for path in paths]


def main(args):
    if "-h" in args or "--help" in args:
        print(__doc__)
        return 0
    verbose = "-v" in args
    command, *paths = [a for a in args if a != "-v"] or [""]
    if command not in ("vllm", "sglang") or not paths:
        print(__doc__, file=sys.stderr)
        return 2
    seen = set()
    for path, verdict in zip(paths, verdicts(command, paths, verbose), strict=True):
        print(f"{path}: {verdict}")
        seen.add(verdict.split()[0])
    return 1 if "FAIL" in seen else 0 if seen <= {"ok"} else 2


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (OSError, RuntimeError) as error:
        print(f"engine-load: {error}", file=sys.stderr)
        sys.exit(2)
