"""What the format and the config promise of codes and scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.models.dialects.scheme import ENGINES
from moeconv.numerics.tensor import Matrices, QuantizedTensor, look_up, piece_size
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checks.mistakes import swizzle_scales
from moeconv.verification.checks.runs import block_sums

_ABSURD_RMS = 100.0  # trained weights lie near 0.02
_MOSTLY = 0.9


@dataclass(frozen=True)
class NamedMatrices:
    """Matrices of one projection, and each one's name."""

    matrices: Matrices
    names: list[str]

    def flag(self, findings: Findings, code: str, where: Tensor, detail: str, engines: list[str] | None = None) -> None:
        """`where` is true somewhere in each matrix that has the finding."""
        indices = where.reshape(len(where), -1).any(1).nonzero().flatten().tolist()
        findings.add(code, (self.names[index] for index in indices), detail, engines)


def check_values(stack: NamedMatrices, power_of_two: bool, findings: Findings) -> Tensor:
    """Returns each matrix's root mean square, which is NaN where a value is."""
    matrices, size = stack.matrices, stack.matrices.shape[1] * stack.matrices.shape[2]
    if not isinstance(matrices, QuantizedTensor):
        pieces = matrices.split(piece_size(matrices))
        rms = torch.cat([piece.float().flatten(1).norm(dim=1) for piece in pieces]).double() / size**0.5
        for index in rms.isinf().nonzero().flatten().tolist():  # finite weights can overflow float32's squares
            rms[index] = matrices[index].double().norm() / size**0.5
        stack.flag(findings, "not-finite", ~rms.isfinite(), "It holds a NaN or an infinity.")
        return rms.cpu()

    energy, scales = _code_energy(matrices), matrices.multipliers()
    used = energy > 0
    stack.flag(findings, "not-finite", energy.isnan(), "It holds a NaN code.")
    stack.flag(findings, "not-finite", ~scales.isfinite(), "One of its scales is NaN or infinite, or divides by zero.")
    negative = scales < 0
    if matrices.global_scale is not None:
        negative |= (matrices.global_scale < 0)[:, None, None]
    stack.flag(findings, "scale-invalid", negative, "One of its scales is negative.")
    stack.flag(findings, "scale-invalid", (scales == 0) & used, "A scale is zero over codes that are not.")
    kind = matrices.coding.scale_type
    if kind == "e4m3" and matrices.block_scales is not None:
        codes = matrices.block_scales.view(torch.uint8)
        stack.flag(
            findings, "scale-subnormal", (codes > 0) & (codes < 8) & used, "A block scale is below 2^-6.", ["vllm"]
        )
    elif kind == "e8m0" and matrices.block_scales is not None:
        lost = _has_lost_scales(matrices, matrices.block_scales, energy)
        stack.flag(findings, "scale-invalid", lost, "A scale's byte is 0 over codes that are not.")
    elif kind == "f32" and matrices.coding.block[0] > 1:
        odd = (scales.frexp().mantissa != 0.5) & used
        if power_of_two:
            stack.flag(findings, "scale-invalid", odd, "The config's scale_fmt promises powers of two.")
        else:
            stack.flag(
                findings, "second-rounding", odd, "DeepGEMM wants block scales that are powers of two.", [*ENGINES]
            )
    if unswizzled := swizzle_scales(matrices, undo=True):
        stored, undone = (_alignment(energy, each) for each in (scales, unswizzled.multipliers()))
        noise = energy[0].numel() ** -0.5
        stack.flag(
            findings,
            "scales-swizzled",
            (undone > 0.2 + 4 * noise) & (stored < undone / 2),
            "Its scales fit their blocks only once they are unswizzled.",
        )

    rms = ((energy * scales.double().square()).sum((1, 2)) / size).sqrt()
    if matrices.global_scale is not None:
        inverted = rms / matrices.global_scale.double().square()
        fits = (rms > _ABSURD_RMS) & (inverted < 1) & (inverted > 1e-5)
        stack.flag(
            findings, "global-scale-inverted", fits, "The weights are of a usual size only under its reciprocal."
        )
        rms = inverted.where(fits, rms)
    return rms.cpu()


def check_shared_scale(fused: Mapping[str, NamedMatrices], findings: Findings) -> None:
    """Matrices that an engine fuses: an expert's gate and up, or q, k and v."""
    first, *others = fused.values()
    for other in others:
        ours, theirs = (getattr(stack.matrices, "global_scale", None) for stack in (first, other))
        if ours is None or theirs is None:
            continue
        apart = ((ours - theirs).abs() > 1e-5 * ours.abs()) & (ours != 0) & (theirs != 0)
        # With block scales under it, no engine requantizes.
        code = (
            "global-scales-differ" if getattr(first.matrices, "block_scales", None) is not None else "second-rounding"
        )
        other.flag(findings, code, apart, "Its scale differs from that of the matrix which it is fused with.")


def _has_lost_scales(stack: QuantizedTensor, scales: Tensor, energy: Tensor) -> Tensor:
    """Per matrix: whether an E8M0 byte of 0 stands where a real scale was, as after a cast by value.

    Such a block's codes still fill their range. Weights that truly lie at the end of float32's range leave some blocks
    less full than that, or give others the next few bytes.
    """
    at_zero = (scales == 0) & (energy > 0)
    lost = at_zero.flatten(1).any(1) & ~((scales == 1) | (scales == 2)).flatten(1).any(1)
    for index in lost.nonzero().flatten().tolist():
        codes = look_up(stack.coding.element_type, stack.codes[index])
        peaks = codes.abs().unflatten(1, (-1, stack.coding.block[1])).amax(2)[at_zero[index]]
        lost[index] = (peaks >= stack.coding.element.largest / 2).float().mean() > _MOSTLY
    return lost


def _code_energy(stack: QuantizedTensor) -> Tensor:
    """Each block's sum of squared codes."""
    _, rows, columns = stack.shape
    height, width = stack.coding.block_of(rows, columns)
    pieces = (look_up(stack.coding.element_type, codes).square_() for codes in stack.codes.split(piece_size(stack)))
    return torch.cat([block_sums(squares, height, width) for squares in pieces])


def _alignment(energy: Tensor, scales: Tensor) -> Tensor:
    """A block with an outlier has a large scale and small codes. Another block's scale shows no such bond."""
    pair = (each.log().nan_to_num(torch.nan, torch.nan, torch.nan) for each in (energy, scales))
    first, second = (
        (each - each.nanmedian(2, keepdim=True).values).nan_to_num(0.0).clamp(-1, 1).flatten(1) for each in pair
    )
    return -torch.cosine_similarity(first - first.mean(1, keepdim=True), second - second.mean(1, keepdim=True))
