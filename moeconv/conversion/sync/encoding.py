"""Quantizes a trainer's stacks under scales that the served checkpoint's dtypes hold exactly."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from moeconv.conversion.sync.finite import FiniteCheck
from moeconv.models.dialects.stored import StoredWeight
from moeconv.numerics.formats import Format
from moeconv.numerics.quantize import global_scale_for
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor


@dataclass(frozen=True)
class Encoding:
    """How the matrices of one MLP, or of one set of fused linears, are quantized."""

    format: Format
    rounding: Rounding
    bf16_global_scale: bool = False
    reciprocal: bool = False  # it is the global scale's reciprocal that is stored

    @classmethod
    def of(cls, weights: list[StoredWeight], rounding: str | None, power_of_two: bool) -> "Encoding":
        """`weights` are quantized, and have one coding."""
        scheme = weights[0].scheme
        assert scheme is not None
        power_of_two = power_of_two or has_narrow_block_scales(weights)
        return cls(
            scheme.format,
            Rounding.for_format(scheme.format, rounding, power_of_two),
            "BF16" in stored_dtypes(weights, "global_scale"),
            scheme.reciprocal,
        )

    def quantize(
        self, stacks: Mapping[str, Tensor], names: Mapping[str, str], check: FiniteCheck
    ) -> dict[str, QuantizedTensor]:
        """Matrix e of all stacks shares one global scale. `names` gives the trainer's name for each stack."""
        backend = check.on(next(iter(stacks.values())).device)
        global_scale = None
        if self.format.coding.global_scale:
            amax = reduce(torch.maximum, (backend.amax(names[key], stack) for key, stack in stacks.items()))
            global_scale = self._global_scale(amax)
        quantized = {}
        for key, stack in stacks.items():
            codes, scales = backend.encode(names[key], stack, self.format.coding, self.rounding, global_scale)
            quantized[key] = QuantizedTensor(self.format, codes, scales, global_scale)
        return quantized

    def _global_scale(self, amax: Tensor) -> Tensor | None:
        """Rounded as it will be stored, so that the codes are chosen for the scale that the engine uses."""
        scale = global_scale_for(amax, self.format, self.rounding)
        if scale is None or not self.bf16_global_scale:
            return scale
        if self.reciprocal:
            return scale.reciprocal().bfloat16().float().reciprocal()
        return scale.bfloat16().float()


def stored_dtypes(weights: Iterable[StoredWeight], part: str) -> set[str]:
    return {weight.parts[part].dtype for weight in weights if part in weight.parts}


def has_narrow_block_scales(weights: Iterable[StoredWeight]) -> bool:
    """Whether float32 block scales are stored in fewer bits. Powers of two lose nothing there."""
    floats = (weight for weight in weights if weight.format and weight.format.coding.scale_type == "f32")
    return not stored_dtypes(floats, "block_scales").isdisjoint({"BF16", "F8_E8M0"})
