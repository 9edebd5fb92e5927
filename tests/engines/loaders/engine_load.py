"""Run vLLM's or SGLang's own checkpoint loader on the CPU.

usage: python -m tests.engines.loaders.engine_load vllm|sglang [-v] CHECKPOINT [CHECKPOINT ...]

`ok` proves names, shapes and skip lists at TP 1: every parameter is written and every tensor is consumed.
It proves nothing about values or kernels. The first run installs both engines, 2.7 GB, in the user's cache.

Prints one line per checkpoint: ok, FAIL with the reason, or UNJUDGED with the reason.
Exits 0 if all are ok, 1 if any fails, otherwise 2. -v shows engine logs and tracebacks.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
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


def run_worker(engine, paths, verbose):
    """Yield a verdict for each path the worker gets to, and one for a path it dies on."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        # The engines keep caches under the home folder; give them a throwaway one.
        env = {**clean_env(), **SETTINGS, "HOME": scratch, "XDG_CACHE_HOME": scratch}
        env["PYTHONPYCACHEPREFIX"] = str(VENV / "bytecode")
        command = [PYTHON, HERE / f"{engine}_worker.py", *map(os.path.abspath, paths)]
        with subprocess.Popen(
            command,
            cwd=scratch,
            env=env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if verbose else log,
        ) as worker:
            started, left = False, len(paths)
            for line in worker.stdout:
                if line == "ready\n":
                    started = True
                elif started:
                    left -= 1
                    yield line.rstrip()
        if left:
            log.seek(0)
            errors = [line.strip() for line in log if "Error" in line] if not started else []
            last = errors[-1][:300] if errors else "run with -v for its log"
            verdict = f"UNJUDGED worker ended with status {worker.returncode}: {last}"
            yield from [verdict] * (1 if started else left)


def verdicts(engine, paths, verbose=False):
    """One for each path. A worker that dies is started again for the rest."""
    setup()
    found = []
    while len(found) < len(paths):
        found += run_worker(engine, paths[len(found) :], verbose)
    return found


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
