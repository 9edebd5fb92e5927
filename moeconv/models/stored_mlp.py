"""A layer's experts, or one MLP, as a checkpoint stores them or will store them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.activation import Activation
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Family, Stacking
from moeconv.models.families.structure import MlpSpec
from moeconv.numerics.formats import Coding, Format
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo
from moeconv.storage.shards import SameShard

if TYPE_CHECKING:
    import torch

    from moeconv.models.experts import ExpertWeights
    from moeconv.models.matrices import Piece, Placed
    from moeconv.numerics.tensor import Matrices


@dataclass(frozen=True)
class StoredMlp:
    """Knows names and shapes without torch. The three methods that move values import `mlp_values` when called."""

    spec: MlpSpec
    family: Family
    weights: Mapping[str, StoredWeight]  # by name; it may hold the rest of the model too

    def of(self, projection: str, experts: range | None = None) -> list[StoredWeight]:
        """The weights that hold this projection, of these experts or of all."""
        weights = [self.weights[name] for name in self.spec.weights(projection, experts)]
        if self.spec.stacked and self.stacking.flat:  # the same bytes, seen expert by expert
            return [replace(weight, shape=self.spec.stack_shape(projection)) for weight in weights]
        return weights

    @property
    def activation(self) -> Activation:
        return self.spec.activation

    @property
    def scheme(self) -> StorageScheme | None:
        return self.of("up", range(1))[0].scheme

    @property
    def format(self) -> Format | None:
        return self.of("up", range(1))[0].format

    @property
    def stacking(self) -> Stacking:
        """How gate and up lie in one tensor, where the experts are stacked."""
        return self.spec.stacking

    @property
    def stacks(self) -> list[str]:
        """The projections that are stored apart. Where gate and up are joined, `up` stands for both."""
        return self.spec.stored_projections

    @property
    def has_input_scales(self) -> bool:
        return all("input_scale" in weight.parts for weight in self.own_weights())

    @property
    def has_biases(self) -> bool:
        return self.spec.stacked is not None and self.stacking.biases

    def own_weights(self) -> Iterator[StoredWeight]:
        """Biases are not among them, because they are read but never changed."""
        for projection in self.stacks:
            yield from self.of(projection)

    def tensors(self) -> list[TensorInfo]:
        return [part for weight in self.own_weights() for part in weight.parts.values()]

    def with_parts(self, is_wanted: Callable[[str], bool]) -> StoredMlp:
        """The same experts with only some parts of each weight, so that only those are written."""
        weights = {}
        for weight in self.own_weights():
            parts = {part: tensor for part, tensor in weight.parts.items() if is_wanted(part)}
            weights[weight.name] = replace(weight, parts=parts)
        return replace(self, weights=weights)

    def shard_groups(self) -> list[SameShard]:
        """The tensors to write. A weight's parts stay in one shard, and like parts of all experts lie side by side."""
        groups = []
        for projection in self.stacks:
            groups += SameShard.stacked(weight.parts.values() for weight in self.of(projection))
        return groups

    def require_uniform(self) -> None:
        """Raises unless all experts store each projection alike, as an engine's one buffer for them demands."""
        for projection in self.stacks:
            first, *others = self.of(projection)
            if first.scheme is None and first.parts["values"].dtype not in FLOAT_DTYPES:
                dtype = first.parts["values"].dtype
                raise MoeconvError(f"{first.name} is {dtype}. Start from a model in BF16, FP16 or FP32.")
            expected = _storage(first)
            for weight in others:
                if _storage(weight) != expected:
                    raise Malformed(
                        "experts-unlike",
                        weight.name,
                        f"{weight.name} is stored in another dtype or format than {first.name}. "
                        "A layer's experts must all be alike: save the model again.",
                    )

    def load(self, folder: Path, experts: range, device: torch.device) -> ExpertWeights[Matrices]:
        """Read these experts as `[experts, out, in]` stacks, whatever their stored layout."""
        from moeconv.models import mlp_values

        return mlp_values.load(self, folder, experts, device)

    def pieces(self, values: ExpertWeights[Matrices], experts: range, placed: Placed) -> Iterator[Piece]:
        """What to write, and where, for these experts' codes and weight scales."""
        from moeconv.models import mlp_values

        return mlp_values.pieces(self, values, experts, placed)

    def input_scale_pieces(self, first: float, down: float, placed: Placed) -> Iterator[Piece]:
        """What to write so that every expert has the layer's input scales: that of gate and up, and that of down."""
        from moeconv.models import mlp_values

        return mlp_values.input_scale_pieces(self, first, down, placed)


def stacks_any_scheme(stacking: Stacking) -> bool:
    """Whether each projection's stack is the `weight` of a module, beside which the engines look for its scales."""
    return stacking.gate is not None and not stacking.flat and all(name.endswith(".weight") for name in stacking.names)


def _storage(weight: StoredWeight) -> tuple[Coding | None, list[str]]:
    dtypes = [tensor.dtype for part, tensor in weight.parts.items() if part != "input_scale"]
    return weight.scheme.format.coding if weight.scheme else None, dtypes
