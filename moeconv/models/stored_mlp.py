"""A layer's experts as a checkpoint stores them, or will."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import Malformed, MoeconvError
from moeconv.models import stacking
from moeconv.models.activation import Activation
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.family import Family, Stacking
from moeconv.models.families.structure import MlpSpec
from moeconv.models.matrices import (
    Piece,
    Placed,
    load_interleaved,
    load_matrices,
    load_scalars,
    matrix_pieces,
    scalar_pieces,
)
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import Matrices
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo
from moeconv.storage.shards import Bundle


@dataclass(frozen=True)
class StoredMlp:
    spec: MlpSpec
    family: Family
    activation: Activation
    weights: Mapping[str, StoredWeight]

    def of(self, projection: str, chosen: range | None = None) -> list[StoredWeight]:
        return [self.weights[name] for name in self.spec.weights(projection, chosen)]

    @property
    def format(self) -> Format | None:
        return self.of("up", range(1))[0].format

    @property
    def stacks(self) -> list[str]:
        """The projections that are stored apart: a fused `up` holds gate too."""
        return ["up", "down"] if self.spec.stacked else list(self.spec.projections)

    @property
    def has_input_scales(self) -> bool:
        return all("input_scale" in weight.parts for stack in self.stacks for weight in self.of(stack))

    @property
    def has_biases(self) -> bool:
        return bool(self.spec.stacked and self._fused.biases)

    def with_parts(self, wanted: Callable[[str], bool]) -> "StoredMlp":
        """For writing only some parts of each weight."""
        weights = (weight for stack in self.stacks for weight in self.of(stack))
        fewer = (
            replace(each, parts={part: each.parts[part] for part in each.parts if wanted(part)}) for each in weights
        )
        return replace(self, weights={weight.name: weight for weight in fewer})

    def tensors(self) -> list[TensorInfo]:
        """Biases are not among them: they are read, but never changed."""
        return [part for stack in self.stacks for weight in self.of(stack) for part in weight.parts.values()]

    def bundles(self) -> list[Bundle]:
        by_stack = (self.of(stack) for stack in self.stacks)
        return [[[weight.parts[part] for weight in weights] for part in weights[0].parts] for weights in by_stack]

    def require_uniform(self) -> None:
        def kind(weight: StoredWeight) -> tuple[Any, ...]:
            dtypes = [tensor.dtype for part, tensor in weight.parts.items() if part != "input_scale"]
            return weight.format and weight.format.coding, dtypes

        for first, *others in map(self.of, self.stacks):
            if not first.scheme and (dtype := first.parts["values"].dtype) not in FLOAT_DTYPES:
                raise MoeconvError(f"{first.name} is {dtype}. Start from a model in BF16, FP16 or FP32.")
            expected = kind(first)
            if odd := next((weight for weight in others if kind(weight) != expected), None):
                raise Malformed(
                    "experts-unlike",
                    odd.name,
                    f"{odd.name} is stored in another dtype or format than {first.name}. "
                    "A layer's experts must all be alike: save the model again.",
                )

    def load(self, folder: Path, chosen: range, device: torch.device) -> ExpertWeights[Matrices]:
        rows = chosen if self.spec.stacked else None
        stacks: dict[str, Any] = {"gate": None}
        scales = {}
        stored = {name: self.of(name, chosen) for name in self.stacks}
        together = None if self.spec.stacked else load_interleaved(folder, stored, device)
        for name, weights in stored.items():
            stack = together[name] if together else load_matrices(folder, weights, device, rows)
            stacks[name] = stacking.transpose(stack) if self.spec.transposed else stack
            scales[name] = load_scalars(folder, weights, "input_scale", device, rows)
        if self.spec.stacked and self.activation.gated:
            stacks |= stacking.split(self._fused, stacks["up"])
        first_scale = scales["up"]
        if first_scale is not None and (gate_scale := scales.get("gate")) is not None:
            first_scale = torch.maximum(first_scale, gate_scale)
        experts = ExpertWeights(
            **stacks, activation=self.activation, input_scale=first_scale, down_input_scale=scales["down"]
        )
        return self._with_biases(experts, folder, chosen, device)

    def pieces(self, experts: ExpertWeights[Matrices], chosen: range, placed: Placed) -> Iterator[Piece]:
        for name in self.stacks:
            stack = experts.projections[name]
            if self.spec.stacked and name == "up":
                stack = stacking.join(self._fused, experts.gate, experts.up)
            if self.spec.transposed:
                stack = stacking.transpose(stack)
            yield from matrix_pieces(self.of(name, chosen), stack, placed, chosen if self.spec.stacked else None)

    def input_scale_pieces(self, first: float, down: float, placed: Placed) -> Iterator[Piece]:
        for name in self.stacks:
            values = torch.full((self.spec.count,), down if name == "down" else first)
            yield from scalar_pieces(self.of(name), "input_scale", values, placed)

    @property
    def _fused(self) -> Stacking:
        return self.family.stacked or Stacking()

    def _with_biases(
        self, experts: ExpertWeights[Matrices], folder: Path, chosen: range, device: torch.device
    ) -> ExpertWeights[Matrices]:
        if not (self.spec.stacked and self._fused.biases):
            return experts
        first, down = (
            load_matrices(folder, [self.weights[f"{name}_bias"]], device, chosen) for name in self.spec.stacked
        )
        assert isinstance(first, Tensor) and isinstance(down, Tensor)
        if not self.activation.gated:
            return replace(experts, up_bias=first, down_bias=down)
        rows = stacking.half_rows(self._fused, self.spec.intermediate)
        return replace(experts, gate_bias=first[:, rows["gate"]], up_bias=first[:, rows["up"]], down_bias=down)
