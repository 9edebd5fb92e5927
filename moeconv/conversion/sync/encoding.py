"""Quantizes a trainer's stacks under scales that the served checkpoint's dtypes hold exactly."""

from collections.abc import Iterable, Mapping, Sequence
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
    bf16_global_scale: bool  # whether the global scale is stored as BF16
    reciprocal: bool  # whether its reciprocal is stored in its place

    @classmethod
    def of(cls, weights: Sequence[StoredWeight], rounding: str | None, power_of_two: bool) -> "Encoding | None":
        """Return the encoding for weights that have one coding, or None if they are not quantized."""
        scheme = weights[0].scheme
        if scheme is None:
            return None
        power_of_two = (power_of_two and scheme.format.coding.has_float_tiles) or has_narrow_block_scales(weights)
        return cls(
            format=scheme.format,
            rounding=Rounding.for_format(scheme.format, rounding, power_of_two),
            bf16_global_scale="BF16" in stored_dtypes(weights, "global_scale"),
            reciprocal=scheme.reciprocal,
        )

    def quantize(
        self, stacks: Mapping[str, Tensor], trainer_names: Mapping[str, str], check: FiniteCheck
    ) -> dict[str, QuantizedTensor]:
        """Quantize `[E, out, in]` stacks. Matrix e of all the stacks shares one global scale, if there is one."""
        device = next(iter(stacks.values())).device
        backend = check.backend_for(device)
        global_scale = None
        if self.format.coding.global_scale:
            peaks = [backend.amax(trainer_names[key], stack) for key, stack in stacks.items()]
            global_scale = self._global_scale(reduce(torch.maximum, peaks))
        quantized = {}
        for key, stack in stacks.items():
            codes, scales = backend.encode(trainer_names[key], stack, self.format.coding, self.rounding, global_scale)
            quantized[key] = QuantizedTensor(self.format, codes, scales, global_scale)
        return quantized

    def _global_scale(self, amax: Tensor) -> Tensor | None:
        """Round the scale as it will be stored, so that the codes are chosen for the scale that the engine uses."""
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
    with_float_scales = (weight for weight in weights if weight.format and weight.format.coding.scale_type == "f32")
    dtypes = stored_dtypes(with_float_scales, "block_scales")
    return "BF16" in dtypes or "F8_E8M0" in dtypes
