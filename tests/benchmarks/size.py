"""Peak memory on large models, and the time that planning takes.

python -m tests.benchmarks.size SCRATCH_FOLDER [cpu] [cuda] [planning] [--sparse]

The models need 45 GB of scratch space. With --sparse their experts are zeros, which need none.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import moeconv
from tests.benchmarks.processes import measure
from tests.support.large import make_large

# Layers, experts, hidden size, intermediate size and, for some, the vocabulary.
MODELS = {"ten Granites": (240, 32, 1024, 512, 1_220_000), "a DeepSeek-V3 layer": (1, 256, 7168, 2048)}
JOB = """
import atexit, torch, moeconv.cli
atexit.register(lambda: print(torch.cuda.max_memory_reserved() / 1e9))
moeconv.cli.run()
"""


def memory(scratch, devices):
    for name, shape in MODELS.items():
        source = make_large(scratch / "source", *shape, fill="--sparse" not in sys.argv)
        size = sum(path.stat().st_size for path in source.iterdir()) / 1e9
        for device in devices:
            validation = "kernel" if device == "cuda" else "auto"
            flags = ["--format", "fp8-block", "--device", device, "--validate", validation]
            cost = measure("-c", JOB, "quantize", source, "-o", scratch / "out", *flags)
            gpu_gb = float(cost.stdout.splitlines()[-1])
            print(
                f"{name}, {size:.1f} GB, {device}: {cost.seconds:.0f} s, "
                f"{cost.resident_gb:.2f} GB resident, {gpu_gb:.2f} GB of GPU",
                flush=True,
            )
            shutil.rmtree(scratch / "out")
        shutil.rmtree(source)


def planning(scratch):
    for layers in (16, 33, 66):
        source = make_large(scratch / str(layers), layers, 384, 128, 128, fill=False)
        started = time.perf_counter()
        moeconv.quantize(source, scratch / "out", format="nvfp4", dry_run=True)
        print(f"a dry run that plans {layers * 384 * 12:,} tensors: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as temporary:
        devices = [word for word in sys.argv[2:] if word in ("cpu", "cuda")]
        if devices:
            memory(Path(temporary), devices)
        if "planning" in sys.argv:
            planning(Path(temporary))
