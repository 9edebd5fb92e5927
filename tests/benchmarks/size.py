"""Peak memory on large models, and the time that planning takes.

python -m tests.benchmarks.size SCRATCH_FOLDER [cpu] [cuda] [planning] [--sparse]

The models need 45 GB of scratch space. With --sparse their weights are zeros, which need none.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import moeconv
from tests.benchmarks.processes import measure
from tests.support.large import make_large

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
            flags = "--format", "fp8-block", "--device", device, "--validate", "kernel" if device == "cuda" else "auto"
            seconds, resident, on_gpu = measure("-c", JOB, "quantize", source, "-o", scratch / "out", *flags)
            print(
                f"{name}, {size:.1f} GB, {device}: {seconds:.0f} s, "
                f"{resident:.2f} GB resident, {float(on_gpu):.2f} GB of GPU",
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
        if devices := [word for word in sys.argv[2:] if word in ("cpu", "cuda")]:
            memory(Path(temporary), devices)
        if "planning" in sys.argv:
            planning(Path(temporary))
