"""Groups a checkpoint's tensors into weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.errors import Malformed, listing
from moeconv.models.dialects.registry import DIALECTS, QuantizationConfig
from moeconv.models.dialects.row_major import BLOCK_SCALE_SUFFIXES
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

# A tensor with one of these endings is part of a quantized weight, in some tool's dialect.
_QUANTIZED_ENDINGS = (
    *BLOCK_SCALE_SUFFIXES,
    "weight_scale_2",
    "weight_packed",
    "_global_scale",
    "input_scale",
    "pre_quant_scale",
    "zero_point",
)


@dataclass(frozen=True)
class Grouping:
    weights: dict[str, StoredWeight]
    leftovers: list[str]  # tensors that look quantized, but belong to no weight


def group_weights(
    tensors: Mapping[str, TensorInfo], quantization: QuantizationConfig | None
) -> dict[str, StoredWeight]:
    """The weights by name. Raises `Malformed` if a tensor looks quantized and fits no declared scheme."""
    schemes = quantization.schemes if quantization else []
    grouping = try_grouping(tensors, schemes)
    if grouping.leftovers:
        formats = ", ".join(sorted({scheme.format_name for scheme in schemes})) or "no quantization"
        raise Malformed(
            "tensor-incomplete",
            grouping.leftovers,
            f"{listing(grouping.leftovers)}: these tensors look quantized, but do not form a whole weight of what the "
            f"config declares ({formats}). A scale is absent or misshapen, or the config is wrong: "
            "download the model again, or start from its unquantized release.",
        )
    return grouping.weights


def try_grouping(tensors: Mapping[str, TensorInfo], schemes: list[StorageScheme]) -> Grouping:
    weights = {}
    used: set[str] = set()
    for tensor in tensors.values():
        if len(tensor.shape) < 2 or tensor.dtype in FLOAT_DTYPES:
            continue
        if weight := _best_weight(tensor, tensors, schemes):
            weights[weight.name] = weight
            used.update(part.name for part in weight.parts.values())

    leftovers = []
    for name, tensor in tensors.items():
        if name in used:
            continue
        if tensor.dtype.startswith("F8") or name.endswith(_QUANTIZED_ENDINGS) or name in weights:
            leftovers.append(name)
        else:
            weights[name] = StoredWeight(name, tensor.shape, {"values": tensor})
    return Grouping(weights, leftovers)


def _best_weight(
    codes: TensorInfo, tensors: Mapping[str, TensorInfo], schemes: list[StorageScheme]
) -> StoredWeight | None:
    candidates = []
    for scheme in schemes:
        if weight := DIALECTS[scheme.dialect].recognize(scheme, codes, tensors):
            candidates.append((scheme, weight))
    if len(candidates) > 1:
        return max(candidates, key=lambda candidate: _closeness(*candidate))[1]
    return candidates[0][1] if candidates else None


def _closeness(scheme: StorageScheme, weight: StoredWeight) -> tuple[int, int, bool]:
    """Ranks the schemes that fit one weight. The input scale tells a coding's static form from its dynamic one."""
    exact_names = [part for part, tensor in weight.parts.items() if tensor.name.endswith(scheme.suffixes[part])]
    activations_agree = (scheme.format.activations == "static") == ("input_scale" in weight.parts)
    return len(weight.parts), len(exact_names), activations_agree
