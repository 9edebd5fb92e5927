"""Experts in memory, for the layouts and the kernels."""

import hashlib
import math
from dataclasses import replace

import torch

from moeconv.models.activation import Activation
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.backends import FASTEST
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.tensor import QuantizedTensor
from tests.support.weights import FORMATS, raw

SWIGLU = Activation()
CLAMPED = Activation("clamped-swiglu")
RELU2 = Activation("relu2")
GEGLU = Activation("geglu")
# These limits are low enough for the probes to reach, and none is a kernel's default.
PLAIN_CLAMP = Activation("clamped-swiglu", alpha=1.0, beta=0.0, limit=2.0)
LATE_CLAMP = Activation("late-clamp-swiglu", limit=1.5)
SITU = Activation("situ", limit=2.0, up_limit=3.0)


def make_experts(fmt, count=4, hidden=256, intermediate=128, activation=SWIGLU, biases=False, device="cpu"):
    """Return Gaussian weights whose size differs from expert to expert, quantized unless `fmt` is None."""
    hidden, intermediate = whole_groups(fmt, hidden), whole_groups(fmt, intermediate)
    generator = torch.Generator(device).manual_seed(0)
    sizes = torch.linspace(0.02, 0.05, count, device=device)[:, None, None]

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator, device=device)

    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    if not activation.gated:
        del shapes["gate"]
    stacks = {name: (normal(*shape) * sizes).bfloat16() for name, shape in shapes.items()}
    bias_fields = {}
    if biases:
        bias_fields = {f"{name}_bias": normal(rows).bfloat16() for name, (rows, _) in shapes.items()}
    if fmt:
        stacks = Quantizer(FASTEST[torch.device(device).type]).quantize(stacks, stacks, FORMATS[fmt])
    return ExpertWeights(stacks.get("gate"), stacks["up"], stacks["down"], activation, **bias_fields)


def with_faint_expert(experts):
    """Shrink expert 1's gate and up, so that down's input is about a millionth of the other experts'."""
    shrunk = {}
    for name in ("gate", "up"):
        scales = experts.projections[name].block_scales.clone()
        scales[1] *= 2**-13
        shrunk[name] = replace(experts.projections[name], block_scales=scales)
    return experts.with_projections(shrunk)


def with_negative_scales(experts):
    """AutoRound gives each INT4 group's scale the sign that suits the group."""

    def flip(stack):
        scales = stack.block_scales.clone()
        scales.flatten(1)[:, ::3] *= -1
        return replace(stack, block_scales=scales)

    return experts.map(flip)


def whole_groups(fmt, size):
    """Round a width up to the groups of an integer format, which has no partial ones."""
    if fmt and FORMATS[fmt].coding.element_type == "int4":
        return size + -size % FORMATS[fmt].coding.block[1]
    return size


def fixed_bytes(seed, shape, dtype):
    """Return arbitrary bytes that are the same on every machine and in every version of torch."""
    data = hashlib.shake_128(seed.encode()).digest(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def fixed_experts(fmt, hidden, intermediate, gated):
    """Return two experts of arbitrary bytes, so that any misplaced byte shows."""

    def stack(name, *shape):
        if fmt is None:
            return fixed_bytes(name, (2, *shape), torch.bfloat16)
        coding = FORMATS[fmt].coding
        codes = fixed_bytes(name, coding.codes_shape((2, *shape)), coding.element.torch_dtype)
        block_scales = None
        if coding.scale is not None:
            block_scales = fixed_bytes(f"{name} scales", coding.scales_shape((2, *shape)), coding.scale.torch_dtype)
        global_scale = torch.tensor([0.5, 3.0]) if coding.global_scale else None
        return QuantizedTensor(FORMATS[fmt], codes, block_scales, global_scale)

    up = stack("up", intermediate, hidden)
    down = stack("down", hidden, intermediate)
    if gated:
        return ExpertWeights(stack("gate", intermediate, hidden), up, down, SWIGLU)
    return ExpertWeights(None, up, down, RELU2)


def digest(tensors):
    return hashlib.sha256(b"".join(raw(tensor).numpy().tobytes() for tensor in tensors)).hexdigest()[:24]
