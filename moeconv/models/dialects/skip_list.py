"""The modules that an engine must not treat as quantized, derived from what is written."""

from collections.abc import Iterable

from moeconv.storage.header import FLOAT_DTYPES, TensorInfo


def skip_list(written: Iterable[TensorInfo], also: Iterable[str]) -> list[str]:
    """Full names only: vLLM's `fp8` takes nothing else, and its other readers match substrings."""
    modules = {
        tensor.name.removesuffix(".weight")
        for tensor in written
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES and tensor.name.endswith(".weight")
    }
    linears = {module for module in modules if "embed" not in module.rpartition(".")[2]}
    # The engines build a head even when the checkpoint ties it to the embeddings.
    return sorted({*linears, *also, "lm_head"})
