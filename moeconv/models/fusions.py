"""Finds the linears of a model that an engine joins into one matrix, by the table in `fusions.toml`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from moeconv import schema
from moeconv.models.dialects.stored import StoredWeight

if TYPE_CHECKING:
    from moeconv.models.model import Model


@dataclass(frozen=True)
class Fusion:
    """One matrix of an engine. It is made wherever one module holds all of its parts."""

    name: str  # the engine's own
    parts: tuple[str, ...]  # the linears' last names, in the order of the rows
    model_types: tuple[str, ...] | None = None  # None stands for every model
    engines: tuple[str, ...] | None = None  # None stands for every engine
    # If the other parts have one of these formats and the last is unquantized, the engine builds that one apart.
    last_part_may_stay_beside: tuple[str, ...] = ()


@dataclass(frozen=True)
class JoinedLinears:
    """The weights of one model that make up one such matrix."""

    fusion: Fusion
    weights: tuple[StoredWeight, ...]

    @property
    def are_alike(self) -> bool:
        """Whether all have one format, or all have none."""
        return len({weight.format for weight in self.weights}) == 1


@cache
def known_fusions() -> tuple[Fusion, ...]:
    path = Path(__file__).with_suffix(".toml")
    return tuple(schema.build(Fusion, table, f"{path}: fusions.") for table in schema.read_toml(path)["fusions"])


def joined_linears(model: Model) -> list[JoinedLinears]:
    """Those in towers count too. The model's own MLPs do not, because their gate and up are always joined."""
    model_types = {model.family.name, *model.config.model_types}
    fusions = [item for item in known_fusions() if item.model_types is None or model_types & set(item.model_types)]
    result = []
    for children in _linears_by_parent(model).values():
        for fusion in fusions:
            if all(part in children for part in fusion.parts):
                weights = tuple(children[part] for part in fusion.parts)
                if not _last_part_stays_apart(fusion, weights):
                    result.append(JoinedLinears(fusion, weights))
    return result


def _linears_by_parent(model: Model) -> dict[str, dict[str, StoredWeight]]:
    in_mlps = {name for layer in model.layers for mlp in layer.mlps for name in mlp.all_weights()}
    linears: dict[str, dict[str, StoredWeight]] = defaultdict(dict)
    for name, weight in model.weights.items():
        if name not in in_mlps and len(weight.shape) == 2 and name.endswith(".weight"):
            parent, _, last_name = weight.module.rpartition(".")
            linears[parent][last_name] = weight
    return linears


def _last_part_stays_apart(fusion: Fusion, weights: tuple[StoredWeight, ...]) -> bool:
    first = weights[0].format
    return weights[-1].format is None and first is not None and first.name in fusion.last_part_may_stay_beside
