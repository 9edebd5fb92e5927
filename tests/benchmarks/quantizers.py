"""Times each Triton quantizer beside a device copy, ModelOpt, torchao and compressed-tensors. It needs a GPU.

python -m tests.benchmarks.quantizers [--no-peers] [FORMAT:ROUNDING[:TILE] ...]

A tile, such as 2048x4, tries another launch setting: the weights and the warps of one program.
"""

import importlib.util
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from triton.testing import do_bench

from moeconv.numerics.backends import load_backend
from moeconv.numerics.quantize import quantize_together
from moeconv.numerics.rounding import Rounding
from tests.support.weights import FORMATS

# The usual rows, each with its target in GB/s of BF16 input on an H100.
TARGETS = {
    "fp8-block:absmax": 1700,
    "mxfp8:absmax": 1950,
    "nvfp4:absmax": 1000,
    "mxfp4:absmax": 1500,
    "nvfp4:search": 250,
    "mxfp4:search": None,
    "fp8:absmax": None,
    "fp8-channel:absmax": None,
    "int8:absmax": None,
    "int4:absmax": 1500,
    "int4-g128:absmax": 1500,
    "int4:search": 300,
    "int4-g128:search": 300,
}
ENCODER_TILES = ["_ABSMAX_TILE", "_SEARCH_TILE", "_INT4_ABSMAX_TILE", "_INT4_SEARCH_TILE", "_ROWS_TILE"]


def gate_and_up():
    """Return weights of the size of one Qwen3-30B-A3B layer's gate and up: 0.8 GB."""
    return (torch.randn(128, 1536, 2048, device="cuda") * 0.02).bfloat16()


def rate(work, weights, milliseconds=100):
    """Return the speed of `work` in GB/s of `weights`."""
    return weights.nbytes / do_bench(work, warmup=10, rep=milliseconds, return_mode="median") / 1e6


def moeconv_quantizer(weights, name, rounding):
    fmt = FORMATS[name]
    return partial(quantize_together, [weights], fmt, Rounding.for_format(fmt, rounding), load_backend("triton"))


def launched_with(tile):
    """Return a context in which the encoders use a tile such as "2048x4", or their own if it is empty."""
    if not tile:
        return nullcontext()
    backend = load_backend("triton")
    return patch.multiple(backend, **dict.fromkeys(ENCODER_TILES, backend._Tile(*map(int, tile.split("x")))))


def modelopt(matrix, name):
    from modelopt.torch.quantization import qtensor

    return {
        "fp8": lambda: qtensor.FP8QTensor.quantize(matrix),
        "fp8-block": lambda: qtensor.FP8QTensor.quantize(matrix, block_sizes={-2: 128, -1: 128}),
        "mxfp8": lambda: qtensor.MXFP8QTensor.quantize(matrix),
        "nvfp4": lambda: qtensor.NVFP4QTensor.quantize(matrix, 16),
        "mxfp4": lambda: qtensor.MXFP4QTensor.quantize(matrix, 32),
    }.get(name)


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


def compressed_tensors(matrix, name):
    coding = FORMATS[name].coding
    if coding.element_type != "int4":
        return None
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    width = coding.block[1]
    settings = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=width)

    def work():
        scales, zero_points = calculate_qparams(*matrix.unflatten(1, (-1, width)).aminmax(dim=2), settings)
        return pack_to_int32(quantize(matrix, scales, zero_points, settings, dtype=torch.int8), 4)

    return work


def main(rows, with_peers):
    weights = gate_and_up()
    peers = [modelopt, torchao, compressed_tensors] if with_peers else []
    peers = [peer for peer in peers if importlib.util.find_spec(peer.__name__)]
    print(f"{torch.cuda.get_device_name()}, GB/s of BF16 input")
    print(f"device copy {rate(partial(torch.empty_like(weights).copy_, weights), weights):.0f}")
    for row in rows:
        name, _, rest = row.partition(":")
        rounding, _, tile = rest.partition(":")
        with launched_with(tile):
            speed = rate(moeconv_quantizer(weights, name, rounding), weights)
        line = f"{row:24} moeconv {speed:5.0f}"
        target = TARGETS.get(f"{name}:{rounding}")
        if target:
            line += f"  target {target} {'met' if speed >= target else 'MISSED'}"
        if rounding == "absmax" and not tile:  # the peers have no search
            for peer in peers:
                work = peer(weights.flatten(0, 1), name)
                if work is not None:
                    line += f"  {peer.__name__} {rate(work, weights):.0f}"
        print(line, flush=True)


if __name__ == "__main__":
    named_rows = [word for word in sys.argv[1:] if word != "--no-peers"]
    main(named_rows or list(TARGETS), with_peers="--no-peers" not in sys.argv)
