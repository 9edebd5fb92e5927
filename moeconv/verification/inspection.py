"""What a checkpoint is, from its headers alone."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moeconv.kernels.packed_model import open_any
from moeconv.models.fused_modules import list_fused_modules
from moeconv.numerics.devices import explained

INSPECTION_VERSION = 1
_KINDS = {
    "format": "routed experts",
    "shared_experts": "shared experts",
    "dense": "dense MLPs",
    "attention": "attention",
}


@dataclass(frozen=True)
class Part:
    weights: str
    format: str
    parameters: int
    bytes: int
    bits_per_weight: float  # scales included


@dataclass(frozen=True)
class Inspection:
    model: str
    revision: str | None
    family: str
    formats: list[str]
    dialect: str | None
    layers: int
    moe_layers: int
    experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    shards: int
    tensors: int
    parameters: int
    bytes: int
    bits_per_weight: float
    parts: list[Part]

    def to_dict(self) -> dict[str, Any]:
        return {"inspection_version": INSPECTION_VERSION, **asdict(self)}


@explained()
def inspect(model: str | Path, *, revision: str | None = None, family: str | Path | None = None) -> Inspection:
    """For a Hub id this downloads no weights."""
    source, packed = open_any(model, revision, family)
    checkpoint = packed.checkpoint if packed else source.checkpoint
    kinds = {name: _KINDS[unit.group] for unit in list_fused_modules(source) for name in unit.weights}
    totals: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    for name, weight in source.weights.items():
        total = totals[
            kinds.get(name, "the rest"), weight.format.name if weight.format else weight.parts["values"].dtype.lower()
        ]
        total[0] += math.prod(weight.shape)
        total[1] += weight.nbytes
    parts = [Part(*key, count, size, round(8 * size / max(count, 1), 3)) for key, (count, size) in totals.items()]
    parameters, routed = sum(part.parameters for part in parts), source.routed[0][1]
    return Inspection(
        checkpoint.files.label, checkpoint.files.revision, source.family.name, source.formats,
        dialect="packed" if packed else source.quantization.dialect.name if source.quantization else None,
        layers=len(source.layers), moe_layers=len(source.routed), experts=routed.count, top_k=source.config.top_k,
        hidden_size=routed.hidden, intermediate_size=routed.intermediate,
        shards=len(checkpoint.shards), tensors=len(checkpoint.tensors), parameters=parameters, bytes=checkpoint.nbytes,
        bits_per_weight=round(8 * sum(each.nbytes for each in checkpoint.tensors.values()) / parameters, 3),
        parts=sorted(parts, key=lambda part: -part.bytes),
    )  # fmt: skip
