"""Checks codes and scales against what their format and the config promise. It needs no source."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from moeconv.engines.registry import SERVING_ENGINES, engines_where
from moeconv.models.dialects import words
from moeconv.numerics.elements import INT4, Integer
from moeconv.numerics.scales import E4M3_MIN_NORMAL, E4M3Scale, E8M0Scale
from moeconv.numerics.tensor import Matrices, QuantizedTensor, piece_size
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checks import integer_signs
from moeconv.verification.checks.mistakes import AWQ_ORDERS, swizzle_scales
from moeconv.verification.checks.runs import block_sums, has_tiles, true_indices

# Trained weights have a root mean square (RMS) near 0.02.
_ABSURD_RMS = 100.0
_LEAST_USUAL_RMS = 1e-5
_MOST_USUAL_RMS = 1.0
_MOST_BLOCKS = 0.9
_EQUAL_WITHIN = 1e-5


@dataclass(frozen=True)
class NamedMatrices:
    """A stack `[matrices, out, in]`, and the name by which a finding refers to each matrix."""

    matrices: Matrices
    names: list[str]

    def names_where(self, mask: Tensor) -> list[str]:
        """The matrices in which `mask`, of shape `[matrices, ...]`, is true anywhere."""
        return [self.names[index] for index in true_indices(mask.reshape(len(mask), -1).any(1))]


def check_values(stack: NamedMatrices, power_of_two: bool, findings: Findings, has_source: bool = False) -> Tensor:
    """Adds findings for values that no valid checkpoint holds, and measures the matrices on the way.

    `power_of_two` says whether the config promises that float block scales are powers of two. The result is each
    matrix's RMS, as float64 on the CPU. It is NaN where the matrix holds a NaN. Mistakes that only the usual
    distribution of weights reveals are left to the source, if the caller has one.
    """
    if isinstance(stack.matrices, QuantizedTensor):
        checks = _QuantizedValues(stack, stack.matrices, findings)
        if isinstance(stack.matrices.coding.element, Integer):
            checks.check_packing(has_source)
        return checks.check(power_of_two).cpu()
    rms = _unquantized_rms(stack.matrices)
    findings.add("not-finite", stack.names_where(~rms.isfinite()), "It holds a NaN or an infinity.")
    return rms.cpu()


def check_shared_scale(fused: Sequence[NamedMatrices], findings: Findings) -> None:
    """Checks that the gate and up of each expert, which the engines fuse, have one global scale."""
    first = fused[0].matrices
    if not isinstance(first, QuantizedTensor) or first.global_scale is None:
        return
    # The engines requantize fused matrices to one scale, but only if there are no block scales under it.
    code = "second-rounding" if first.block_scales is None else "global-scales-differ"
    for stack in fused[1:]:
        other = stack.matrices
        if not isinstance(other, QuantizedTensor) or other.global_scale is None:
            continue
        differs = (first.global_scale - other.global_scale).abs() > _EQUAL_WITHIN * first.global_scale.abs()
        both_set = (first.global_scale != 0) & (other.global_scale != 0)
        detail = "Its scale differs from that of the matrix which it is fused with."
        findings.add(code, stack.names_where(differs & both_set), detail)


def _unquantized_rms(matrices: Tensor) -> Tensor:
    root_of_size = (matrices.shape[1] * matrices.shape[2]) ** 0.5
    norms = [piece.float().flatten(1).norm(dim=1) for piece in matrices.split(piece_size(matrices))]
    rms = torch.cat(norms).double() / root_of_size
    for index in true_indices(rms.isinf()):  # The squares of finite weights can overflow float32.
        rms[index] = matrices[index].double().norm() / root_of_size
    return rms


class _QuantizedValues:
    """The checks of one quantized stack. They work block by block, so the weights are never decoded whole."""

    def __init__(self, stack: NamedMatrices, quantized: QuantizedTensor, findings: Findings) -> None:
        self._stack = stack
        self._quantized = quantized
        self._findings = findings
        # These three are `[matrices, block rows, block columns]`.
        self._code_energy = _code_energy(quantized)
        self._scales = quantized.multipliers()
        self._has_codes = self._code_energy > 0  # The scale of a block of zeros does not matter.

    def check(self, power_of_two: bool) -> Tensor:
        """Runs every check that suits the format, and returns each matrix's RMS."""
        quantized = self._quantized
        self._check_finite_and_positive()
        if quantized.block_scales is not None:
            if isinstance(quantized.coding.scale, E4M3Scale):
                self._check_subnormal_scales(quantized.block_scales)
            if isinstance(quantized.coding.scale, E8M0Scale):
                self._check_lost_exponents(quantized.block_scales)
        if has_tiles(quantized.coding):
            self._check_powers_of_two(promised=power_of_two)
        self._check_swizzle()

        _, rows, columns = quantized.shape
        rms = ((self._code_energy * self._scales.double().square()).sum((1, 2)) / (rows * columns)).sqrt()
        if quantized.global_scale is None:
            return rms
        return self._check_inversion(rms, quantized.global_scale)

    def check_packing(self, has_source: bool) -> None:
        """Looks for the mistakes that are made in packing integers into words."""
        sample = integer_signs.sample_of(self._quantized)
        detail = "Its codes fit their scales or zero points only once each eight rows are reordered."
        self._report("awq-order", integer_signs.has_zero_points_of_other_rows(sample), detail)
        if self._quantized.coding.element is INT4 and sample.shape[1] % 8 == 0:
            rows = slice(sample.shape[1])
            for order in AWQ_ORDERS:
                scales = self._scales[:, rows].abs()
                moved = _fits_better(self._code_energy[:, rows], scales, words.reorder(scales, order, axis=1))
                self._report("awq-order", moved, detail)
        if not has_source:
            detail = "Its codes crowd at both ends of their range, and not around zero."
            self._report("offset-twice", integer_signs.has_offset_twice(sample), detail)
            detail = "The mean of its weights is exactly one step from zero."
            self._report("zero-points-off-by-one", integer_signs.is_one_step_off_centre(sample), detail)

    def _report(self, code: str, mask: Tensor, detail: str, engines: Sequence[str] | None = None) -> None:
        self._findings.add(code, self._stack.names_where(mask), detail, engines)

    def _check_finite_and_positive(self) -> None:
        scales = self._scales
        self._report("not-finite", self._code_energy.isnan(), "It holds a NaN code.")
        self._report("not-finite", ~scales.isfinite(), "One of its scales is NaN or infinite, or divides by zero.")
        negative = scales < 0
        if self._quantized.global_scale is not None:
            negative |= (self._quantized.global_scale < 0)[:, None, None]
        # AutoRound turns a group over with a negative scale, so that its largest weight gets the longer end, -8.
        if not isinstance(self._quantized.coding.element, Integer):
            self._report("scale-invalid", negative, "One of its scales is negative.")
        self._report("scale-invalid", (scales == 0) & self._has_codes, "A scale is zero over codes that are not.")

    def _check_subnormal_scales(self, block_scales: Tensor) -> None:
        scale_bytes = block_scales.view(torch.uint8)
        subnormal = (scale_bytes > 0) & (scale_bytes < E4M3_MIN_NORMAL)
        engines = engines_where(lambda engine: engine.zeroes_subnormal_block_scales)
        self._report("scale-subnormal", subnormal & self._has_codes, "A block scale is below 2^-6.", engines)

    def _check_lost_exponents(self, scale_bytes: Tensor) -> None:
        """Finds an E8M0 byte of 0 that stands where a real scale was, as after a cast by value.

        Such a block's codes still fill their range. Weights that truly lie at the end of float32's range leave some
        blocks less full than that, or give other blocks the next few bytes.
        """
        coding = self._quantized.coding
        is_zero = (scale_bytes == 0) & self._has_codes
        has_next_bytes = ((scale_bytes == 1) | (scale_bytes == 2)).flatten(1).any(1)
        lost = is_zero.flatten(1).any(1) & ~has_next_bytes
        for index in true_indices(lost):
            magnitudes = coding.element.decode(self._quantized.codes[index]).abs()
            block_peaks = magnitudes.unflatten(1, (-1, coding.block[1])).amax(2)
            is_full = block_peaks[is_zero[index]] >= coding.element.largest / 2
            lost[index] = is_full.float().mean() > _MOST_BLOCKS
        self._report("scale-invalid", lost, "A scale's byte is 0 over codes that are not.")

    def _check_powers_of_two(self, promised: bool) -> None:
        other_scale = (self._scales.frexp().mantissa != 0.5) & self._has_codes
        if promised:
            self._report("scale-invalid", other_scale, "The config's scale_fmt promises powers of two.")
        else:
            detail = "DeepGEMM wants block scales that are powers of two."
            self._report("second-rounding", other_scale, detail, SERVING_ENGINES)

    def _check_swizzle(self) -> None:
        unswizzled = swizzle_scales(self._quantized, undo=True)
        if unswizzled is None:
            return
        swizzled = _fits_better(self._code_energy, self._scales, unswizzled.multipliers())
        self._report("scales-swizzled", swizzled, "Its scales fit their blocks only once they are unswizzled.")

    def _check_inversion(self, rms: Tensor, global_scale: Tensor) -> Tensor:
        """Returns the sizes with any inverted scale put right, so that one mistake gives one finding."""
        rms_if_inverted = rms / global_scale.double().square()
        inverted = (rms > _ABSURD_RMS) & (rms_if_inverted > _LEAST_USUAL_RMS) & (rms_if_inverted < _MOST_USUAL_RMS)
        self._report("global-scale-inverted", inverted, "The weights are of a usual size only under its reciprocal.")
        return torch.where(inverted, rms_if_inverted, rms)


def _code_energy(quantized: QuantizedTensor) -> Tensor:
    """Each block's sum of squared codes, as `[matrices, block rows, block columns]`."""
    _, rows, columns = quantized.shape
    height, width = quantized.coding.block_of(rows, columns)
    sums = []
    matrices_at_once = piece_size(quantized)
    for start in range(0, len(quantized.codes), matrices_at_once):
        piece = quantized.map(itemgetter(slice(start, start + matrices_at_once)))
        sums.append(block_sums(piece.unscaled().square_(), height, width))
    return torch.cat(sums)


def _fits_better(code_energy: Tensor, stored_scales: Tensor, moved_scales: Tensor) -> Tensor:
    """For each matrix, whether its scales belong to their blocks only once they are moved."""
    stored_fit, moved_fit = _scale_fit(code_energy, stored_scales), _scale_fit(code_energy, moved_scales)
    chance_fit = code_energy[0].numel() ** -0.5  # The standard deviation of a correlation with noise.
    return (moved_fit > 0.2 + 4 * chance_fit) & (stored_fit < moved_fit / 2)


def _scale_fit(code_energy: Tensor, scales: Tensor) -> Tensor:
    """For each matrix, from -1 to 1, how well the scales belong to their blocks.

    A block with an outlier has a large scale and small codes, so the two are negatively correlated. Scales that were
    moved to other blocks show no correlation.
    """
    return -torch.cosine_similarity(_centred_logarithms(code_energy), _centred_logarithms(scales))


def _centred_logarithms(by_block: Tensor) -> Tensor:
    """Logarithms relative to each row's median, clipped so that a few blocks cannot decide, as `[matrices, blocks]`."""
    logarithms = by_block.log().nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)
    relative = logarithms - logarithms.nanmedian(2, keepdim=True).values
    clipped = relative.nan_to_num(0.0).clamp(-1, 1).flatten(1)
    return clipped - clipped.mean(1, keepdim=True)
