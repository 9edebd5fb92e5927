"""Between a family's fused tensors and gate and up as separate stacks."""

import torch
from torch import Tensor

from moeconv.families.family import Fused


def half_rows(fused: Fused, intermediate: int) -> dict[str, slice]:
    """Gate's and up's rows in a gated `[E, 2I, ...]` tensor."""
    if fused.interleaved:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(0, intermediate), "up": slice(intermediate, None)}


def join(fused: Fused, gate: Tensor | None, up: Tensor) -> Tensor:
    return up if gate is None else torch.stack((gate, up), 2 if fused.interleaved else 1).flatten(1, 2)
