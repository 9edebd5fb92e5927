"""The table of all kernels. Each provider's module holds its own rows."""

from moeconv.kernels.flashinfer import cutile, cutlass, trtllm

# Among the kernels that fit a layer, the earlier one is preferred.
_BY_PREFERENCE = (
    *cutlass.BF16_AND_FP8_KERNELS,
    *cutile.KERNELS,
    *cutlass.HOPPER_4_BIT_KERNELS,
    *trtllm.KERNELS,
    *cutlass.BLACKWELL_KERNELS,
)
KERNELS = {kernel.id: kernel for kernel in _BY_PREFERENCE}

# These multiply with a single Linear. Its weight is laid out as an FC2 is, so a layout's hidden size counts its rows,
# and the intermediate size its columns. Their callers only say whether they can run.
DENSE_KERNELS = {kernel.id: kernel for kernel in (cutlass.DENSE_KERNEL, trtllm.DENSE_KERNEL)}


def providers() -> list[str]:
    return list(dict.fromkeys(kernel.provider for kernel in KERNELS.values()))
