"""Derives the modules that an engine must not treat as quantized from the tensors that are written."""

from collections.abc import Iterable

from moeconv.storage.header import FLOAT_DTYPES, TensorInfo


def skip_list(written: Iterable[TensorInfo], also: Iterable[str]) -> list[str]:
    """Every unquantized linear by its full name, and the entries of `also`.

    Full names are the only safe form: vLLM's `fp8` takes no other, and its other readers match substrings.
    """
    # The engines build a head even when the checkpoint ties it to the embeddings.
    entries = {"lm_head", *also}
    for tensor in written:
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES and tensor.name.endswith(".weight"):
            module = tensor.name.removesuffix(".weight")
            if "embed" not in module.rpartition(".")[2]:
                entries.add(module)
    return sorted(entries)
