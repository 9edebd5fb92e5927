"""Quantizes experts and linears with one choice of device, back end and rounding."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.numerics.backends import BACKENDS, FASTEST, Backend, load_backend
from moeconv.numerics.formats import Format
from moeconv.numerics.recode import recode_together
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import Matrices, QuantizedTensor


@dataclass(frozen=True)
class Quantizer:
    backend_name: str
    rounding_name: str | None = None
    power_of_two: bool = False

    @property
    def backend(self) -> Backend:
        return load_backend(self.backend_name)

    def rounding(self, fmt: Format) -> Rounding:
        name = self.rounding_name or (None if self.backend.CAN_SEARCH else "absmax")
        return Rounding.for_format(fmt, name, self.power_of_two)

    def quantize(
        self, stacks: Mapping[str, Matrices], values: Mapping[str, Tensor], fmt: Format
    ) -> dict[str, QuantizedTensor]:
        """`values` are the stacks decoded. All but `down` are fused by the engines, and share a global scale."""
        result: dict[str, QuantizedTensor] = {}
        for names in ([name for name in stacks if name != "down"], [name for name in stacks if name == "down"]):
            if names:
                fused = [stacks[name] for name in names], [values[name] for name in names]
                result |= zip(names, recode_together(*fused, fmt, self.rounding(fmt), self.backend), strict=True)
        return result


def choose_quantizer(device: torch.device, backend: str | None, rounding: str | None, power_of_two: bool) -> Quantizer:
    name = schema.choose(backend, BACKENDS, "The back end") if backend else FASTEST[device.type]
    loaded = load_backend(name)
    if device.type not in loaded.DEVICES:
        raise MoeconvError(f"The {name} back end does not run on {device.type}. Pass --device {loaded.DEVICES[0]}.")
    if rounding not in (None, "absmax") and not loaded.CAN_SEARCH:
        raise MoeconvError(f"The {name} back end rounds by absmax only. Leave out --rounding or --backend.")
    return Quantizer(name, rounding, power_of_two)
