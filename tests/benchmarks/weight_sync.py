"""A whole Qwen3-30B-A3B update, a layer at a time, from fused tensors. Needs a GPU.

python -m tests.benchmarks.weight_sync
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import moeconv
from tests.support.large import make_large

LAYERS, EXPERTS, HIDDEN, INTERMEDIATE = 48, 128, 2048, 768
TARGET_SECONDS = 0.15
ROWS = [
    ("mxfp8", {"kernel": "trtllm", "arch": "sm100"}),
    ("mxfp8", {"kernel": "cutlass", "arch": "sm100"}),
    ("mxfp8", {"kernel": "cutile", "arch": "sm90"}),
    ("mxfp8", {}),
    ("fp8-block", {"kernel": "cutlass", "arch": "sm90"}),
    ("nvfp4", {"kernel": "trtllm", "arch": "sm100"}),
]


def seconds(sync, fused):
    """Each layer's 1.2 GB is far beyond the GPU's cache, so one layer's values can stand for all."""
    weights = [
        (f"model.layers.{at}.mlp.experts.{name}", value) for at in range(LAYERS) for name, value in fused.items()
    ]
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in sync(weights):
        pass
    torch.cuda.synchronize()
    return time.perf_counter() - started


def main():
    shapes = {"gate_up_proj": (2 * INTERMEDIATE, HIDDEN), "down_proj": (HIDDEN, INTERMEDIATE)}
    fused = {name: (torch.randn(EXPERTS, *shape, device="cuda") * 0.02).bfloat16() for name, shape in shapes.items()}
    print(
        f"{torch.cuda.get_device_name()}, {LAYERS * sum(each.numel() for each in fused.values()) / 1e9:.0f}e9 weights"
    )
    with tempfile.TemporaryDirectory() as folder:
        make_large(Path(folder), LAYERS, EXPERTS, HIDDEN, INTERMEDIATE, fill=False)  # the sync reads no weights
        for fmt, options in ROWS:
            sync = moeconv.WeightSync(folder, format=fmt, **options)
            median = statistics.median([seconds(sync, fused) for _ in range(6)][1:])
            verdict = (
                f"target {TARGET_SECONDS} {'met' if median < TARGET_SECONDS else 'MISSED'}" if fmt == "mxfp8" else ""
            )
            print(f"{fmt:10} {' '.join(options.values()) or 'canonical':14} {median:.3f} s  {verdict}", flush=True)


if __name__ == "__main__":
    main()
