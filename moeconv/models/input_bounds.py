"""Estimates input scales without calibration, from upper bounds on a layer's activations.

An RMS norm's output is its gain times a vector of length sqrt(hidden). That bounds the input of gate and up, and
together with their rows it bounds down's input too. A scale that is too large costs little, but one too small clips.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import piece_size

_SMALLEST_AMAX = 2.0**-20  # A layer of zeros still needs a positive scale.


@dataclass(frozen=True)
class InputBound:
    """How large the input of an MLP's gate and up can be."""

    amax: float  # No element of the input exceeds this.
    gain: Tensor  # `[hidden]`: the input is at most this, elementwise, times a unit vector.


def input_bound(model: Model, layer: Layer, mlp: MlpSpec) -> InputBound:
    """Bounds an MLP's input by the norm before it. Raises `MoeconvError` if the model lacks that norm."""
    gain = _norm_gain(model, layer)
    gain = gain * math.sqrt(len(gain))
    if mlp.role == "routed" and model.family.latent:
        into_latent = model.read(f"{layer.name}.{model.family.block}.{model.family.latent[0]}.weight")
        if into_latent is not None:
            # The experts' input is this matrix times a unit vector, so its spectral norm bounds the input's length.
            matrix = into_latent * gain
            spectral_norm = torch.linalg.matrix_norm(matrix, 2)
            return InputBound(amax=float(matrix.norm(dim=1).max()), gain=spectral_norm.expand(len(matrix)))
    return InputBound(amax=float(gain.abs().max()), gain=gain)


def _norm_gain(model: Model, layer: Layer) -> Tensor:
    remedy = "Input scales are estimated from it: pass --calibration, or choose a format that needs none."
    weight = model.require(f"{layer.name}.{model.family.norm}.weight", remedy).flatten()
    if model.family.norm_gain == "weight":
        return weight
    if model.family.norm_gain == "one-plus-weight":
        return 1 + weight
    return torch.maximum(weight.abs(), (1 + weight).abs())  # It may be either, so take the larger.


def down_input_bound(experts: ExpertWeights[Tensor], bound: InputBound) -> float:
    """The most that any element of down's input can be in these experts, when their own input keeps to `bound`.

    An activation is at most |gate * up|, because |silu(g)| <= |g|. For rows a and b and a unit vector x, the most that
    |(a.x)(b.x)| reaches is (|a||b| + |a.b|) / 2. Without a gate, the activation is at most up squared.
    """
    activation = experts.activation
    if activation.kind == "clamped-swiglu":
        return activation.limit * (activation.limit + activation.beta)

    squared_gain = bound.gain.square().to(experts.up.device)
    gates = experts.up if experts.gate is None else experts.gate
    matrices_at_once = piece_size(experts.up)
    peaks = []
    for gate_piece, up_piece in zip(gates.split(matrices_at_once), experts.up.split(matrices_at_once), strict=True):
        gate = gate_piece.float()
        up = up_piece.float()
        length_products = (gate.square() @ squared_gain).sqrt() * (up.square() @ squared_gain).sqrt()
        dot_products = (gate * up) @ squared_gain
        peaks.append((length_products + dot_products.abs()).max() / 2)
    return float(torch.stack(peaks).max())


def estimated_scale(amax: float, fmt: Format) -> float:
    """The input scale under which activations of up to `amax` do not clip.

    It is rounded up to four significant bits, so that the order of a device's additions seldom changes it.
    """
    if math.isnan(amax) or amax > torch.finfo(torch.float32).max:
        raise MoeconvError(
            "A layer's activations may overflow float32, so no input scale fits them. Its norm or its weights are far "
            "too large: download or export the source again, or choose a format that needs no input scales."
        )
    fraction, exponent = math.frexp(max(amax, _SMALLEST_AMAX) / fmt.coding.largest)
    scale = math.ldexp(math.ceil(fraction * 16) / 16, exponent)
    if scale == 1:
        return 1.125  # A scale of exactly 1 would look as if it was never set.
    return scale
