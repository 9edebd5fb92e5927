"""Describes a checkpoint from its headers alone."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moeconv.kernels.packed_model import open_any
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.kv_cache import stored_cache
from moeconv.models.model import Model
from moeconv.numerics.devices import explained

INSPECTION_VERSION = 1

# From a recipe's key for a kind of weights to the name that users see.
_KIND_NAMES = {
    "format": "routed experts",
    "shared_experts": "shared experts",
    "dense": "dense MLPs",
    "attention": "attention",
}


@dataclass(frozen=True)
class Part:
    """The weights of one kind that are stored in one format.

    Attributes:
        weights: The kind: "routed experts", "shared experts", "dense MLPs", "attention" or "the rest".
        format: The format's name, or the dtype of unquantized weights, such as "bf16".
        parameters: How many weights there are.
        bytes: Their stored size, with their scales.
        bits_per_weight: That size divided among the weights.
    """

    weights: str
    format: str
    parameters: int
    bytes: int
    bits_per_weight: float


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found.

    Attributes:
        model: The folder or Hub id.
        revision: The Hub commit, or None for a folder.
        family: The name of the model's family.
        formats: The quantized formats that occur. It is empty for an unquantized model.
        dialect: The dialect of the quantization config, "packed" for a packed checkpoint, or None if unquantized.
        layers: The number of layers, with any MTP layers.
        moe_layers: How many of them have routed experts.
        experts: The number of routed experts in a layer.
        top_k: How many of them each token uses, or None if the config does not say.
        hidden_size: The width of a routed expert's input.
        intermediate_size: The width inside a routed expert.
        shards: The number of safetensors files.
        tensors: The number of stored tensors, with the scales.
        parameters: The number of weights, without the scales.
        bytes: The size of the shards.
        bits_per_weight: The size of all tensors, divided among the weights.
        parts: The weights by kind and format, the largest first.
        kv_cache: The kind of quantized KV cache that the config declares, such as "fp8".
        kv_cache_scales: "measured" or "from the source" if moeconv's report says so, and otherwise "stored". It is
            None if the checkpoint has no such scales.
    """

    model: str
    revision: str | None
    family: str
    formats: list[str]
    dialect: str | None
    layers: int
    moe_layers: int
    experts: int
    top_k: int | None
    hidden_size: int
    intermediate_size: int
    shards: int
    tensors: int
    parameters: int
    bytes: int
    bits_per_weight: float
    parts: list[Part]
    kv_cache: str | None = None
    kv_cache_scales: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Converts the result to plain data.

        Returns:
            What `moeconv inspect --json` prints: the fields, with `inspection_version`.
        """
        return {"inspection_version": INSPECTION_VERSION, **asdict(self)}


@explained()
def inspect(model: str | Path, *, revision: str | None = None, family: str | Path | None = None) -> Inspection:
    """Reads a checkpoint's family, formats and sizes from its config and headers. It downloads no weights.

    Args:
        model: The checkpoint's folder or Hub id. It may be packed for a kernel.
        revision: The branch, tag or commit of a Hub id.
        family: A TOML file that describes a model family which moeconv does not know.

    Returns:
        The description.

    Raises:
        MoeconvError: If the checkpoint is not found, is malformed, or is of a kind that moeconv cannot read.
    """
    canonical, packed = open_any(model, revision, family)
    dialect: str | None
    if packed:
        checkpoint = packed.checkpoint
        dialect = "packed"
    else:
        checkpoint = canonical.checkpoint
        dialect = canonical.quantization.dialect.name if canonical.quantization else None

    cache = stored_cache(canonical)
    parts = _parts(canonical)
    parameters = sum(part.parameters for part in parts)
    tensor_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    _, routed = canonical.routed[0]
    return Inspection(
        model=checkpoint.files.label,
        revision=checkpoint.files.revision,
        family=canonical.family.name,
        formats=canonical.formats,
        dialect=dialect,
        layers=len(canonical.layers),
        moe_layers=len(canonical.routed),
        experts=routed.count,
        top_k=canonical.config.declared_top_k,
        hidden_size=routed.hidden,
        intermediate_size=routed.intermediate,
        shards=len(checkpoint.shards),
        tensors=len(checkpoint.tensors),
        parameters=parameters,
        bytes=checkpoint.nbytes,
        bits_per_weight=_bits_per_weight(tensor_bytes, parameters),
        parts=parts,
        kv_cache=cache.kind,
        kv_cache_scales=cache.origin(checkpoint.files),
    )


def _parts(model: Model) -> list[Part]:
    kinds = {name: _KIND_NAMES[fused.group] for fused in list_fused_modules(model) for name in fused.weights}
    by_kind_and_format: dict[tuple[str, str], list[StoredWeight]] = defaultdict(list)
    for name, weight in model.weights.items():
        format_name = weight.format.name if weight.format else weight.parts["values"].dtype.lower()
        by_kind_and_format[kinds.get(name, "the rest"), format_name].append(weight)

    parts = []
    for (kind, format_name), weights in by_kind_and_format.items():
        parameters = sum(math.prod(weight.shape) for weight in weights)
        size = sum(weight.nbytes for weight in weights)
        bits = _bits_per_weight(size, parameters)
        parts.append(Part(weights=kind, format=format_name, parameters=parameters, bytes=size, bits_per_weight=bits))
    return sorted(parts, key=lambda part: -part.bytes)


def _bits_per_weight(size: int, parameters: int) -> float:
    return round(8 * size / max(parameters, 1), 3)
