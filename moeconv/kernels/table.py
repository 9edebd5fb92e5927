"""Every kernel. Among those that fit a layer, the earlier one is preferred."""

from dataclasses import replace
from typing import Any

import torch

from moeconv.kernels.kernel import Inputs, Kernel
from moeconv.kernels.layout import Layout
from moeconv.kernels.steps import (
    BLOCK_MAJOR_K,
    FOLD_SM90,
    INTERLEAVE,
    MIX_SM90,
    SHUFFLE_16,
    SHUFFLE_32,
    SWIZZLE,
    TRANSPOSE,
    Step,
)

SM10X, SM12X = (100, 103, 107), (120, 121)
ARCHS = (89, 90, *SM10X, 110, *SM12X)
# The kernels of these architectures have run, on an H100. The others' layouts and calls are only checked.
RUN_ON = (90,)
_BLACKWELL = (*SM10X, 110, *SM12X)
# By input type. docs/validation.md gives the errors behind them.
_TOLERANCES = {"bf16": 0.02, "fp8": 0.06, "fp8-block": 0.06, "mxfp8": 0.06, "nvfp4": 0.2, "mxfp4": 0.25}
_NO_RELU2 = ("swiglu", "clamped-swiglu")
_ROWS = (INTERLEAVE, SHUFFLE_32)


def _cutlass(
    name: str, weights: str | None, inputs: Inputs, archs: tuple[int, ...], layout: Layout, **options: Any
) -> Kernel:
    static = inputs in ("fp8", "nvfp4")
    return Kernel(
        name, "cutlass", weights, inputs, archs, layout, _TOLERANCES[inputs],
        biases=True, static_inputs=static, options=options,
    )  # fmt: skip


def _cutile(
    name: str, weights: str | None, inputs: Inputs, archs: tuple[int, ...], config: str, **steps: Any
) -> Kernel:
    multiple = 64 if weights == "nvfp4" else 32
    layout = Layout("gate", steps.get("steps", ()), steps.get("scales", ()), multiple, multiple)
    return Kernel(name, "cutile", weights, inputs, archs, layout, _TOLERANCES[inputs], options={"config": config})


def _trtllm(name: str, weights: str | None, inputs: Inputs, layout: Layout, function: str, **options: Any) -> Kernel:
    return Kernel(
        name, "trtllm", weights, inputs, SM10X, replace(layout, bias_dtype=torch.float32), _TOLERANCES[inputs],
        activations=(*_NO_RELU2, "relu2"), biases="block" in function, static_inputs=inputs in ("fp8", "nvfp4"),
        experts_multiple=4, options={"function": function, **options},
    )  # fmt: skip


def _trtllm_fp8_block(name: str, *steps: Step) -> Kernel:
    options = {"use_shuffled_weight": SHUFFLE_16 in steps, "weight_layout": 2 if BLOCK_MAJOR_K in steps else 0}
    kernel = _trtllm(name, "fp8-block", "fp8-block", Layout("up", steps, (), 128, 128), "fp8_block_scale", **options)
    # It rounds FC1's output to FP8 as well as the activation's.
    return replace(kernel, activations=_NO_RELU2, tolerance=0.1)


_SWIZZLED = Layout("up", (), SWIZZLE, 128, 128)
_SHUFFLED = Layout("up", _ROWS, (*_ROWS, *SWIZZLE), 256, 128, output_multiple=128)

KERNELS = {
    kernel.id: kernel
    for kernel in (
        _cutlass("C1", None, "bf16", ARCHS, Layout("up", (), (), 8, 8)),
        _cutlass("C2", "fp8", "fp8", ARCHS, Layout("up", (), (), 16, 16)),
        _cutlass(
            "C3", "fp8-block", "fp8-block", (90,), Layout("up", (), (), 128, 128), use_deepseek_fp8_block_scale=True
        ),
        _cutile("U1", None, "bf16", (89, 90, *SM12X), "CuTileBf16Config", steps=(TRANSPOSE,)),
        _cutile("U2", "fp8", "bf16", (89, 90, *SM12X), "CuTileFp8PerTensorBf16Config"),
        _cutile("U2-fp8", "fp8", "fp8", (90, *SM12X), "CuTileFp8PerTensorConfig"),
        _cutile("U3", "mxfp8", "bf16", (89, 90, *SM12X), "CuTileMxfp8Bf16Config"),
        _cutile("U4", "nvfp4", "bf16", (89, 90), "CuTileNvfp4Bf16Config"),
        _cutile("U4-sm120", "nvfp4", "bf16", SM12X, "CuTileNvfp4Bf16Config", scales=SWIZZLE),
        _cutile("U5", "mxfp4", "bf16", (89, 90), "CuTileMxfp4Bf16Config"),
        _cutile("U5-sm120", "mxfp4", "bf16", SM12X, "CuTileMxfp4Bf16Config", scales=SWIZZLE),
        _cutile("U6-mxfp8", "mxfp8", "mxfp8", SM12X, "CuTileMxfp8Config"),
        _cutile("U6-nvfp4", "nvfp4", "nvfp4", SM12X, "CuTileNvfp4Config", scales=SWIZZLE),
        _cutile("U6-mxfp4-mxfp8", "mxfp4", "mxfp8", SM12X, "CuTileMxfp4Mxfp8Config", scales=SWIZZLE),
        _cutile("U6-mxfp4", "mxfp4", "mxfp4", SM12X, "CuTileMxfp4Config", scales=SWIZZLE),
        _cutlass(
            "C4", "mxfp4", "bf16", (90,), Layout("up", MIX_SM90, (FOLD_SM90,), 128, 128), use_w4_group_scaling=True
        ),
        _trtllm(
            "T1",
            None,
            "bf16",
            Layout("up", (*_ROWS, BLOCK_MAJOR_K), (), 64, 128),
            "bf16",
            use_shuffled_weight=True,
            weight_layout=2,
        ),
        _trtllm_fp8_block("T2"),
        _trtllm_fp8_block("T2-shuffled", SHUFFLE_16),
        _trtllm_fp8_block("T2-blocked", SHUFFLE_16, BLOCK_MAJOR_K),
        _trtllm("T3", "mxfp8", "mxfp8", _SHUFFLED, "fp8_block_scale", use_shuffled_weight=True, weight_layout=0),
        replace(
            _trtllm("T4", "fp8", "fp8", Layout("up", _ROWS, (), 128, 128), "fp8_per_tensor_scale"),
            activations=("swiglu", "relu2"),
        ),
        _trtllm("T5", "nvfp4", "nvfp4", _SHUFFLED, "fp4_block_scale"),
        _trtllm("T6", "mxfp4", "mxfp8", _SHUFFLED, "fp4_block_scale"),
        _cutlass("C5", "nvfp4", "nvfp4", _BLACKWELL, Layout("up", (), SWIZZLE, 64, 32, ungated_multiple=128)),
        _cutlass("C6", "mxfp4", "mxfp8", _BLACKWELL, _SWIZZLED, use_mxfp8_act_scaling=True),
        _cutlass("C7", "mxfp8", "mxfp8", SM10X, _SWIZZLED, use_mxfp8_act_scaling=True),
    )
}
BACKENDS = ("cutlass", "trtllm", "cutile")

# `mm_mxfp8`. Its weight is laid out as an FC2 is: the hidden size counts rows, and the intermediate one columns.
DENSE_KERNELS = {
    name: Kernel(name, backend, "mxfp8", "mxfp8", archs, layout, _TOLERANCES["mxfp8"], activations=())
    for name, backend, archs, layout in (
        ("M1", "cutlass", _BLACKWELL, Layout("up", (), SWIZZLE, 32, 32)),
        ("M2", "trtllm", SM10X, Layout("up", (SHUFFLE_32,), (SHUFFLE_32, *SWIZZLE), 32, 256)),
    )
}
