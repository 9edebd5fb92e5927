"""Input scales without calibration: upper bounds on a layer's activations, from its own weights.

An RMS norm's output is its gain times a vector of length sqrt(H). That bounds FC1's input, and with
gate's and up's rows, down's input too. A scale that is too large costs little; one too small clips.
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

_SMALLEST_AMAX = 2.0**-20  # for a layer of zeros


@dataclass(frozen=True)
class InputBound:
    amax: float
    gain: Tensor  # the input is at most this, elementwise, times a unit vector


def input_bound(model: Model, layer: Layer, mlp: MlpSpec) -> InputBound:
    remedy = "Input scales are estimated from it: pass --calibration, or choose a format that needs none."
    norm = model.require(f"{layer.name}.{model.family.norm}.weight", remedy).flatten()
    gains = {"weight": norm, "one-plus-weight": 1 + norm, "unknown": torch.maximum(norm.abs(), (1 + norm).abs())}
    gain = gains[model.family.norm_gain] * math.sqrt(len(norm))
    latent = model.family.latent and model.read(f"{layer.name}.{model.family.block}.{model.family.latent[0]}.weight")
    if mlp.role == "routed" and isinstance(latent, Tensor):
        reach = latent * gain
        return InputBound(float(reach.norm(dim=1).max()), torch.linalg.matrix_norm(reach, 2).expand(len(reach)))
    return InputBound(float(gain.abs().max()), gain)


def down_input_bound(experts: ExpertWeights[Tensor], bound: InputBound) -> float:
    """|silu(g) u| <= |g u|, and for rows a and b the most that (a.x)(b.x) reaches is (|a||b| + |a.b|) / 2."""
    activation = experts.activation
    if activation.kind == "clamped-swiglu":
        return activation.limit * (activation.limit + activation.beta)
    weight = bound.gain.square().to(experts.up.device)
    step = piece_size(experts.up)
    peaks = []
    for gate, up in zip(
        (experts.up if experts.gate is None else experts.gate).split(step), experts.up.split(step), strict=True
    ):
        a, b = gate.float(), up.float()
        lengths = (a.square() @ weight).sqrt() * (b.square() @ weight).sqrt()
        peaks.append((lengths + ((a * b) @ weight).abs()).max() / 2)
    return float(torch.stack(peaks).max())


def estimated_scale(amax: float, fmt: Format) -> float:
    """Rounded up to four bits, so that the order of a device's additions seldom shows."""
    if not amax <= torch.finfo(torch.float32).max:
        raise MoeconvError(
            "A layer's activations may overflow float32, so no input scale fits them. Its norm or its weights are far "
            "too large: download or export the source again, or choose a format that needs no input scales."
        )
    fraction, exponent = math.frexp(max(amax, _SMALLEST_AMAX) / fmt.coding.largest)
    scale = math.ldexp(math.ceil(fraction * 16) / 16, exponent)
    return 1.125 if scale == 1 else scale  # exactly 1 marks a scale that was never set
