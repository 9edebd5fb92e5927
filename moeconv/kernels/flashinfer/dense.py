"""The dense MXFP8 GEMM, `flashinfer.mm_mxfp8`. It needs a Blackwell GPU, on which this call has not run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.kernels.inputs import quantize_inputs
from moeconv.kernels.steps import SWIZZLE, apply_steps
from moeconv.kernels.table import DENSE_KERNELS

_SMALLEST = 128  # of either width


@dataclass(frozen=True, eq=False)
class PackedLinear:
    """Call it, or pass `arguments` to `flashinfer.mm_mxfp8` beside `a` and `a_descale`."""

    arguments: dict[str, Any]

    def __call__(self, tokens: Tensor) -> Tensor:
        import flashinfer

        codes, scales = quantize_inputs("mxfp8", tokens)
        assert scales is not None
        return flashinfer.mm_mxfp8(a=codes, a_descale=apply_steps(SWIZZLE, scales[None]).flatten(), **self.arguments)


def pack_mxfp8_linear(weight: Tensor, weight_scale: Tensor, *, kernel: str = "cutlass") -> PackedLinear:
    """Pack a Linear as a checkpoint stores it: E4M3 `[N, K]`, with E8M0 bytes `[N, K/32]`."""
    by_backend = {each.backend: each for each in DENSE_KERNELS.values()}
    chosen = by_backend[schema.choose(kernel, by_backend, "The dense kernel")]
    layout, (rows, columns) = chosen.layout, weight.shape
    if weight.dtype != torch.float8_e4m3fn or weight_scale.itemsize != 1 or weight_scale.shape != (rows, columns / 32):
        raise MoeconvError(f"{weight.dtype} {[rows, columns]} with scales {list(weight_scale.shape)} is not MXFP8.")
    if min(rows, columns) < _SMALLEST or rows % layout.hidden_multiple or columns % layout.intermediate_multiple:
        raise MoeconvError(
            f"The kernel {chosen.id} takes widths from {_SMALLEST}, in multiples of {layout.hidden_multiple} rows and "
            f"{layout.intermediate_multiple} columns, not {[rows, columns]}. Keep this Linear in BF16."
        )
    codes = apply_steps(layout.weights, weight[None])[0]
    scales = apply_steps(layout.scales, weight_scale.view(torch.uint8)[None]).flatten()
    options = {"out_dtype": torch.bfloat16, "use_8x4_sf_layout": False, "backend": chosen.backend}
    return PackedLinear({"b": codes.T, "b_descale": scales, **options})
