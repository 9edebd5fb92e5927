"""Derives the modules that an engine must not treat as quantized from the tensors that are written."""

from collections.abc import Iterable

from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

# Matrices that the engines load into a linear of its own: that of torch's attention, and ERNIE's router for images.
_OTHER_LINEARS = (".in_proj_weight", ".gate.weight_1")
# Any other name with "embed" in it may be a linear's, such as `embedding_projection`.
_EMBEDDINGS = frozenset(
    {"embed", "embed_tokens", "embeddings", "tok_embeddings", "word_embeddings", "pos_embed", "position_embedding"}
)


def skip_list(written: Iterable[TensorInfo], also: Iterable[str]) -> list[str]:
    """Every unquantized linear by its full name, and the entries of `also`.

    Full names are the only safe form: vLLM's `fp8` takes no other, and its other readers match substrings.
    """
    # The engines build a head even when the checkpoint ties it to the embeddings.
    entries = {"lm_head", *also}
    matrices = {tensor.name: tensor for tensor in written if len(tensor.shape) == 2}
    for name, tensor in matrices.items():
        if tensor.dtype not in FLOAT_DTYPES or not name.endswith((".weight", *_OTHER_LINEARS)):
            continue
        module = name.removesuffix(".weight")
        parent, _, last_name = module.rpartition(".")
        if last_name not in _EMBEDDINGS:
            entries.add(module)
        # A layer whose values are its keys stores no v_proj. vLLM builds one, and wants it treated as k_proj is.
        if last_name == "k_proj" and f"{parent}.v_proj.weight" not in matrices:
            entries.add(f"{parent}.v_proj")
    return sorted(entries)
