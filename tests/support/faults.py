"""Faults to plant between the experts and the kernel, with the diagnosis that each deserves."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moeconv.kernels.packing import Packing
from moeconv.kernels.steps import FOLD_INT4_SM90, GATHER_INT4_SM90, INTERLEAVE, SWIZZLE, TWOS_COMPLEMENT
from moeconv.models.activation import Activation
from moeconv.verification.checks.mistakes import (
    exchange_nibbles,
    in_every_projection,
    invert_global_scale,
    without_steps,
)


def _unchanged(value):
    return value


@dataclass(frozen=True)
class Fault:
    diagnosis: str  # a pattern that the kernel check's error must match
    change_experts: Callable = _unchanged
    change_layout: Callable = _unchanged


def _exchange_gate_and_up(experts):
    return replace(experts, gate=experts.up, up=experts.gate)


def _kill_expert_two(experts):
    codes = experts.down.codes.clone()
    codes.view(torch.uint8)[2] = 0x88 if experts.down.coding.element_type == "int4" else 0
    return replace(experts, down=replace(experts.down, codes=codes))


def _double_the_scales_of_expert_two(experts):
    part = "block_scales" if experts.down.global_scale is None else "global_scale"
    scales = getattr(experts.down, part).clone()
    if scales.dtype == torch.uint8:  # these are exponents
        scales[2] += 1
    else:
        scales[2] *= 2
    return replace(experts, down=replace(experts.down, **{part: scales}))


def _toggle_swizzle(layout):
    if SWIZZLE[-1] in layout.scales:
        return without_steps(layout, SWIZZLE)
    return replace(layout, scales=(*layout.scales, *SWIZZLE))


def _missing(step):
    return Fault(f"{step.name} is missing", change_layout=lambda layout: without_steps(layout, [step]))


FAULTS = {
    "halves": Fault("gate and up are exchanged", change_experts=_exchange_gate_and_up),
    "dead": Fault(r"expert 2: .* 1 of the \d+ experts .* dead expert", change_experts=_kill_expert_two),
    "scale": Fault(
        r"expert 2: .* 1 of the \d+ experts .* (2|1\.9\d+|2\.0\d+) times the reference",
        change_experts=_double_the_scales_of_expert_two,
    ),
    "nibbles": Fault(
        "nibbles of each byte are exchanged",
        change_experts=lambda experts: in_every_projection(experts, exchange_nibbles),
    ),
    "reciprocal": Fault("reciprocal", change_experts=lambda experts: in_every_projection(experts, invert_global_scale)),
    "swizzle": Fault("block scales (are swizzled|lack their swizzle)", change_layout=_toggle_swizzle),
    "interleave": _missing(INTERLEAVE),
    "offset": _missing(TWOS_COMPLEMENT),
    "gather": _missing(GATHER_INT4_SM90),
    "fold": _missing(FOLD_INT4_SM90),
    "activation": Fault(
        "the activation is clamped-swiglu, not swiglu",
        change_experts=lambda experts: replace(experts, activation=Activation("clamped-swiglu")),
    ),
}


def plant(monkeypatch, name):
    """Change only what the kernel check packs for the kernel. Return the pattern that its error must match."""
    fault = FAULTS[name]

    class FaultyPacking(Packing):
        @classmethod
        def of(cls, layout, experts):
            return super().of(fault.change_layout(layout), fault.change_experts(experts))

        def pack(self, experts):
            return super().pack(fault.change_experts(experts))

    monkeypatch.setattr("moeconv.verification.checks.kernel.Packing", FaultyPacking)
    return fault.diagnosis
