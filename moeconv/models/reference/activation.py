"""Each kind of activation, written out."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moeconv.models.activation import Activation


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """Returns down's input. `gate` is None for experts that have none."""
    if gate is None:
        return up.relu().square()
    limit = activation.limit
    match activation.kind:
        case "geglu":
            return gelu(gate, approximate="tanh") * up
        case "late-clamp-swiglu":
            return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        case "clamped-swiglu":
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(-limit, limit) + activation.beta)
        case "situ":
            if activation.up_limit is not None:
                up = activation.up_limit * torch.tanh(up / activation.up_limit)
            return limit * torch.tanh(gate / limit) * torch.sigmoid(gate) * up
    return silu(gate) * up
