"""Experts in memory, for the layouts and the kernels."""

import hashlib
import math
from dataclasses import replace

import torch

from moeconv.models.activation import Activation
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.backends import FASTEST
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.tensor import CODE_DTYPES, SCALE_DTYPES, QuantizedTensor
from tests.support.weights import FORMATS, raw

SWIGLU, CLAMPED, RELU2 = Activation(), Activation("clamped-swiglu"), Activation("relu2")
GEGLU = Activation("geglu")


def make_experts(fmt, count=4, hidden=256, intermediate=128, activation=SWIGLU, biases=False, device="cpu"):
    """Gaussian weights whose size differs from expert to expert, quantized unless `fmt` is None."""
    generator = torch.Generator(device).manual_seed(0)
    sizes = torch.linspace(0.02, 0.05, count, device=device)[:, None, None]

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator, device=device)

    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    stacks = {name: (normal(*shapes[name]) * sizes).bfloat16() for name in list(shapes)[not activation.gated :]}
    extras = {f"{name}_bias": normal(shapes[name][0]).bfloat16() for name in stacks if biases}
    if fmt:
        stacks = Quantizer(FASTEST[torch.device(device).type]).quantize(stacks, stacks, FORMATS[fmt])
    return ExpertWeights(**{"gate": None} | stacks, activation=activation, **extras)


def fixed_bytes(seed, shape, dtype):
    """The same on every machine and in every version of torch."""
    data = hashlib.shake_128(seed.encode()).digest(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def fixed_experts(fmt, hidden, intermediate, gated):
    """Two experts of arbitrary bytes, so that any misplaced one shows."""

    def stack(name, *shape):
        if fmt is None:
            return fixed_bytes(name, (2, *shape), torch.bfloat16)
        coding = FORMATS[fmt].coding
        codes = fixed_bytes(name, coding.codes_shape((2, *shape)), CODE_DTYPES[coding.element_type])
        scales = coding.scale_type and fixed_bytes(
            f"{name} scales", coding.scales_shape((2, *shape)), SCALE_DTYPES[coding.scale_type]
        )
        return QuantizedTensor(FORMATS[fmt], codes, scales, torch.tensor([0.5, 3.0]) if coding.global_scale else None)

    experts = ExpertWeights(None, stack("up", intermediate, hidden), stack("down", hidden, intermediate), RELU2)
    return replace(experts, gate=stack("gate", intermediate, hidden), activation=SWIGLU) if gated else experts


def digest(tensors):
    return hashlib.sha256(b"".join(raw(tensor).numpy().tobytes() for tensor in tensors)).hexdigest()[:24]
