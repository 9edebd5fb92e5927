"""The dtypes and shapes of a layer's packed tensors. They follow from the headers, so this needs no torch."""

from dataclasses import dataclass

from moeconv.kernels.layout import MATRICES, ArrangedPart, Layout, Matrix, Sizes
from moeconv.kernels.steps import Shape, Step, shape_after_steps
from moeconv.models.activation import Activation
from moeconv.numerics.formats import Format
from moeconv.storage.header import ITEM_BYTES, TensorInfo


@dataclass(frozen=True)
class PackedShapes:
    """A layout that is bound to one layer's format and sizes."""

    layout: Layout
    format: Format | None  # None is BF16
    activation: Activation
    hidden: int
    intermediate: int

    @property
    def sizes(self) -> Sizes:
        return self.layout.sizes(self.hidden, self.intermediate, self.activation.gated)

    def projections(self, matrix: str) -> list[str]:
        """Name the projections that `fc1` or `fc2` holds, in the kernel's order."""
        if matrix == "fc2":
            return ["down"]
        if not self.activation.gated:
            return ["up"]
        if self.layout.first == "gate":
            return ["gate", "up"]
        return ["up", "gate"]

    def steps(self, matrix: str, part: ArrangedPart) -> list[Step]:
        return self.layout.steps(part, two_halves=len(self.projections(matrix)) == 2)

    def projection_shape(self, matrix: str, part: ArrangedPart, *, padded: bool) -> Shape:
        """Return the rows and columns of this part for one projection of one expert. A bias is a single column."""
        sizes = self.sizes
        intermediate = sizes.padded_intermediate if padded else sizes.intermediate
        if matrix == "fc1":
            rows = intermediate
            columns = sizes.padded_hidden if padded else sizes.hidden
        else:
            rows = sizes.output_rows if padded else sizes.hidden
            columns = intermediate
        if part == "bias":
            return rows, 1
        if self.format is None:
            return rows, columns
        if part == "weight":
            return self.format.coding.codes_shape((rows, columns))
        return self.format.coding.scales_shape((rows, columns))

    def joined_shape(self, matrix: str, part: ArrangedPart, count: int) -> Shape:
        """Return the shape of this part for `count` experts, after padding and joining but before the steps."""
        rows, columns = self.projection_shape(matrix, part, padded=True)
        return count, len(self.projections(matrix)) * rows, columns

    def outline(self, count: int, *, biases: bool, input_scales: bool) -> list[TensorInfo]:
        """List the tensors that packing `count` experts gives, under names such as `fc1_weight`."""
        tensors = []
        for matrix in MATRICES:
            tensors += self._weight_outline(matrix, count)
            if biases:
                column = self._arranged(matrix, "bias", self.layout.bias_dtype, count)
                tensors.append(TensorInfo(column.name, column.dtype, column.shape[:-1]))
            if input_scales:
                tensors.append(TensorInfo(f"{matrix}_input_scale", "F32", (count,)))
        return tensors

    def _weight_outline(self, matrix: Matrix, count: int) -> list[TensorInfo]:
        if self.format is None:
            return [self._arranged(matrix, "weight", "BF16", count)]
        coding = self.format.coding
        tensors = [self._arranged(matrix, "weight", coding.element.stored_dtype, count)]
        if coding.scale is not None:
            tensors.append(self._arranged(matrix, "scale", coding.scale.stored_dtype, count))
        if coding.global_scale:
            tensors.append(TensorInfo(f"{matrix}_global_scale", "F32", (count,)))
        return tensors

    def _arranged(self, matrix: Matrix, part: ArrangedPart, dtype: str, count: int) -> TensorInfo:
        joined = self.joined_shape(matrix, part, count)
        shape = shape_after_steps(self.steps(matrix, part), joined, ITEM_BYTES[dtype])
        return TensorInfo(f"{matrix}_{part}", dtype, shape)
