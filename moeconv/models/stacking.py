"""Between a family's fused tensors and gate and up as separate stacks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeconv.models.families.family import Stacking
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize


def half_rows(fused: Stacking, intermediate: int) -> dict[str, slice]:
    """Gate's and up's rows in a gated `[E, 2I, ...]` tensor."""
    if fused.interleaved:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(0, intermediate), "up": slice(intermediate, None)}


def split(fused: Stacking, gate_up: Matrices) -> dict[str, Matrices]:
    """Views where possible. Halves that share a block are decoded."""
    rows = half_rows(fused, gate_up.shape[1] // 2)
    if isinstance(gate_up, QuantizedTensor):
        gate, up = (gate_up.rows(chosen) for chosen in rows.values())
        if gate is not None and up is not None:
            return {"gate": gate, "up": up}
    values = dequantize(gate_up)
    return {name: values[:, chosen] for name, chosen in rows.items()}


def join(fused: Stacking, gate: Matrices | None, up: Matrices) -> Matrices:
    def joined(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack((first, second), 2 if fused.interleaved else 1).flatten(1, 2)

    if gate is None:
        return up
    if not (isinstance(gate, QuantizedTensor) and isinstance(up, QuantizedTensor)):
        return joined(dequantize(gate), dequantize(up))
    if gate.block_scales is None or up.block_scales is None:
        return replace(up, codes=joined(gate.codes, up.codes))
    return replace(up, codes=joined(gate.codes, up.codes), block_scales=joined(gate.block_scales, up.block_scales))


def transpose(matrices: Matrices) -> Matrices:
    """Matrices whose blocks are not square are decoded."""
    turned = matrices.transposed() if isinstance(matrices, QuantizedTensor) else None
    return dequantize(matrices).mT.contiguous() if turned is None else turned


def concatenate(stacks: list[Matrices]) -> Matrices:
    """Several stacks' experts in one."""
    first = stacks[0]
    if len(stacks) == 1:
        return first
    if not isinstance(first, QuantizedTensor):
        return torch.cat([dequantize(stack) for stack in stacks])
    parts: dict[str, Any] = {
        name: torch.cat([getattr(stack, name) for stack in stacks])
        for name, part in vars(first).items()
        if isinstance(part, Tensor)
    }
    return replace(first, **parts)
