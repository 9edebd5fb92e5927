"""Groups a checkpoint's tensors into weights: codes with their scales, or plain values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.errors import Malformed, listing
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.dialects.scheme import SCALARS, StorageScheme
from moeconv.numerics.formats import Format
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

# The dtypes under which tools store each kind of code and scale.
_DTYPES = {
    "e2m1": ("U8", "I8"),
    "e4m3": ("F8_E4M3",),
    "e8m0": ("U8", "F8_E8M0"),
    "f32": (*FLOAT_DTYPES, "F8_E8M0"),
}
_BLOCK_SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")
_QUANTIZED_ENDINGS = (
    *_BLOCK_SCALE_SUFFIXES,
    *("weight_scale_2", "weight_packed", "_global_scale", "input_scale", "pre_quant_scale", "zero_point"),
)
KV_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale")


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """Named and shaped as it would be unquantized."""

    name: str
    shape: tuple[int, ...]
    parts: Mapping[str, TensorInfo]  # just "values" when unquantized
    scheme: StorageScheme | None = None

    @property
    def format(self) -> Format | None:
        return self.scheme.format if self.scheme else None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


def group_weights(
    tensors: Mapping[str, TensorInfo], quantization: QuantizationConfig | None
) -> dict[str, StoredWeight]:
    schemes = quantization.schemes if quantization else []
    weights, loose = sort_out(tensors, schemes)
    if loose:
        formats = ", ".join(sorted({each.format_name for each in schemes})) or "no quantization"
        raise Malformed(
            "tensor-incomplete",
            loose,
            f"{listing(loose)}: these tensors look quantized, but are no whole weight of what the config declares "
            f"({formats}). A scale is absent or misshapen, or the config is wrong: "
            "download the model again, or start from its unquantized release.",
        )
    return weights


def sort_out(
    tensors: Mapping[str, TensorInfo], schemes: list[StorageScheme]
) -> tuple[dict[str, StoredWeight], list[str]]:
    """The weights, and the tensors that look quantized but belong to none."""
    weights, used = {}, set[str]()
    for tensor in tensors.values():
        if len(tensor.shape) >= 2 and tensor.dtype in ("F8_E4M3", "U8", "I8"):
            fits = [found for each in schemes if (found := _match(each, tensor, tensors))]
            if fits:
                weight = max(fits, key=_closeness) if len(fits) > 1 else fits[0]
                weights[weight.name] = weight
                used.update(part.name for part in weight.parts.values())
    loose = []
    for name, tensor in tensors.items():
        if name in used:
            continue
        if tensor.dtype.startswith("F8") or name.endswith(_QUANTIZED_ENDINGS) or name in weights:
            loose.append(name)
        else:
            weights[name] = StoredWeight(name, tensor.shape, {"values": tensor})
    return weights, loose


def _closeness(weight: StoredWeight) -> tuple[int, int, bool]:
    """Static and dynamic forms of one coding both fit; the input scale tells them apart."""
    assert weight.scheme is not None
    exact = sum(tensor.name.endswith(weight.scheme.suffixes[part]) for part, tensor in weight.parts.items())
    return len(weight.parts), exact, (weight.scheme.format.activations == "static") == ("input_scale" in weight.parts)


def _match(scheme: StorageScheme, codes: TensorInfo, tensors: Mapping[str, TensorInfo]) -> StoredWeight | None:
    coding, suffix, shape = scheme.format.coding, scheme.suffixes["codes"], codes.shape
    if codes.dtype not in _DTYPES[coding.element_type] or 0 in shape:
        return None
    if scheme.stacked and codes.name.endswith(f"_{suffix}") and len(shape) == 4:
        stem, shape = codes.name.removesuffix(suffix), (*shape[:2], shape[2] * shape[3])
        name = stem[:-1]
    elif not scheme.stacked and codes.name.endswith(f".{suffix}") and len(shape) <= 3:
        stem = codes.name.removesuffix(suffix)
        name = f"{stem}weight"
    elif not scheme.stacked and len(shape) == 3:  # fused experts: `gate_up_proj`, `gate_up_proj_scale_inv`
        name, stem = codes.name, f"{codes.name}_"
    else:
        return None
    shape = (*shape[:-1], shape[-1] * 8 // coding.element.bits)
    if coding.block and coding.block[0] == 1 and shape[-1] % coding.block_of(*shape[-2:])[1]:
        return None

    parts = {"codes": codes}
    for part, suffix in scheme.suffixes.items():
        if part == "codes":
            continue
        names = (suffix, *_BLOCK_SCALE_SUFFIXES) if part == "block_scales" else (suffix,)
        candidates = (tensors.get(stem + ending) for full in names for ending in (full, full.removeprefix("weight_")))
        if found := next((each for each in candidates if each and _fits(scheme, part, each, shape)), None):
            parts[part] = found
        elif part != "input_scale":
            return None
    return StoredWeight(name, shape, parts, scheme)


def _fits(scheme: StorageScheme, part: str, tensor: TensorInfo, shape: tuple[int, ...]) -> bool:
    if part in SCALARS:
        return tensor.dtype in FLOAT_DTYPES and math.prod(tensor.shape) in (1, math.prod(shape[:-2]))
    coding = scheme.format.coding
    # ModelOpt keeps FP8 block scales as [rows, 1, columns, 1].
    actual, wanted = ([size for size in each if size != 1] for each in (tensor.shape, coding.scales_shape(shape)))
    return tensor.dtype in _DTYPES[str(coding.scale_type)] and actual == wanted
