"""Packs a layer's experts into a kernel's layout, and unpacks them."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from moeconv.kernels.layout import MATRICES, ArrangedPart, Layout
from moeconv.kernels.shapes import PackedShapes
from moeconv.kernels.steps import apply_steps, as_words, undo_steps
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.scales import E4M3_ONE, E8M0_BIAS
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.storage.tensors import TORCH_DTYPES

# A key is `fc1_` or `fc2_`, followed by `weight`, `scale`, `global_scale`, `input_scale` or `bias`.
Packed = dict[str, Tensor]

# What pads block scales. For the one-byte types it is the byte that means 1.
_SCALE_OF_ONE = {torch.float32: 1.0, torch.bfloat16: 1.0, torch.uint8: E8M0_BIAS, torch.float8_e4m3fn: E4M3_ONE}


class Packing(PackedShapes):
    """Moves a layer's values into the shapes that its layout gives, and back."""

    @classmethod
    def of(cls, layout: Layout, experts: ExpertWeights[Matrices]) -> Self:
        """Bind the layout to the format and sizes of these experts."""
        fmt = experts.up.format if isinstance(experts.up, QuantizedTensor) else None
        return cls(layout, fmt, experts.activation, experts.hidden, experts.intermediate)

    def pack(self, experts: ExpertWeights[Matrices]) -> Packed:
        """Pack the weights, biases and input scales. Gate and up must share their global scale."""
        all_biases = {"gate": experts.gate_bias, "up": experts.up_bias, "down": experts.down_bias}
        biases = {name: bias for name, bias in all_biases.items() if bias is not None}
        input_scales = {"fc1": experts.input_scale, "fc2": experts.down_input_scale}
        packed: Packed = {}
        for matrix in MATRICES:
            packed |= self.pack_weights(matrix, experts.projections)
            if experts.down_bias is not None:
                packed |= self.pack_biases(matrix, biases)
            input_scale = input_scales[matrix]
            if input_scale is not None:
                packed[f"{matrix}_input_scale"] = input_scale
        return packed

    def pack_weights(self, matrix: str, stacks: Mapping[str, Matrices]) -> Packed:
        """Pack the codes and scales of `fc1` or `fc2`, from a stack `[E, out, in]` for each of its projections."""
        codes = []
        block_scales = []
        global_scales = []
        for name in self.projections(matrix):
            stack = stacks[name]
            if not isinstance(stack, QuantizedTensor):
                codes.append(stack.bfloat16())
                continue
            codes.append(stack.codes)
            if stack.block_scales is not None and stack.coding.scale is not None:
                # A source's INT4 scales may be wider than BF16. They are rounded here, as the engines round them.
                block_scales.append(stack.block_scales.to(stack.coding.scale.torch_dtype))
            if stack.global_scale is not None and stack.coding.global_scale:
                global_scales.append(stack.global_scale)

        packed = {f"{matrix}_weight": self._arrange(matrix, "weight", codes)}
        if block_scales:
            packed[f"{matrix}_scale"] = self._arrange(matrix, "scale", block_scales)
        if global_scales:
            packed[f"{matrix}_global_scale"] = global_scales[0]
        return packed

    def pack_biases(self, matrix: str, biases: Mapping[str, Tensor]) -> Packed:
        """Pack the bias of `fc1` or `fc2`, from a bias `[E, out]` for each of its projections."""
        dtype = TORCH_DTYPES[self.layout.bias_dtype]
        columns = [biases[name].to(dtype)[..., None] for name in self.projections(matrix)]
        return {f"{matrix}_bias": self._arrange(matrix, "bias", columns)[..., 0]}

    def unpack(self, packed: Packed) -> ExpertWeights[Matrices]:
        """Invert `pack`."""
        stacks: dict[str, Matrices] = {}
        biases: dict[str, Tensor] = {}
        for matrix in MATRICES:
            block_scales = self._restore(matrix, "scale", packed)
            global_scale = packed.get(f"{matrix}_global_scale")
            for name, codes in self._restore(matrix, "weight", packed).items():
                if self.format is None:
                    stacks[name] = codes
                else:
                    stacks[name] = QuantizedTensor(self.format, codes, block_scales.get(name), global_scale)
            for name, column in self._restore(matrix, "bias", packed).items():
                biases[name] = column[..., 0]
        return ExpertWeights(
            gate=stacks.get("gate"),
            up=stacks["up"],
            down=stacks["down"],
            activation=self.activation,
            gate_bias=biases.get("gate"),
            up_bias=biases.get("up"),
            down_bias=biases.get("down"),
            input_scale=packed.get("fc1_input_scale"),
            down_input_scale=packed.get("fc2_input_scale"),
        )

    def _arrange(self, matrix: str, part: ArrangedPart, projections: list[Tensor]) -> Tensor:
        return apply_steps(self.steps(matrix, part), self._pad_and_join(matrix, part, projections))

    def _pad_and_join(self, matrix: str, part: ArrangedPart, projections: list[Tensor]) -> Tensor:
        count, rows, columns = projections[0].shape
        padded_shape = self.projection_shape(matrix, part, padded=True)
        needs_padding = padded_shape != (rows, columns)
        if len(projections) == 1 and not needs_padding:
            return projections[0]

        joined = projections[0].new_empty(count, len(projections), *padded_shape)
        if needs_padding:
            filler = _SCALE_OF_ONE[joined.dtype] if part == "scale" else self._zero(part)
            fillable = joined.view(torch.uint8) if joined.itemsize == 1 else joined
            fillable.fill_(filler)
        for index, projection in enumerate(projections):
            _copy(joined[:, index, :rows, :columns], projection)
        return joined.flatten(1, 2)

    def _zero(self, part: ArrangedPart) -> int:
        """Return what pads weights or biases. For codes it is a byte of those that mean zero."""
        if part == "bias" or self.format is None:
            return 0
        element = self.format.coding.element
        code = element.code_values().index(0.0)
        return sum(code << shift for shift in range(0, 8, element.bits))

    def _restore(self, matrix: str, part: ArrangedPart, packed: Packed) -> dict[str, Tensor]:
        """Undo `_arrange`, and return the part by projection. The result is empty if there is no such part."""
        tensor = packed.get(f"{matrix}_{part}")
        if tensor is None:
            return {}
        joined = undo_steps(self.steps(matrix, part), tensor, self.joined_shape(matrix, part, len(tensor)))
        padded_rows, _ = self.projection_shape(matrix, part, padded=True)
        rows, columns = self.projection_shape(matrix, part, padded=False)
        restored = {}
        for index, name in enumerate(self.projections(matrix)):
            top = index * padded_rows
            restored[name] = joined[:, top : top + rows, :columns]
        return restored


def _copy(target: Tensor, source: Tensor) -> None:
    """Copy in wide words if both tensors' strides allow the same width, since that is faster."""
    row_bytes = source.shape[-1] * source.itemsize
    wide_target = as_words(target, row_bytes)
    wide_source = as_words(source, row_bytes)
    if wide_target.dtype == wide_source.dtype:
        wide_target.copy_(wide_source)
    else:
        target.copy_(source)
