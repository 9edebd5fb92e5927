"""Splits and joins the 3-D tensors in which some families stack all experts, with gate and up in one tensor."""

import torch
from torch import Tensor

from moeconv.models.families.family import Stacking
from moeconv.numerics.tensor import Matrices, QuantizedTensor, combine_parts, dequantize


def half_rows(stacking: Stacking, intermediate: int) -> dict[str, slice]:
    """Return the rows of "gate" and of "up" in a tensor `[E, 2 * intermediate, ...]` that holds both."""
    if stacking.interleaved:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(0, intermediate), "up": slice(intermediate, None)}


def split(stacking: Stacking, gate_up: Matrices) -> dict[str, Matrices]:
    """Return "gate" and "up" as views. Quantized halves that share a block are dequantized first."""
    rows = half_rows(stacking, gate_up.shape[1] // 2)
    if isinstance(gate_up, QuantizedTensor):
        gate = gate_up.rows(rows["gate"])
        up = gate_up.rows(rows["up"])
        if gate is not None and up is not None:
            if gate_up.global_scale is not None and gate_up.global_scale.ndim == 2:
                gate = gate.with_parts({"global_scale": gate_up.global_scale[:, 0].contiguous()})
                up = up.with_parts({"global_scale": gate_up.global_scale[:, 1].contiguous()})
            return {"gate": gate, "up": up}
    values = dequantize(gate_up)
    return {"gate": values[:, rows["gate"]], "up": values[:, rows["up"]]}


def join(stacking: Stacking, gate: Matrices | None, up: Matrices) -> Matrices:
    """Undo `split`. Quantized halves must have the same global scale, and no block may span both."""

    def join_rows(gate_rows: Tensor, up_rows: Tensor) -> Tensor:
        return torch.stack((gate_rows, up_rows), 2 if stacking.interleaved else 1).flatten(1, 2)

    if gate is None:
        return up
    if not (isinstance(gate, QuantizedTensor) and isinstance(up, QuantizedTensor)):
        return join_rows(dequantize(gate), dequantize(up))
    gate_parts = gate.parts()
    up_parts = up.parts()
    names = {"codes", *gate.block_parts(), *up.block_parts()}
    return up.with_parts({name: join_rows(gate_parts[name], up_parts[name]) for name in names})


def transpose(matrices: Matrices) -> Matrices:
    """Transpose each matrix. Quantized ones are dequantized first, unless their blocks are square."""
    if isinstance(matrices, QuantizedTensor):
        transposed = matrices.transposed()
        if transposed is not None:
            return transposed
    return dequantize(matrices).mT.contiguous()


def concatenate(stacks: list[Matrices]) -> Matrices:
    """Put the experts of several stacks into one. The result is quantized if all of them are."""
    if len(stacks) == 1:
        return stacks[0]
    quantized = [stack for stack in stacks if isinstance(stack, QuantizedTensor)]
    if len(quantized) == len(stacks):
        return combine_parts(quantized, torch.cat)
    return torch.cat([dequantize(stack) for stack in stacks])
