"""A layout bound to one layer's format and sizes. It packs and unpacks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeconv.kernels.layout import Layout, Sizes
from moeconv.kernels.steps import apply_steps, as_words, undo_steps
from moeconv.models.activation import Activation
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.formats import Format
from moeconv.numerics.rounding import E4M3_ONE, E8M0_BIAS
from moeconv.numerics.tensor import CODE_DTYPES, SCALE_DTYPES, Matrices, QuantizedTensor

# Keys are fc1_ or fc2_, then weight, scale, global_scale, input_scale or bias.
Packed = dict[str, Tensor]
MATRICES = ("fc1", "fc2")
_SCALE_OF_ONE = {torch.float32: 1.0, torch.uint8: E8M0_BIAS, torch.float8_e4m3fn: E4M3_ONE}


@dataclass(frozen=True)
class Packing:
    layout: Layout
    format: Format | None  # None is BF16
    activation: Activation
    hidden: int
    intermediate: int

    @classmethod
    def of(cls, layout: Layout, experts: ExpertWeights[Matrices]) -> "Packing":
        fmt = experts.up.format if isinstance(experts.up, QuantizedTensor) else None
        return cls(layout, fmt, experts.activation, experts.hidden, experts.intermediate)

    @property
    def sizes(self) -> Sizes:
        return self.layout.sizes(self.hidden, self.intermediate, self.activation.gated)

    def halves(self, matrix: str) -> list[str]:
        """The projections in a matrix, in the kernel's order."""
        if matrix == "fc2":
            return ["down"]
        return sorted(["gate", "up"], key=lambda name: name != self.layout.first) if self.activation.gated else ["up"]

    def pack(self, experts: ExpertWeights[Matrices]) -> Packed:
        """Gate and up must share their global scale."""
        packed: Packed = {}
        for matrix, input_scale in zip(MATRICES, (experts.input_scale, experts.down_input_scale), strict=True):
            packed |= self.pack_weights(matrix, experts.projections)
            if experts.down_bias is not None:
                packed |= self.pack_biases(
                    matrix, {name: vars(experts)[f"{name}_bias"] for name in experts.projections}
                )
            if input_scale is not None:
                packed[f"{matrix}_input_scale"] = input_scale
        return packed

    def pack_weights(self, matrix: str, stacks: Mapping[str, Matrices]) -> Packed:
        halves: list[Any] = [stacks[name] for name in self.halves(matrix)]
        if self.format is None:
            return self._pack(matrix, "weight", [half.bfloat16() for half in halves])
        packed = self._pack(matrix, "weight", [half.codes for half in halves])
        if self.format.coding.scale_type:
            packed |= self._pack(matrix, "scale", [half.block_scales for half in halves])
        if self.format.coding.global_scale:
            packed[f"{matrix}_global_scale"] = halves[0].global_scale
        return packed

    def pack_biases(self, matrix: str, biases: Mapping[str, Tensor]) -> Packed:
        columns = [biases[name].to(self.layout.bias_dtype)[..., None] for name in self.halves(matrix)]
        return {name: bias[..., 0] for name, bias in self._pack(matrix, "bias", columns).items()}

    def unpack(self, packed: Packed) -> ExpertWeights[Matrices]:
        fields: dict[str, Any] = {"gate": None}
        for matrix in MATRICES:
            weights, scales, biases = (self._unpack(matrix, part, packed) for part in ("weight", "scale", "bias"))
            outer = packed.get(f"{matrix}_global_scale")
            for name, codes in weights.items():
                fields[name] = QuantizedTensor(self.format, codes, scales.get(name), outer) if self.format else codes
            fields |= {f"{name}_bias": bias[..., 0] for name, bias in biases.items()}
        fields |= {"input_scale": packed.get("fc1_input_scale"), "down_input_scale": packed.get("fc2_input_scale")}
        return ExpertWeights(activation=self.activation, **fields)

    def outline(self, count: int, biases: bool, input_scales: bool) -> Packed:
        """What `pack` returns, as tensors without data."""

        def empty(matrix: str, part: str, dtype: torch.dtype) -> Tensor:
            return torch.empty(count, *self._shape(matrix, part, padded=False), dtype=dtype, device="meta")

        fields: dict[str, Any] = {"gate": None}
        scalar = torch.empty(count, dtype=torch.float32, device="meta")
        for matrix in MATRICES:
            stack: Matrices = empty(matrix, "weight", torch.bfloat16)
            if fmt := self.format:
                codes, kind = empty(matrix, "weight", CODE_DTYPES[fmt.coding.element_type]), fmt.coding.scale_type
                stack = QuantizedTensor(
                    fmt, codes, empty(matrix, "scale", SCALE_DTYPES[kind]) if kind else None, scalar
                )
            for name in self.halves(matrix):
                fields |= {
                    name: stack,
                    f"{name}_bias": empty(matrix, "bias", torch.float32)[..., 0] if biases else None,
                }
        fields |= dict.fromkeys(("input_scale", "down_input_scale"), scalar if input_scales else None)
        return self.pack(ExpertWeights(activation=self.activation, **fields))

    def _shape(self, matrix: str, part: str, padded: bool) -> tuple[int, ...]:
        """Of one half."""
        sizes = self.sizes
        intermediate = sizes.padded_intermediate if padded else sizes.intermediate
        if matrix == "fc1":
            shape = intermediate, sizes.padded_hidden if padded else sizes.hidden
        else:
            shape = sizes.output_rows if padded else sizes.hidden, intermediate
        if part == "bias":
            return shape[0], 1
        if self.format is None:
            return shape
        return self.format.coding.codes_shape(shape) if part == "weight" else self.format.coding.scales_shape(shape)

    def _pack(self, matrix: str, part: str, halves: list[Tensor]) -> Packed:
        count, rows, columns = halves[0].shape
        padded = self._shape(matrix, part, padded=True)
        joined = halves[0]
        if len(halves) > 1 or padded != (rows, columns):
            joined = joined.new_empty(count, len(halves), *padded)
            if padded != (rows, columns):
                filler = _SCALE_OF_ONE[joined.dtype] if part == "scale" else 0
                (joined.view(torch.uint8) if joined.itemsize == 1 else joined).fill_(filler)
            for at, half in enumerate(halves):
                _copy(joined[:, at, :rows, :columns], half)
            joined = joined.flatten(1, 2)
        return {f"{matrix}_{part}": apply_steps(self.layout.steps(part, len(halves) > 1), joined)}

    def _unpack(self, matrix: str, part: str, packed: Packed) -> dict[str, Tensor]:
        if (tensor := packed.get(f"{matrix}_{part}")) is None:
            return {}
        names = self.halves(matrix)
        (height, width), (rows, columns) = (self._shape(matrix, part, padded) for padded in (True, False))
        joined = undo_steps(self.layout.steps(part, len(names) > 1), tensor, (len(tensor), len(names) * height, width))
        return {name: joined[:, at * height : at * height + rows, :columns] for at, name in enumerate(names)}


def _copy(target: Tensor, source: Tensor) -> None:
    row_bytes = source.shape[-1] * source.itemsize
    wide_target, wide_source = as_words(target, row_bytes), as_words(source, row_bytes)
    if wide_target.dtype == wide_source.dtype:
        wide_target.copy_(wide_source)
    else:
        target.copy_(source)
