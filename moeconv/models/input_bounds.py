"""Estimates input scales without calibration, from upper bounds on a layer's activations.

An RMS norm's output is its gain times a vector of length sqrt(hidden). That bounds the input of gate and up, and
together with their rows it bounds down's input too. A scale that is too large costs little, but one too small clips.
"""

import math
from collections.abc import Sequence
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
_REMEDY = "Input scales are estimated from it: pass --calibration, or choose a format that needs none."


@dataclass(frozen=True)
class InputBound:
    """How large the input of an MLP's gate and up can be."""

    amax: float  # No element of the input exceeds this.
    gain: Tensor  # `[hidden]`: the input is at most this, elementwise, times a unit vector.


def input_bound(model: Model, layer: Layer, mlp: MlpSpec) -> InputBound:
    """Bounds an MLP's input by the norm before it. Raises `MoeconvError` if the model lacks that norm."""
    model.require_bounded_input(mlp)
    family = model.family
    into_latent = None
    if mlp.role == "routed" and family.latent:
        into_latent = model.read(family.in_block(layer.name, f"{family.latent[0]}.weight"))
    if into_latent is None:
        gain = _largest_gain(model, mlp.norms, mlp.hidden)
    elif family.latent_norm:
        gain = _largest_gain(model, [family.in_block(layer.name, f"{family.latent_norm}.weight")], mlp.hidden)
    else:
        # The experts' input is this matrix times a unit vector, so its spectral norm bounds the input's length.
        matrix = into_latent * _largest_gain(model, mlp.norms, into_latent.shape[-1])
        spectral_norm = torch.linalg.matrix_norm(matrix, 2)
        return InputBound(amax=float(matrix.norm(dim=1).max()), gain=spectral_norm.expand(len(matrix)))
    return InputBound(amax=float(gain.max()), gain=gain)


def _largest_gain(model: Model, norms: Sequence[str], width: int) -> Tensor:
    """The most that any of these norms gives in each column. One weight may hold the gains of several streams."""
    gains = []
    for name in norms:
        weight = model.require(name, _REMEDY).flatten()
        if len(weight) % width or not len(weight):
            raise MoeconvError(f"{name} has {len(weight)} entries, for a width of {width}. {_REMEDY}")
        gain = weight.abs()
        if model.family.norm_gain == "one-plus-weight":
            gain = (1 + weight).abs()
        elif model.family.norm_gain == "unknown":
            gain = torch.maximum(gain, (1 + weight).abs())  # It may be either, so take the larger.
        bias = model.read(f"{name.removesuffix('.weight')}.bias")
        if bias is not None and bias.shape == gain.shape:
            # |g n + b| <= hypot(g, b) * hypot(n, 1), and the second factors have a length of sqrt(2 * width).
            gain = torch.hypot(gain, bias) * math.sqrt(2)
        gains.append(gain.view(-1, width))
    return torch.cat(gains).amax(0) * math.sqrt(width)


def down_input_bound(experts: ExpertWeights[Tensor], bound: InputBound) -> float:
    """The most that any element of down's input can be in these experts, when their own input keeps to `bound`.

    An activation is at most |gate * up|, because |silu(g)| <= |g|. For rows a and b and a unit vector x, the most that
    |(a.x)(b.x)| reaches is (|a||b| + |a.b|) / 2. Without a gate, the activation is at most up squared.
    A clamp may bound it more tightly.
    """
    activation = experts.activation
    if not activation.is_below_product:
        return activation.largest_output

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
    return min(float(torch.stack(peaks).max()), activation.largest_output)


def estimated_scale(amax: float, fmt: Format) -> float:
    """The input scale under which activations of up to `amax` do not clip.

    It is rounded up to four significant bits, so that the order of a device's additions seldom changes it.
    """
    if math.isnan(amax) or amax > torch.finfo(torch.float32).max:
        raise MoeconvError(
            "A layer's activations may overflow float32, so no input scale fits them. Its norm or its weights are far "
            "too large: export the source again, or choose a format that needs no input scales."
        )
    fraction, exponent = math.frexp(max(amax, _SMALLEST_AMAX) / fmt.coding.largest)
    scale = math.ldexp(math.ceil(fraction * 16) / 16, exponent)
    if scale == 1:
        return 1.125  # A scale of exactly 1 would look as if it was never set.
    return scale
