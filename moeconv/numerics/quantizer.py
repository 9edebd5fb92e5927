"""Quantizes experts and linears with one choice of back end and rounding. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moeconv.errors import MoeconvError
from moeconv.numerics.backends import BACKENDS, FASTEST, Backend, find_backend, load_backend
from moeconv.numerics.formats import Format
from moeconv.numerics.rounding import Rounding

if TYPE_CHECKING:
    from torch import Tensor

    from moeconv.numerics.tensor import Matrices, QuantizedTensor


@dataclass(frozen=True)
class Quantizer:
    """A back end and a rounding. The back end is imported only when something is computed."""

    backend_name: str
    rounding_name: str | None = None  # None means the best one that needs no text
    power_of_two: bool = False

    @property
    def backend(self) -> Backend:
        return load_backend(self.backend_name)

    @property
    def can_search(self) -> bool:
        return BACKENDS[self.backend_name].can_search

    def rounding(self, fmt: Format) -> Rounding:
        """Return how the block scales of `fmt` are chosen, or raise if the back end cannot choose them so."""
        name = self.rounding_name if self.can_search else "absmax"
        rounding = Rounding.for_format(fmt, name, self.power_of_two and fmt.coding.has_float_tiles)
        BACKENDS[self.backend_name].check(fmt.coding, rounding, fmt.name)
        return rounding

    def quantize(
        self, stacks: Mapping[str, Matrices], values: Mapping[str, Tensor], fmt: Format
    ) -> dict[str, QuantizedTensor]:
        """Quantize `[E, out, in]` stacks, given by the name of their projection.

        `values` holds the same stacks dequantized. The engines fuse all but `down`, so those share a global scale.
        """
        from moeconv.numerics.recode import recode_together

        fused_names = [name for name in stacks if name != "down"]
        down_names = [name for name in stacks if name == "down"]
        quantized: dict[str, QuantizedTensor] = {}
        for names in (fused_names, down_names):
            if not names:
                continue
            group = [stacks[name] for name in names]
            group_values = [values[name] for name in names]
            results = recode_together(group, group_values, fmt, self.rounding(fmt), self.backend)
            quantized.update(zip(names, results, strict=True))
        return quantized


def choose_quantizer(
    device_type: str, backend: str | None, rounding: str | None, power_of_two: bool = False
) -> Quantizer:
    """Check that the choices go together on a type of device, "cpu" or "cuda". The default back end is the fastest."""
    facts = find_backend(backend or FASTEST[device_type])
    if device_type not in facts.devices:
        raise MoeconvError(
            f"The {facts.name} back end does not run on {device_type}. Pass --device {facts.devices[0]}."
        )
    if rounding not in (None, "absmax") and not facts.can_search:
        raise MoeconvError(f"The {facts.name} back end rounds by absmax only. Leave out --rounding or --backend.")
    return Quantizer(facts.name, rounding, power_of_two)
