"""`w4afp8`: INT4 routed experts with FP8 activations, beside linears in FP8 blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from moeconv.models.dialects.dialect import Config, ReadOnlyDialect, tables
from moeconv.models.dialects.modelopt import ModelOpt
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

_GROUP_SIZE = 128
_SIZES = {"group_size": _GROUP_SIZE, "weight_block_size": [_GROUP_SIZE, _GROUP_SIZE]}
_EXPERTS_ALGORITHM = "W4A8_AWQ"
_ALGORITHMS = {_EXPERTS_ALGORITHM, "FP8_BLOCK_SCALES"}
# The input scales come from DeepSeek's own code, and have kept its names.
_INPUT_SCALE_MODULES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_SIGN_BITS = 0x88


class W4afp8(ReadOnlyDialect):
    name = "w4afp8"
    methods = ("w4afp8",)
    keys = (
        *_SIZES,
        *ModelOpt.keys,
        *("activation_scheme", "fmt", "ignored_layers", "modules_to_not_convert"),
        *("linear_activation_scheme", "moe_activation_scheme"),
    )

    def claims(self, config: Config) -> bool:
        """TensorRT-LLM's converter declares it as a mix of ModelOpt's, and mostly lists no layers."""
        if str(config.get("quant_method") or "modelopt").lower() not in ModelOpt.methods:
            return False
        named = {str(layer.get("quant_algo")).upper() for layer in tables(config.get("quantized_layers"))}
        fits = not named or (_EXPERTS_ALGORITHM in named and named <= _ALGORITHMS)
        return fits and str(config.get("quant_algo")).upper() == "MIXED_PRECISION"

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        spelling = ModelOpt.name if self.claims(config) else self.name
        return scheme.config.get("quant_method", spelling) == spelling and not _other_sizes(config)

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        if self.claims(config):  # ModelOpt's own W4A8_AWQ has other tensors under the same config
            return ["another mix of ModelOpt's than w4afp8"]
        return _other_sizes(config)

    def recognize(
        self, scheme: StorageScheme, codes: TensorInfo, tensors: Mapping[str, TensorInfo]
    ) -> StoredWeight | None:
        if codes.dtype != scheme.dtypes.get("codes", codes.dtype):
            return None
        weight = super().recognize(scheme, codes, tensors)
        if weight is None or "input_scale" not in scheme.suffixes or "input_scale" in weight.parts:
            return weight
        expert, _, projection = weight.module.rpartition(".")
        scale = tensors.get(f"{expert}.{_INPUT_SCALE_MODULES.get(projection)}.input_scale")
        if scale is None or scale.dtype not in FLOAT_DTYPES or scale.shape not in ((), (1,)):
            return weight
        return replace(weight, parts={**weight.parts, "input_scale": scale})

    def load_part(self, weight: StoredWeight, part: str, stored: Tensor) -> Tensor:
        """The codes are in two's complement. Flipping each one's sign bit adds our offset of 8."""
        import torch

        if part == "codes" and weight.format and weight.format.coding.element.codes_per_byte == 2:
            return stored.view(torch.uint8) ^ _SIGN_BITS
        return stored

    def store_part(self, weight: StoredWeight, part: str, values: Tensor) -> Tensor:
        return self.load_part(weight, part, values)


def _other_sizes(config: Config) -> list[str]:
    return [f"{key} {config[key]}" for key, size in _SIZES.items() if config.get(key) not in (None, size)]
