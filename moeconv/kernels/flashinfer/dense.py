"""The dense MXFP8 GEMM, `flashinfer.mm_mxfp8`. It needs a Blackwell GPU, on which this call has not run."""

from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.kernels.inputs import quantize_inputs
from moeconv.kernels.steps import SWIZZLE, apply_steps
from moeconv.kernels.table import DENSE_KERNELS

_SMALLEST_WIDTH = 128
_BLOCK_WIDTH = 32


@dataclass(frozen=True, eq=False)
class PackedLinear:
    """One MXFP8 Linear in a kernel's layout.

    Attributes:
        arguments: Keyword arguments for `flashinfer.mm_mxfp8`, which also needs `a` and `a_descale`.
    """

    arguments: dict[str, Any]

    def __call__(self, tokens: Tensor) -> Tensor:
        """Quantize the tokens to MXFP8, and multiply them with the weight.

        Args:
            tokens: The inputs `[T, K]`, on the weight's device.

        Returns:
            The outputs, as BF16 `[T, N]`.
        """
        import flashinfer

        codes, block_scales = cast(tuple[Tensor, Tensor], quantize_inputs("mxfp8", tokens))
        swizzled = apply_steps(SWIZZLE, block_scales[None]).flatten()
        return flashinfer.mm_mxfp8(a=codes, a_descale=swizzled, **self.arguments)


def pack_mxfp8_linear(
    weight: Tensor,
    weight_scale: Tensor,
    *,
    kernel: Literal["cutlass", "trtllm", "cutlass-dense-mxfp8", "trtllm-dense-mxfp8"] = "cutlass",
) -> PackedLinear:
    """Pack one MXFP8 Linear for `flashinfer.mm_mxfp8`.

    Args:
        weight: The E4M3 codes `[N, K]`, as a checkpoint stores them.
        weight_scale: The E8M0 block scales `[N, K / 32]`, in any one-byte dtype.
        kernel: The provider of the kernel, or the kernel's name.

    Returns:
        The packed Linear. Call it with tokens, or pass its `arguments` to FlashInfer yourself.

    Raises:
        MoeconvError: The tensors are not MXFP8, or the kernel is unknown or does not take their shape.
    """
    kernels = {dense.provider: dense for dense in DENSE_KERNELS.values()}
    kernels |= {dense.name: dense for dense in DENSE_KERNELS.values()}
    dense_kernel = kernels[schema.choose(kernel, kernels, "The dense kernel")]
    layout = dense_kernel.layout

    rows, columns = weight.shape
    scales_fit = weight_scale.itemsize == 1 and weight_scale.shape == (rows, columns / _BLOCK_WIDTH)
    if weight.dtype != torch.float8_e4m3fn or not scales_fit:
        raise MoeconvError(f"{weight.dtype} {[rows, columns]} with scales {list(weight_scale.shape)} is not MXFP8.")
    aligned = rows % layout.hidden_multiple == 0 and columns % layout.intermediate_multiple == 0
    if min(rows, columns) < _SMALLEST_WIDTH or not aligned:
        raise MoeconvError(
            f"The kernel {dense_kernel.name} takes widths from {_SMALLEST_WIDTH}, in multiples of "
            f"{layout.hidden_multiple} rows and {layout.intermediate_multiple} columns, not {[rows, columns]}. "
            "Keep this Linear in BF16."
        )

    codes = apply_steps(layout.weights, weight[None])[0]
    block_scales = apply_steps(layout.scales, weight_scale.view(torch.uint8)[None]).flatten()
    return PackedLinear(
        {
            "b": codes.T,
            "b_descale": block_scales,
            "out_dtype": torch.bfloat16,
            "use_8x4_sf_layout": False,
            "backend": dense_kernel.provider,
        }
    )
