"""Compares every decoded weight with its source."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moeconv.errors import GateError, Malformed
from moeconv.gate.agreement import disagreeing
from moeconv.numerics.backends import Backend
from moeconv.numerics.deviation import Deviation, run_length
from moeconv.numerics.tensor import Matrices, QuantizedTensor

# Beside a matrix's largest weight, anything this small may round to zero: E4M3's range ends there.
_NEGLIGIBLE = 1e-5
_SMALLEST = 1e-12  # float32 block scales stop at 2^-33

Describe = Callable[[str, int], str]  # from a stack's key and a matrix's index


def require_finite(values: Tensor, name: str) -> None:
    if not (finite := values.isfinite()).all():
        first = (~finite).nonzero()[0].tolist()
        raise Malformed(
            "not-finite",
            name,
            f"{name} holds a NaN or infinite weight, at {first}. The source is damaged: download or export it again.",
        )


def check_weights(
    sources: Mapping[str, Tensor], quantized: Mapping[str, QuantizedTensor], backend: Backend, describe: Describe
) -> dict[str, Deviation]:
    """Raises unless every run of weights lies within its format's bound."""
    deviations = {name: backend.measure(sources[name], stack) for name, stack in quantized.items()}
    # First the source, since one NaN spoils its partner too, through their shared scale.
    for name, deviation in deviations.items():
        for index in (~(deviation.squared_source + deviation.amax).isfinite()).nonzero().flatten().tolist():
            require_finite(sources[name][index], describe(name, index))

    amax = torch.stack([deviation.amax for deviation in deviations.values()]).amax(0)
    for name, deviation in deviations.items():
        fmt = quantized[name].format
        allowance = run_length(fmt.coding) * (amax * _NEGLIGIBLE).clamp(min=_SMALLEST).square()
        sound = (deviation.excess <= allowance) & deviation.squared_error.isfinite()
        if not sound.all():
            index = int((~sound).nonzero()[0])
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
    deviations = {}
    for name, stack in fitted.items():
        assert isinstance(stack, QuantizedTensor)
        deviations[name] = backend.measure(sources[name], stack)
        for index in disagreeing(stack, sources[name]).nonzero().flatten().tolist():
            raise GateError(
                f"{describe(name, index)} was fitted too far from its source, with a relative error of "
                f"{deviations[name].relative_error[index]:.4f}. Calibrate on more text, or pass --rounding weighted."
            )
    return deviations
