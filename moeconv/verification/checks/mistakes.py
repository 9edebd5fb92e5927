"""Known mistakes that keep every shape and dtype.

Each function returns the weights that a reader would see after the mistake, or None where it cannot happen.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from moeconv.kernels.layout import Layout
from moeconv.kernels.packing import Packing
from moeconv.kernels.steps import SWIZZLE, Step, apply_steps, undo_steps
from moeconv.models.activation import ActivationKind
from moeconv.models.dialects import words
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.elements import INT4, Integer
from moeconv.numerics.tensor import Matrices, QuantizedTensor

HALVES = "gate and up are exchanged"
NIBBLES = "the nibbles of each byte are exchanged"
RECIPROCAL = "the global scale is the reciprocal of what it should be"
SWIZZLED = "the block scales are swizzled where they should not be"
UNSWIZZLED = "the block scales lack their swizzle"
OFFSET = "the codes' offset was applied twice or not at all, as when two's complement is taken for offset codes"
AWQ_NIBBLES = "each eight nibbles are in AWQ's order where they should not be, or the reverse"
AWQ_ORDERS = (words.AWQ_ORDER, words.AWQ_PLACES)
_KERNEL_ACTIVATIONS: tuple[ActivationKind, ...] = ("swiglu", "clamped-swiglu", "geglu", "relu2")


@dataclass(frozen=True)
class Misreading:
    """What a kernel computes with after one mistake."""

    mistake: str
    experts: ExpertWeights[Matrices]


def exchange_nibbles(stack: QuantizedTensor) -> QuantizedTensor | None:
    if stack.coding.element.bits != 4:
        return None
    return replace(stack, codes=(stack.codes << 4) | (stack.codes >> 4))


def toggle_offset(stack: QuantizedTensor) -> QuantizedTensor:
    """Add half the range to integer codes, which wrap around. That is the same as taking it away."""
    return replace(stack, codes=words.toggle_offset(stack.codes, stack.coding.element.bits).view(stack.codes.dtype))


def toggle_offsets(stack: QuantizedTensor, parts: Collection[str]) -> QuantizedTensor | None:
    """Do so in the codes, the zero points or both."""
    if not isinstance(stack.coding.element, Integer) or not stack.parts().keys() >= set(parts):
        return None
    if stack.zero_points is not None and "zero_points" in parts:
        half = 2 ** (stack.coding.element.bits - 1)
        stack = replace(stack, zero_points=stack.zero_points % (2 * half) - half)
    return toggle_offset(stack) if "codes" in parts else stack


def reorder_rows(stack: QuantizedTensor, order: tuple[int, ...], parts: Collection[str]) -> QuantizedTensor | None:
    """Permute each eight rows of these parts. AWQ packs that many rows into a word."""
    present = stack.parts()
    if stack.coding.element is not INT4 or stack.shape[1] % len(order) or not present.keys() >= set(parts):
        return None
    return stack.with_parts({part: words.reorder(present[part], order, axis=1) for part in parts})


def reorder_columns(stack: QuantizedTensor, order: tuple[int, ...]) -> QuantizedTensor | None:
    """Permute each eight columns of the codes. GPTQ and compressed-tensors pack that many columns into a word."""
    if stack.coding.element is not INT4 or stack.shape[2] % len(order):
        return None
    return replace(stack, codes=words.pack(words.reorder(words.unpack(stack.codes, 4), order), 4))


def invert_global_scale(stack: QuantizedTensor) -> QuantizedTensor | None:
    if stack.global_scale is None:
        return None
    return replace(stack, global_scale=1 / stack.global_scale)


def swizzle_scales(stack: QuantizedTensor, undo: bool = False) -> QuantizedTensor | None:
    """Swizzle the block scales, or undo that. It keeps their shape only if they fill whole tiles of 128x4 bytes."""
    scales = stack.block_scales
    if scales is None or scales.itemsize != 1:
        return None
    if scales.shape[1] % 128 != 0 or scales.shape[2] % 4 != 0:
        return None
    if undo:
        return replace(stack, block_scales=undo_steps(SWIZZLE, scales, scales.shape))
    return replace(stack, block_scales=apply_steps(SWIZZLE, scales))


def exchange_halves(experts: ExpertWeights[Matrices]) -> ExpertWeights[Matrices] | None:
    if experts.gate is None:
        return None
    return replace(experts, gate=experts.up, up=experts.gate, gate_bias=experts.up_bias, up_bias=experts.gate_bias)


def in_every_projection(
    experts: ExpertWeights[Matrices], mistake: Callable[[QuantizedTensor], QuantizedTensor | None]
) -> ExpertWeights[Matrices] | None:
    """Make the mistake in every projection where it can happen."""
    changed: dict[str, Matrices] = {}
    for name, stack in experts.projections.items():
        mistaken = mistake(stack) if isinstance(stack, QuantizedTensor) else None
        if mistaken is not None:
            changed[name] = mistaken
    return experts.with_projections(changed) if changed else None


def without_steps(layout: Layout, dropped: Collection[Step]) -> Layout:
    return replace(
        layout,
        weights=tuple(step for step in layout.weights if step not in dropped),
        scales=tuple(step for step in layout.scales if step not in dropped),
    )


def misreadings(experts: ExpertWeights[Matrices], layout: Layout) -> Iterator[Misreading]:
    """Yield what a kernel with this layout would compute with, after each known mistake."""
    yield from _wrong_values(experts)
    yield from _wrong_activations(experts)
    yield from _wrong_layouts(experts, layout)


def _wrong_values(experts: ExpertWeights[Matrices]) -> Iterator[Misreading]:
    by_mistake = {
        HALVES: exchange_halves(experts),
        NIBBLES: in_every_projection(experts, exchange_nibbles),
        RECIPROCAL: in_every_projection(experts, invert_global_scale),
    }
    for mistake, mistaken in by_mistake.items():
        if mistaken is not None:
            yield Misreading(mistake, mistaken)


def _wrong_activations(experts: ExpertWeights[Matrices]) -> Iterator[Misreading]:
    right = experts.activation
    for kind in _KERNEL_ACTIVATIONS:
        wrong = replace(right, kind=kind)
        if wrong != right and wrong.gated == right.gated:
            yield Misreading(f"the activation is {kind}, not {right.kind}", replace(experts, activation=wrong))


@dataclass(frozen=True)
class _LayoutVariant:
    """A layout that is one step away from the right one, and the name of the mistake on either side."""

    layout: Layout
    if_packed_so: str
    if_read_so: str


def _wrong_layouts(experts: ExpertWeights[Matrices], layout: Layout) -> Iterator[Misreading]:
    right = Packing.of(layout, experts)
    for variant in _layout_variants(layout):
        wrong = replace(right, layout=variant.layout)
        for mistake, writer, reader in ((variant.if_packed_so, wrong, right), (variant.if_read_so, right, wrong)):
            try:
                mistaken = reader.unpack(writer.pack(experts))
            except (RuntimeError, ValueError):  # the shapes differ, so this mistake would not be silent
                continue
            yield Misreading(mistake, mistaken)


def _layout_variants(layout: Layout) -> Iterator[_LayoutVariant]:
    if SWIZZLE[-1] in layout.scales:
        yield _LayoutVariant(without_steps(layout, SWIZZLE), if_packed_so=UNSWIZZLED, if_read_so=SWIZZLED)
    else:
        swizzled = replace(layout, scales=(*layout.scales, *SWIZZLE))
        yield _LayoutVariant(swizzled, if_packed_so=SWIZZLED, if_read_so=UNSWIZZLED)
    for step in dict.fromkeys((*layout.weights, *layout.scales)):
        if step not in SWIZZLE:
            yield _LayoutVariant(
                without_steps(layout, [step]),
                if_packed_so=f"the step {step.name} is missing",
                if_read_so=f"the step {step.name} is one too many",
            )
