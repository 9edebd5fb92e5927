"""A whole conversion, validation on, beside the floor and llm-compressor.

python -m tests.benchmarks.conversion SCRATCH_FOLDER [--no-peer] [FORMAT[:ROUNDING] ...]

With a GPU the model has Qwen3-30B-A3B's expert shapes, 9.7 GB; without, Granite's, 2.7 GB.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import moeconv
from tests.benchmarks.floor import floor
from tests.benchmarks.processes import measure
from tests.support.large import make_large

GPU = torch.cuda.is_available()
SHAPE = (8, 128, 2048, 768) if GPU else (24, 32, 1024, 512, 122_000)
CASES = ["mxfp8", "fp8-block", "nvfp4:absmax", "nvfp4", *(["fp8", "nvfp4a16", "mxfp4"] if GPU else [])]
PEER_SCHEMES = {"mxfp8": "MXFP8", "nvfp4:absmax": "NVFP4A16"} | ({} if GPU else {"fp8-block": "FP8_BLOCK"})
PEER = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore=["re:.*mlp.gate$", "re:.*embed_tokens", "re:.*norm"])
"""


class Stopwatch(moeconv.Progress):
    """From the first byte read: planning is start-up."""

    def start(self, total_bytes):
        self.started = time.perf_counter()


def main(scratch, cases, with_peer):
    source, output = make_large(scratch / "source", *SHAPE), scratch / "out"
    size = sum(path.stat().st_size for path in source.glob("*.safetensors")) / 1e9

    def fresh():
        shutil.rmtree(output, ignore_errors=True)
        return output

    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {size:.1f} GB")
    for case in cases:
        fmt, _, rounding = case.partition(":")
        options = {"format": fmt, "validate": "kernel" if GPU else "auto"} | (
            {"rounding": rounding} if rounding else {}
        )
        ours, floors = [], []
        for _ in range(4 if GPU else 2):  # the first compiles
            report = moeconv.quantize(source, fresh(), **options, progress=(watch := Stopwatch()))
            ours.append(time.perf_counter() - watch.started)
            fresh()
            started = time.perf_counter()
            floor(source, output, report.output_bytes)
            floors.append(time.perf_counter() - started)
        steady, least = (size / statistics.median(times[1:]) for times in (ours, floors))
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        whole, resident, _ = measure("-m", "moeconv", "quantize", source, "-o", fresh(), *flags)
        whole_floor = measure("-m", "tests.benchmarks.floor", source, fresh(), report.output_bytes)[0]
        line = (
            f"{case:13} steady {steady:5.2f} GB/s, floor {least:5.2f} ({steady / least:.0%}); "
            f"first run {ours[0]:.1f} s; "
            f"process {whole:.1f} s in {resident:.2f} GB, floor {whole_floor:.1f} s ({whole / whole_floor:.2f}x)"
        )
        if with_peer and case in PEER_SCHEMES:
            seconds, resident, _ = measure("-c", PEER, source, fresh(), PEER_SCHEMES[case])
            line += f"; llm-compressor {seconds:.1f} s in {resident:.1f} GB ({seconds / whole:.1f}x ours)"
        print(line, flush=True)


if __name__ == "__main__":
    folder, *named = (word for word in sys.argv[1:] if word != "--no-peer")
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        main(Path(temporary), named or CASES, "--no-peer" not in sys.argv)
