"""Times each Triton quantizer beside a device copy, ModelOpt and torchao. It needs a GPU.

python -m tests.benchmarks.quantizers [--no-peers]
"""

import sys
from functools import partial

import torch
from triton.testing import do_bench

from moeconv.numerics.backends import load_backend
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding
from tests.support.weights import FORMATS

# Each row is a format, a rounding, and the target in GB/s of BF16 input on an H100.
ROWS = [
    ("fp8-block", "absmax", 1700),
    ("mxfp8", "absmax", 1950),
    ("nvfp4", "absmax", 1000),
    ("mxfp4", "absmax", 1500),
    ("nvfp4", "search", 250),
    ("mxfp4", "search", None),
    ("fp8", "absmax", None),
]


def gate_and_up():
    """Return weights of the size of one Qwen3-30B-A3B layer's gate and up: 0.8 GB."""
    return (torch.randn(128, 1536, 2048, device="cuda") * 0.02).bfloat16()


def rate(work, weights, milliseconds=100):
    """Return the speed of `work` in GB/s of `weights`."""
    return weights.nbytes / do_bench(work, warmup=10, rep=milliseconds, return_mode="median") / 1e6


def moeconv_quantizer(weights, name, rounding):
    fmt = FORMATS[name]
    return partial(quantize_together, [weights], fmt, Rounding.for_format(fmt, rounding), load_backend("triton"))


def modelopt(matrix, name):
    from modelopt.torch.quantization import qtensor

    return {
        "fp8": lambda: qtensor.FP8QTensor.quantize(matrix),
        "fp8-block": lambda: qtensor.FP8QTensor.quantize(matrix, block_sizes={-2: 128, -1: 128}),
        "mxfp8": lambda: qtensor.MXFP8QTensor.quantize(matrix),
        "nvfp4": lambda: qtensor.NVFP4QTensor.quantize(matrix, 16),
        "mxfp4": lambda: qtensor.MXFP4QTensor.quantize(matrix, 32),
    }[name]


def torchao(matrix, name):
    from torchao.prototype.mx_formats import ScaleCalculationMode, mx_tensor, nvfp4_tensor

    def mxfp8(values):
        return mx_tensor.to_mx(values, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)

    def nvfp4(values):
        return nvfp4_tensor.nvfp4_quantize(values, 16, nvfp4_tensor.per_tensor_amax_to_scale(values.abs().max()))

    function = {"mxfp8": mxfp8, "nvfp4": nvfp4}.get(name)
    if function is None:
        return None
    return partial(torch.compile(function), matrix)


def main():
    weights = gate_and_up()
    peers = [] if "--no-peers" in sys.argv else [modelopt, torchao]
    print(f"{torch.cuda.get_device_name()}, GB/s of BF16 input")
    print(f"device copy {rate(partial(torch.empty_like(weights).copy_, weights), weights):.0f}")
    for name, rounding, target in ROWS:
        speed = rate(moeconv_quantizer(weights, name, rounding), weights)
        line = f"{name:10} {rounding:7} moeconv {speed:5.0f}"
        if target:
            line += f"  target {target} {'met' if speed >= target else 'MISSED'}"
        if rounding == "absmax":  # the peers have no search
            for peer in peers:
                work = peer(weights.flatten(0, 1), name)
                if work is not None:
                    line += f"  {peer.__name__} {rate(work, weights):.0f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
