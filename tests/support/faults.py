"""Faults to plant between the experts and the kernel, with the diagnosis that each deserves."""

from dataclasses import replace

import torch

from moeconv.kernels.packing import Packing
from moeconv.kernels.steps import INTERLEAVE, SWIZZLE
from moeconv.models.activation import Activation
from moeconv.verification.checks.mistakes import each_matrix, exchange_nibbles, invert_global_scale


def _kill_expert_two(packing, experts):
    codes = experts.down.codes.clone()
    codes.view(torch.uint8)[2] = 0
    return packing, replace(experts, down=replace(experts.down, codes=codes))


def _double_a_scale(packing, experts):
    part = "block_scales" if experts.down.global_scale is None else "global_scale"
    scales = getattr(experts.down, part).clone()
    scales[2] += 1 if scales.dtype == torch.uint8 else scales[2]
    return packing, replace(experts, down=replace(experts.down, **{part: scales}))


def _toggle_swizzle(packing, experts):
    scales = packing.layout.scales
    scales = scales[:-2] if SWIZZLE[-1] in scales else (*scales, *SWIZZLE)
    return replace(packing, layout=replace(packing.layout, scales=scales)), experts


def _skip_interleave(packing, experts):
    steps = {
        part: tuple(each for each in getattr(packing.layout, part) if each is not INTERLEAVE)
        for part in ("weights", "scales")
    }
    return replace(packing, layout=replace(packing.layout, **steps)), experts


FAULTS = {
    "halves": (lambda packing, e: (packing, replace(e, gate=e.up, up=e.gate)), "gate and up are exchanged"),
    "dead": (_kill_expert_two, r"expert 2: .* 1 of the \d+ experts .* dead expert"),
    "scale": (_double_a_scale, r"expert 2: .* 1 of the \d+ experts .* (2|1\.9\d+|2\.0\d+) times the reference"),
    "nibbles": (lambda packing, e: (packing, each_matrix(e, exchange_nibbles)), "nibbles of each byte are exchanged"),
    "reciprocal": (lambda packing, e: (packing, each_matrix(e, invert_global_scale)), "reciprocal"),
    "swizzle": (_toggle_swizzle, "block scales (are swizzled|lack their swizzle)"),
    "interleave": (_skip_interleave, "interleave-halves is missing"),
    "activation": (None, "the activation is clamped-swiglu, not swiglu"),
}


def plant(monkeypatch, fault):
    """Only what is packed for the kernel changes. Returns the pattern that the gate's error should match."""
    change, diagnosis = FAULTS[fault]

    class Faulty(Packing):
        @classmethod
        def of(cls, layout, experts):
            experts = experts if change else replace(experts, activation=Activation("clamped-swiglu"))
            return super().of(layout, experts)

        def pack(self, experts):
            return Packing.pack(*change(self, experts)) if change else super().pack(experts)

    monkeypatch.setattr("moeconv.verification.checks.kernel.Packing", Faulty)
    return diagnosis
