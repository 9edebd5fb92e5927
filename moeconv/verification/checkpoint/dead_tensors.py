"""Says which tensors outside the experts cannot be all zeros in a working model, and finds those that are."""

import re
from enum import Enum

from moeconv.models.families.family import STANDARD
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.roles import heads, last_name, token_embeddings

_IN_ATTENTION = re.compile(r".*\.(\w*attn|\w*attention|mamba)\..*|.*\.mixer\.\w+_proj")
# An unknown family may have further matrices in attention, which could begin as zeros and never be trained.
_USUAL_IN_ATTENTION = re.compile(r"([qkvo]|qkv|out)_proj|(q|kv)_[ab]_proj\w*|in_proj(_qkvz?|_z)?|w[qkvo]+")
_NORM = re.compile(r".*norm(_f|_\d)?(\.\d+)?|.*\.ln_f")
# The norm inside linear attention multiplies by its weight, even in a family whose other norms add one to theirs.
_GATED_NORM = ".linear_attn.norm"
_OUTPUT_PROJECTION = re.compile(r"o_proj|out_proj|down_proj|dense|wo(_\w+)?|w2")
_BYTES_OF_FLOAT = {"BF16": 2, "F16": 2, "F32": 4}


class Need(Enum):
    """How much a model needs a tensor to hold something else than zeros."""

    ESSENTIAL = "essential"
    OUTPUT = "output"  # Zeros switch a sublayer off, which merged models do on purpose.
    UNKNOWN = "unknown"


def needed_weights(model: Model) -> dict[str, Need]:
    """Biases and the like are left out, and so are MTP layers: one that was never trained does not stop the model."""
    family = model.family
    mtp_prefixes = tuple(f"{layer.name}." for layer in model.layers if layer.is_mtp)
    in_mlps = {name for layer in model.layers for mlp in layer.mlps for name in mlp.all_weights()}
    essential = _named_by_family(model)
    needs = {}
    for name, weight in model.weights.items():
        if name.startswith(mtp_prefixes) or family.is_in_mtp_module(name):
            continue
        is_matrix = len(weight.shape) == 2 and name.endswith(".weight") and name not in in_mlps
        is_norm = len(weight.shape) == 1 and name.endswith(".weight") and _NORM.fullmatch(weight.module)
        if family.is_in_tower(name):
            if is_matrix:
                needs[name] = Need.UNKNOWN
        elif name in essential or (is_matrix and _is_in_attention(model, weight.module)):
            is_output = _OUTPUT_PROJECTION.fullmatch(last_name(weight.module))
            needs[name] = Need.OUTPUT if is_output else Need.ESSENTIAL
        elif is_norm and family is not STANDARD and (family.norm_gain == "weight" or _GATED_NORM in name):
            needs[name] = Need.ESSENTIAL
        elif is_matrix or (is_norm and family.norm_gain == "unknown"):
            needs[name] = Need.UNKNOWN
    return needs


def _is_in_attention(model: Model, module: str) -> bool:
    if not _IN_ATTENTION.fullmatch(module):
        return False
    return model.family is not STANDARD or bool(_USUAL_IN_ATTENTION.fullmatch(last_name(module)))


def _named_by_family(model: Model) -> set[str]:
    family = model.family
    names = {weight.name for weight in token_embeddings(model)}
    if not model.config.get("tie_word_embeddings"):
        names.update(weight.name for weight in heads(model))
    for layer in model.layers:
        names.update(name for fused in layer.attention for name in fused)
        names.update(name for mlp in layer.mlps if mlp.role == "dense" for name in mlp.all_weights())
        if layer.routed:
            router = family.in_block(layer.name, family.router)
            names.update((router, f"{router}.weight"))
            names.update(family.in_block(layer.name, f"{name}.weight") for name in family.latent)
    return names


def is_zero(chunk: memoryview | bytes, dtype: str) -> bool:
    """Whether every value is zero. A float may be a negative zero, as after a multiplication by zero."""
    import numpy as np

    size = _BYTES_OF_FLOAT.get(dtype)
    if size is None:
        return not np.frombuffer(chunk, "u1").any()
    return not (np.frombuffer(chunk, f"u{size}") << 1).any()


def report_zeros(model: Model, names: list[str], compared_with_source: bool, findings: Findings) -> None:
    """`names` are weights that hold only zeros. If the source's differ, the comparison has reported that."""
    needs = needed_weights(model) if names else {}
    for name in names:
        need = needs.get(name)
        if need is Need.ESSENTIAL or (need is Need.OUTPUT and not compared_with_source):
            findings.add("tensor-dead", name, "It holds only zeros.")
        elif need is not None:
            findings.add("tensor-zero", name, "It holds only zeros.")
