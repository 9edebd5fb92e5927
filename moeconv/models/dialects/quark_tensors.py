"""The table with which Quark's config describes how one tensor is quantized. Such a table is untrusted."""

from dataclasses import dataclass
from typing import Any

from moeconv.models.dialects.dialect import Config
from moeconv.models.dialects.scheme import Activations
from moeconv.numerics.formats import Coding

TENSOR_KEYS = (
    *("block_size", "ch_axis", "dtype", "group_size", "is_dynamic", "qscheme", "scale_format", "scale_type"),
    *("symmetric", "enable_buffer_reuse", "max_input_numel", "observer_cls", "round_method"),
    *("scale_calculation_mode", "zero_point_type"),
)
_ELEMENTS = {"fp4": "e2m1", "fp8_e4m3": "e4m3"}
_MX_GROUP = 32
_FP8_GROUP = 128
# Quark's own reader demands these keys, though they may be null.
_DEMANDED: Config = {"ch_axis": None, "group_size": None, "symmetric": None}


@dataclass(frozen=True)
class Inputs:
    """How a module's inputs are quantized."""

    activations: Activations
    coding: Coding | None = None


def written(table: Config) -> Config:
    return _DEMANDED | table


def weight_coding(table: Any) -> Coding | None:
    """None if moeconv has no such coding."""
    table = _only_stage(table)
    if table is None or table.get("is_dynamic"):
        return None
    if table.get("qscheme") == "per_channel" and table.get("ch_axis") not in (None, 0):
        return None
    return _coding(table)


def inputs_of(table: Any) -> Inputs | None:
    """None if moeconv cannot round inputs in this way."""
    if table is None:
        return Inputs("unquantized")
    table = _only_stage(table)
    if table is None or (coding := _coding(table)) is None:
        return None
    if table.get("is_dynamic"):
        return Inputs("dynamic", coding)
    return None if coding.block else Inputs("static", coding)


def described(table: Any) -> str:
    """A few words for a message."""
    stages = table if isinstance(table, list) else [table]
    keys = ("dtype", "qscheme", "group_size", "block_size", "scale_format")
    names = [
        " ".join(str(stage[key]) for key in keys if stage.get(key)) for stage in stages[:2] if isinstance(stage, dict)
    ]
    return f"{' and '.join(names) or 'no known type':.100}"


def _only_stage(table: Any) -> Config | None:
    """A list of two tables quantizes twice, as NVFP4 does."""
    if isinstance(table, list) and len(table) == 1:
        (table,) = table
    return table if isinstance(table, dict) else None


def _coding(table: Config) -> Coding | None:
    element = _ELEMENTS.get(str(table.get("dtype")))
    qscheme, group, scale_format = table.get("qscheme"), table.get("group_size"), table.get("scale_format")
    is_along_rows = qscheme == "per_group" and table.get("ch_axis") in (None, -1, 1)
    if element is None or table.get("symmetric") is False:
        return None
    if is_along_rows and group == _MX_GROUP and scale_format == "e8m0":
        return Coding(element, (1, _MX_GROUP), "e8m0")
    if element != "e4m3" or scale_format not in (None, "float32"):
        return None
    if qscheme == "per_tensor":
        return Coding(element, global_scale=True)
    if qscheme == "per_channel":
        return Coding(element, (1, 0), "f32")
    if qscheme == "per_block" and table.get("block_size") == [_FP8_GROUP, _FP8_GROUP]:
        return Coding(element, (_FP8_GROUP, _FP8_GROUP), "f32")
    return Coding(element, (1, _FP8_GROUP), "f32") if is_along_rows and group == _FP8_GROUP else None
