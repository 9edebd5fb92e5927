"""The weight check, which compares every quantized weight with its source before it is written."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from moeconv.errors import GateError, Malformed
from moeconv.numerics.backends import Backend
from moeconv.numerics.deviation import Deviation, run_length
from moeconv.numerics.scales import MIN_FLOAT_SCALE
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.outliers import explain_flush, sharing_a_scale
from moeconv.verification.checks.runs import LIVE_RMS, MOST_ERROR, Runs, holds_integers, true_indices

# A weight below this share of the largest one may round to zero, because E4M3's range ends there.
_NEGLIGIBLE_SHARE = 1e-5
# A weight below this may round to zero in any matrix, because float32 block scales stop at 2^-33.
_NEGLIGIBLE_WEIGHT = 1e-12
# No trained weight comes near this, and the products of larger ones overflow float32.
_LARGEST_WEIGHT = 1e9

# From a stack's key and a matrix's index to the name that an error gives that matrix.
Describe = Callable[[str, int], str]


def require_finite(values: Tensor, name: str) -> None:
    """Raises `Malformed` for a NaN or an infinity in the source's tensor of this name."""
    finite = values.isfinite()
    if not finite.all():
        position = (~finite).nonzero()[0].tolist()
        raise Malformed(
            "not-finite",
            name,
            f"{name} holds a NaN or infinite weight, at {position}. "
            "The source is damaged: download or export it again.",
        )


def require_in_range(values: Tensor, name: str) -> None:
    """Raises `Malformed` for a NaN, an infinity, or a weight so large that computing with it would give one."""
    require_finite(values, name)
    too_large = values.float().abs() > _LARGEST_WEIGHT
    if too_large.any():
        position = too_large.nonzero()[0].tolist()
        raise Malformed(
            "weights-implausible",
            name,
            f"{name} holds a weight of {float(values[tuple(position)]):.3g} at {position}, and the limit is "
            f"{_LARGEST_WEIGHT:.0e}. The source is damaged, or its training diverged: download or export it again.",
        )


def check_weights(
    sources: Mapping[str, Tensor], quantized: Mapping[str, QuantizedTensor], backend: Backend, describe: Describe
) -> dict[str, Deviation]:
    """Checks that every run of weights lies within its format's bound, and that no outlier has flushed a matrix.

    `sources` and `quantized` hold stacks `[matrices, out, in]` that were quantized together, such as gate and up, under
    the same keys. Returns each stack's measured errors. Raises `Malformed` if the source is at fault, and `GateError`
    if the quantized weights are.
    """
    deviations = {key: backend.measure(sources[key], stack) for key, stack in quantized.items()}
    # All sources are looked at first, because a NaN in one stack spoils the others through their shared scale.
    for key, deviation in deviations.items():
        in_range = deviation.squared_source.isfinite() & (deviation.amax <= _LARGEST_WEIGHT)
        for index in true_indices(~in_range):
            require_in_range(sources[key][index], describe(key, index))

    shared_amax = torch.stack([deviation.amax for deviation in deviations.values()]).amax(0)
    negligible_weight = (shared_amax * _NEGLIGIBLE_SHARE).clamp(min=_NEGLIGIBLE_WEIGHT)
    for key, deviation in deviations.items():
        fmt = quantized[key].format
        length = run_length(fmt.coding)
        valid = deviation.squared_error.isfinite()
        if holds_integers(quantized[key]):
            # Beside an outlier, integers may exceed the relative bound. Their steps alone then decide.
            bound = f"half a step of {fmt.name}"
            relative_bound = 0.0
            least_loss = length * MIN_FLOAT_SCALE**2
        else:
            # An outlier makes larger weights negligible, which could hide the loss of a live run.
            valid &= deviation.excess <= length * negligible_weight.square()
            bound = f"{fmt.name}'s bound of {fmt.error_bound}"
            relative_bound = fmt.error_bound
            least_loss = (MOST_ERROR[fmt.coding.element.bits] ** 2 - fmt.error_bound**2) * length * LIVE_RMS**2

        for index in true_indices(valid & (deviation.excess > least_loss)):
            runs = Runs.of(_one_matrix(quantized[key], index), sources[key][index, None])
            flushed = bool(runs.flushed())
            if flushed:
                _refuse_if_flushed(sources, quantized, key, index, describe)
            allowed = relative_bound**2 * runs.energy + runs.underflow + least_loss
            valid[index] = bool((runs.error <= allowed).all()) and not flushed

        if not valid.all():
            index = true_indices(~valid)[0]
            raise GateError(
                f"{describe(key, index)} does not decode to its source: some of its weights are further off than "
                f"{bound}, and its relative error is {deviation.relative_error[index]:.4f}. "
                "Nothing was written. Try --backend torch, and report this."
            )
    return deviations


def check_fitted_weights(
    sources: Mapping[str, Tensor], fitted: Mapping[str, Matrices], backend: Backend, describe: Describe
) -> dict[str, Deviation]:
    """The counterpart of `check_weights` for calibrated weights. Every stack in `fitted` must be quantized.

    Fitting to text moves weights on purpose, so they are held to the wider limits that `verify` allows any tool.
    """
    quantized = cast(Mapping[str, QuantizedTensor], fitted)
    deviations = {}
    for key, stack in quantized.items():
        deviations[key] = backend.measure(sources[key], stack)
        wrong = true_indices(disagreeing(stack, sources[key]))
        if wrong:
            index = wrong[0]
            _refuse_if_flushed(sources, quantized, key, index, describe)
            raise GateError(
                f"{describe(key, index)} was fitted too far from its source, with a relative error of "
                f"{deviations[key].relative_error[index]:.4f}. Calibrate on more text, or pass --rounding weighted."
            )
    return deviations


def _refuse_if_flushed(
    sources: Mapping[str, Tensor], quantized: Mapping[str, QuantizedTensor], key: str, index: int, describe: Describe
) -> None:
    sharing = {describe(other, index): sources[other][index] for other in sharing_a_scale(quantized, key, index)}
    cause = explain_flush(_one_matrix(quantized[key], index), sources[key][index, None], sharing)
    if cause:
        raise GateError(f"{describe(key, index)} is lost in {quantized[key].format.name}: {cause}")


def _one_matrix(stack: QuantizedTensor, index: int) -> QuantizedTensor:
    return stack.map(lambda part: part[index, None])
