"""Groups a checkpoint's tensors into weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.models.dialects.registry import DIALECTS, QuantizationConfig
from moeconv.models.dialects.row_major import BLOCK_SCALE_SUFFIXES
from moeconv.models.dialects.scheme import StorageScheme, table_schemes
from moeconv.models.dialects.stored import KV_CACHE_ZERO_POINTS, StoredWeight
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

# A tensor with one of these endings is part of a quantized weight, in some tool's dialect.
_QUANTIZED_ENDINGS = (
    *BLOCK_SCALE_SUFFIXES,
    "weight_scale_2",
    "weight_packed",
    "_global_scale",
    "input_scale",
    "pre_quant_scale",
    ".qscale_weight",
    "zero_point",
    ".qweight",
    ".qzeros",
)
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")

# From a module and a scheme to whether the config gives the one the other.
_Gives = Callable[[str, StorageScheme], bool]


@dataclass(frozen=True)
class Grouping:
    weights: dict[str, StoredWeight]
    leftovers: list[str]  # tensors that look quantized, but belong to no weight


def group_weights(
    tensors: Mapping[str, TensorInfo], quantization: QuantizationConfig | None
) -> dict[str, StoredWeight]:
    """The weights by name.

    Raises `Malformed` if a tensor looks quantized and fits no declared scheme, and only `MoeconvError` if it may be
    sound in a form that moeconv does not know.
    """
    schemes = quantization.schemes if quantization else []
    grouping = try_grouping(tensors, schemes, cache(quantization.gives) if quantization else None)
    if reason := unread_form(tensors, quantization, grouping):
        raise MoeconvError(f"{reason}, which moeconv cannot read. Start from the unquantized model.")
    if grouping.leftovers:
        formats = ", ".join(sorted({scheme.format_name for scheme in schemes})) or "no quantization"
        raise Malformed(
            "tensor-incomplete",
            grouping.leftovers,
            f"{listing(grouping.leftovers)}: these tensors look quantized, but do not form a whole weight of what the "
            f"config declares ({formats}). A scale is absent or misshapen, or the config is wrong: "
            "correct the config, or start from the unquantized model.",
        )
    return grouping.weights


def unread_form(
    tensors: Mapping[str, TensorInfo], quantization: QuantizationConfig | None, grouping: Grouping
) -> str | None:
    """The start of a sentence, if some tensors are quantized in a way that moeconv does not know."""
    # Inkling keeps a weight's scales below its own name.
    read = {name for name, weight in grouping.weights.items() if weight.scheme}
    with_children = [name for name in tensors if f"{name}.scale" in tensors and name not in read]
    if with_children:
        return f"{listing(with_children)} is quantized in a layout of the model's own"
    if quantization is None:
        return None
    if reason := quantization.dialect.unread_tensors(tensors):
        return reason
    kinds = quantization.unread_kinds
    if kinds and (grouping.leftovers or any(map(_may_be_misread, grouping.weights.values()))):
        return f"Some weights are quantized as {listing(kinds):.200}"
    if not grouping.leftovers:
        return None
    if settings := quantization.dialect.unknown_settings(quantization.config):
        return f"{grouping.leftovers[0]} may follow the quantization config's {listing(settings):.200}"
    if not quantization.has_known_family:
        of_any_family = quantization.dialect.declared(quantization.config)
        if not try_grouping(tensors, of_any_family).leftovers:
            return f"{grouping.leftovers[0]} is stored as in another family's release, in a model of unknown type"
    return None


def _may_be_misread(weight: StoredWeight) -> bool:
    """Codes that hold their own scales pass for plain values, and integers in words for others of another width."""
    if weight.scheme:
        return weight.parts["codes"].dtype == "I32"
    return len(weight.shape) > 1 and weight.parts["values"].dtype in ("U8", "I8")


def try_grouping(
    tensors: Mapping[str, TensorInfo], schemes: list[StorageScheme], gives: _Gives | None = None
) -> Grouping:
    """`gives` tells apart the schemes that store the same tensors."""
    for_tables = table_schemes()
    weights = {}
    used: set[str] = set()
    for tensor in tensors.values():
        if len(tensor.shape) < 2 or tensor.dtype in FLOAT_DTYPES:
            continue
        # Trying every table's scheme on each of 100,000 experts would be slow.
        candidates = schemes if ".experts." in tensor.name else [*for_tables, *schemes]
        if weight := _best_weight(tensor, tensors, candidates, gives):
            weights[weight.name] = weight
            used.update(part.name for part in weight.parts.values())

    leftovers = []
    for name, tensor in tensors.items():
        if name in used:
            continue
        looks_quantized = tensor.dtype.startswith("F8") or name.endswith(_QUANTIZED_ENDINGS)
        if (looks_quantized and not name.endswith(KV_CACHE_ZERO_POINTS)) or name in weights:
            leftovers.append(name)
        else:
            weights[name] = StoredWeight(name, tensor.shape, {"values": tensor})
    return Grouping(weights, leftovers)


def _best_weight(
    codes: TensorInfo, tensors: Mapping[str, TensorInfo], schemes: list[StorageScheme], gives: _Gives | None
) -> StoredWeight | None:
    candidates = []
    for scheme in schemes:
        if weight := DIALECTS[scheme.dialect].recognize(scheme, codes, tensors):
            candidates.append((scheme, weight))
    if len(candidates) <= 1:
        return candidates[0][1] if candidates else None
    # The first expert stands for its layer, as it does in the engines.
    module = _EXPERT_NUMBER.sub("0", candidates[0][1].module)
    return max(candidates, key=lambda pair: (*_closeness(*pair), gives is not None and gives(module, pair[0])))[1]


def _closeness(scheme: StorageScheme, weight: StoredWeight) -> tuple[int, ...]:
    """Ranks the schemes that fit one weight. The input scale tells a coding's static form from its dynamic one.

    Of those that fit equally well, the one that is meant for the fewest modules and families counts.
    """
    separator = "." if weight.name.endswith(".weight") else ""
    exact_names = [
        part for part, tensor in weight.parts.items() if tensor.name.endswith(separator + scheme.suffixes[part])
    ]
    activations_agree = (scheme.served_format.activations == "static") == ("input_scale" in weight.parts)
    is_particular = bool(scheme.tables or scheme.chunked)
    is_for_experts = scheme.read_only and not scheme.linears
    return is_particular, len(weight.parts), len(exact_names), activations_agree, bool(scheme.families), is_for_experts
