"""Compares every decoded weight with its source."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from moeconv.errors import GateError, Malformed
from moeconv.numerics.backends import Backend
from moeconv.numerics.deviation import Deviation, run_length
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.outliers import explain_flush, sharing_a_scale
from moeconv.verification.checks.runs import LIVE_RMS, MOST_ERROR, Runs

# Beside a matrix's largest weight, anything this small may round to zero: E4M3's range ends there.
_NEGLIGIBLE = 1e-5
_SMALLEST = 1e-12  # float32 block scales stop at 2^-33
# No trained weight comes near this, and the products of larger ones overflow float32.
_LARGEST_WEIGHT = 1e9

Describe = Callable[[str, int], str]  # from a stack's key and a matrix's index


def require_finite(values: Tensor, name: str) -> None:
    if not (finite := values.isfinite()).all():
        first = (~finite).nonzero()[0].tolist()
        raise Malformed(
            "not-finite",
            name,
            f"{name} holds a NaN or infinite weight, at {first}. The source is damaged: download or export it again.",
        )


def require_in_range(values: Tensor, name: str) -> None:
    """Refuses NaN, infinity, and weights so large that computing with them would give one of those."""
    require_finite(values, name)
    if (huge := values.float().abs() > _LARGEST_WEIGHT).any():
        first = huge.nonzero()[0].tolist()
        raise Malformed(
            "weights-implausible",
            name,
            f"{name} holds a weight of {float(values[tuple(first)]):.3g} at {first}, and the limit is "
            f"{_LARGEST_WEIGHT:.0e}. The source is damaged, or its training diverged: download or export it again.",
        )


def check_weights(
    sources: Mapping[str, Tensor], quantized: Mapping[str, QuantizedTensor], backend: Backend, describe: Describe
) -> dict[str, Deviation]:
    """Raises unless every run of weights lies within its format's bound, and no outlier has flushed a matrix."""
    deviations = {name: backend.measure(sources[name], stack) for name, stack in quantized.items()}
    # First the source, since one NaN spoils its partner too, through their shared scale.
    for name, deviation in deviations.items():
        for index in _indices(~deviation.squared_source.isfinite() | ~(deviation.amax <= _LARGEST_WEIGHT)):
            require_in_range(sources[name][index], describe(name, index))

    amax = torch.stack([deviation.amax for deviation in deviations.values()]).amax(0)
    for name, deviation in deviations.items():
        fmt = quantized[name].format
        length = run_length(fmt.coding)
        allowance = length * (amax * _NEGLIGIBLE).clamp(min=_SMALLEST).square()
        sound = (deviation.excess <= allowance) & deviation.squared_error.isfinite()
        # An outlier widens that allowance. Where it could hide the loss of live weights, look at every run.
        least_loss = (MOST_ERROR[fmt.coding.element.bits] ** 2 - fmt.error_bound**2) * length * LIVE_RMS**2
        for index in _indices(sound & (deviation.excess > least_loss)):
            _refuse_flush(sources, quantized, name, index, describe)
            runs = Runs.of(_matrix(quantized[name], index), sources[name][index, None])
            allowed = fmt.error_bound**2 * runs.energy + runs.underflow + least_loss
            sound[index] = bool((runs.error <= allowed).all()) and not runs.flushed()
        for index in _indices(~sound):
            raise GateError(
                f"{describe(name, index)} does not decode to its source: some of its weights are further off than "
                f"{fmt.name}'s bound of {fmt.error_bound}, and its relative error is "
                f"{deviation.relative_error[index]:.4f}. Nothing was written. Try --backend torch, and report this."
            )
    return deviations


def check_fitted_weights(
    sources: Mapping[str, Tensor], fitted: Mapping[str, Matrices], backend: Backend, describe: Describe
) -> dict[str, Deviation]:
    """Fitting to text moves weights on purpose, so they are held to what `verify` allows any tool."""
    deviations, stacks = {}, cast(Mapping[str, QuantizedTensor], fitted)
    for name, stack in stacks.items():
        deviations[name] = backend.measure(sources[name], stack)
        for index in _indices(disagreeing(stack, sources[name])):
            _refuse_flush(sources, stacks, name, index, describe)
            raise GateError(
                f"{describe(name, index)} was fitted too far from its source, with a relative error of "
                f"{deviations[name].relative_error[index]:.4f}. Calibrate on more text, or pass --rounding weighted."
            )
    return deviations


def _refuse_flush(
    sources: Mapping[str, Tensor], quantized: Mapping[str, QuantizedTensor], name: str, index: int, describe: Describe
) -> None:
    sharing = {describe(other, index): sources[other][index] for other in sharing_a_scale(quantized, name, index)}
    if cause := explain_flush(_matrix(quantized[name], index), sources[name][index, None], sharing):
        raise GateError(f"{describe(name, index)} is lost in {quantized[name].format.name}: {cause}")


def _matrix(stack: QuantizedTensor, index: int) -> QuantizedTensor:
    return stack.map(lambda part: part[index, None])


def _indices(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()
