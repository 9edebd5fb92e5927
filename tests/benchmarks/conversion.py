"""A whole conversion, validation on, beside the floor and llm-compressor.

python -m tests.benchmarks.conversion SCRATCH_FOLDER [--no-peer | --quick] [FORMAT[:ROUNDING] ...]

With a GPU the model has Qwen3-30B-A3B's expert shapes, 9.7 GB; without, Granite's, 2.7 GB. `--quick` gives only the
steady rate, with the weight check and no kernel, so that it can compare formats that no kernel here runs.
"""

import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import moeconv
from tests.benchmarks.floor import floor
from tests.benchmarks.processes import measure
from tests.support.large import make_large

GPU = torch.cuda.is_available()
CASES = ["mxfp8", "fp8-block", "nvfp4:absmax", "nvfp4"]
QUICK_CASES = ["nvfp4", "int4", "int4a8", "int8", "fp8-channel"]
PEER_SCHEMES = {"mxfp8": "MXFP8", "nvfp4:absmax": "NVFP4A16"}
if GPU:
    SHAPE = (8, 128, 2048, 768)
    RUNS = 4
    CASES += ["fp8", "nvfp4a16", "mxfp4"]
else:
    SHAPE = (24, 32, 1024, 512, 122_000)
    RUNS = 2
    PEER_SCHEMES["fp8-block"] = "FP8_BLOCK"
PEER = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore=["re:.*mlp.gate$", "re:.*embed_tokens", "re:.*norm"])
"""


class Stopwatch(moeconv.Progress):
    """Starts when the first byte is read, since planning counts as start-up."""

    def start(self, total_bytes):
        self.started = time.perf_counter()


def cleared(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def options_of(case, validate):
    fmt, _, rounding = case.partition(":")
    options = {"format": fmt, "validate": validate}
    if rounding:
        options["rounding"] = rounding
    return options


def convert(source, output, options):
    """Return the report, and the seconds from the first byte read."""
    stopwatch = Stopwatch()
    report = moeconv.quantize(source, cleared(output), **options, progress=stopwatch)
    return report, time.perf_counter() - stopwatch.started


def measure_quickly(case, source, output, source_gb):
    first, *steady = (convert(source, output, options_of(case, "weights"))[1] for _ in range(RUNS))
    return f"{case:13} steady {source_gb / statistics.median(steady):5.2f} GB/s; first run {first:.1f} s"


def measure_case(case, source, output, source_gb, with_peer):
    """Return the line to print for one `FORMAT[:ROUNDING]`."""
    options = options_of(case, "kernel" if GPU else "auto")
    seconds, floor_seconds = [], []
    for _ in range(RUNS):
        report, taken = convert(source, output, options)
        seconds.append(taken)
        cleared(output)
        started = time.perf_counter()
        floor(source, output, report.output_bytes)
        floor_seconds.append(time.perf_counter() - started)
    # The first run compiles, so it is left out.
    speed = source_gb / statistics.median(seconds[1:])
    floor_speed = source_gb / statistics.median(floor_seconds[1:])

    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    process = measure("-m", "moeconv", "quantize", source, "-o", cleared(output), *flags)
    floor_process = measure("-m", "tests.benchmarks.floor", source, cleared(output), report.output_bytes)
    line = (
        f"{case:13} steady {speed:5.2f} GB/s, floor {floor_speed:5.2f} ({speed / floor_speed:.0%}); "
        f"first run {seconds[0]:.1f} s; "
        f"process {process.seconds:.1f} s in {process.resident_gb:.2f} GB, "
        f"floor {floor_process.seconds:.1f} s ({process.seconds / floor_process.seconds:.2f}x)"
    )
    if with_peer and case in PEER_SCHEMES:
        peer = measure("-c", PEER, source, cleared(output), PEER_SCHEMES[case])
        ratio = peer.seconds / process.seconds
        line += f"; llm-compressor {peer.seconds:.1f} s in {peer.resident_gb:.1f} GB ({ratio:.1f}x moeconv's)"
    return line


def main(scratch, cases, measure_one):
    source = make_large(scratch / "source", *SHAPE)
    source_gb = sum(path.stat().st_size for path in source.glob("*.safetensors")) / 1e9
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {source_gb:.1f} GB")
    for case in cases:
        print(measure_one(case, source, scratch / "out", source_gb), flush=True)


if __name__ == "__main__":
    folder, *named_cases = (word for word in sys.argv[1:] if word not in ("--no-peer", "--quick"))
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        if "--quick" in sys.argv:
            main(Path(temporary), named_cases or QUICK_CASES, measure_quickly)
        else:
            main(Path(temporary), named_cases or CASES, partial(measure_case, with_peer="--no-peer" not in sys.argv))
