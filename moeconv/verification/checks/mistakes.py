"""Mistakes that keep every shape and dtype. Each turns experts into what a reader would see after it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, get_args

from moeconv.kernels.layout import Layout
from moeconv.kernels.packing import Packing
from moeconv.kernels.steps import SWIZZLE, apply_steps, undo_steps
from moeconv.models.activation import ActivationKind
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.tensor import Matrices, QuantizedTensor

Experts = ExpertWeights[Matrices]
HALVES, NIBBLES = "gate and up are exchanged", "the FP4 nibbles of each byte are exchanged"
RECIPROCAL = "the global scale is the reciprocal of what it should be"
SWIZZLED, UNSWIZZLED = "the block scales are swizzled where they should not be", "the block scales lack their swizzle"


def exchange_nibbles(stack: QuantizedTensor) -> QuantizedTensor | None:
    return replace(stack, codes=stack.codes << 4 | stack.codes >> 4) if stack.coding.element.bits == 4 else None


def invert_global_scale(stack: QuantizedTensor) -> QuantizedTensor | None:
    return None if stack.global_scale is None else replace(stack, global_scale=1 / stack.global_scale)


def swizzle_scales(stack: QuantizedTensor, undo: bool = False) -> QuantizedTensor | None:
    scales = stack.block_scales
    if scales is None or scales.itemsize != 1 or scales.shape[1] % 128 or scales.shape[2] % 4:
        return None
    return replace(
        stack, block_scales=undo_steps(SWIZZLE, scales, scales.shape) if undo else apply_steps(SWIZZLE, scales)
    )


def exchange_halves(experts: Experts) -> Experts | None:
    if experts.gate is None:
        return None
    return replace(experts, gate=experts.up, up=experts.gate, gate_bias=experts.up_bias, up_bias=experts.gate_bias)


def each_matrix(experts: Experts, change: Callable[[QuantizedTensor], QuantizedTensor | None]) -> Experts | None:
    """None if the change applies to no projection."""
    stacks = experts.projections.items()
    changed = {name: new for name, old in stacks if isinstance(old, QuantizedTensor) and (new := change(old))}
    return experts.with_projections(changed) if changed else None


def misreadings(experts: Experts, layout: Layout) -> Iterator[tuple[str, Experts]]:
    """What a kernel with this layout computes with, after each known mistake."""
    simple = {
        HALVES: exchange_halves(experts),
        NIBBLES: each_matrix(experts, exchange_nibbles),
        RECIPROCAL: each_matrix(experts, invert_global_scale),
    }
    yield from ((name, seen) for name, seen in simple.items() if seen)

    activation = experts.activation
    for kind in get_args(ActivationKind):
        other = replace(activation, kind=kind)
        if other != activation and other.gated == activation.gated:
            yield f"the activation is {kind}, not {activation.kind}", replace(experts, activation=other)

    right = Packing.of(layout, experts)
    for lacks, has_extra, variant in _variants(layout):
        other_packing = replace(right, layout=variant)
        for name, writer, reader in ((lacks, other_packing, right), (has_extra, right, other_packing)):
            try:
                yield name, reader.unpack(writer.pack(experts))
            except (RuntimeError, ValueError):  # the shapes differ, so this mistake would not be silent
                continue


def _variants(layout: Layout) -> Iterator[tuple[str, str, Layout]]:
    """Layouts one step away: the mistake's name if the packer used that one, and if the kernel does."""
    if SWIZZLE[-1] in layout.scales:
        yield UNSWIZZLED, SWIZZLED, replace(layout, scales=tuple(step for step in layout.scales if step not in SWIZZLE))
    else:
        yield SWIZZLED, UNSWIZZLED, replace(layout, scales=(*layout.scales, *SWIZZLE))
    for step in dict.fromkeys((*layout.weights, *layout.scales)):
        if step not in SWIZZLE:
            rest: dict[str, Any] = {
                part: tuple(each for each in getattr(layout, part) if each is not step)
                for part in ("weights", "scales")
            }
            yield f"the step {step.name} is missing", f"the step {step.name} is one too many", replace(layout, **rest)
