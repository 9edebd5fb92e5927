"""What GPTQ, AWQ and AutoRound share: a flat config of bits and groups, and `qweight`, `scales` and `qzeros`.

These are transposed: GPTQ's codes are `[in / 8, out]` words, AWQ's `[in, out / 8]`, and the others `[groups, out]`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from moeconv.models.dialects.dialect import Config, ReadOnlyDialect
from moeconv.models.dialects.scheme import GROUP_INDEX, SPARE_BIAS, StorageScheme, schemes_in
from moeconv.models.dialects.stored import StoredWeight
from moeconv.storage.header import FLOAT_DTYPES, TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

GPTQ = "gptq"  # it stores each zero point less one
GPTQ_V2 = "gptq_v2"
AWQ = "gemm"
_WORD_BITS = 32
# The keys that say how a tool searched for the codes, or which kernel a loader should prefer. The tools copy each
# other's, and transformers saves all of its own.
NOTES = (
    *("amp", "autoround_version", "batch_size", "dataset", "enable_minmax_tuning", "enable_quanted_input"),
    *("gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "nsamples", "provider"),
    *("scale_dtype", "seqlen", "to_quant_block_names", "block_name_to_quantize", "enable_norm_bias_tuning"),
    *("backend", "cache_block_outputs", "damp_auto_increment", "damp_percent", "do_fuse", "exllama_config"),
    *("fuse_max_seq_len", "max_input_length", "meta", "model_file_base_name", "model_name_or_path", "model_seqlen"),
    *("module_name_preceding_first_block", "modules_to_fuse", "pad_token_id", "static_groups", "tokenizer"),
    *("true_sequential", "use_cuda_fp16", "use_exllama", "disable_exllama", "act_group_aware", "pack_impl"),
)


@dataclass(frozen=True)
class Kind:
    """One kind of quantization that a config names. The values are untrusted, and so only its text is compared."""

    numbers: Any  # "int", or "mx_fp"
    bits: Any
    group_size: Any  # -1 stands for a whole row
    symmetric: Any
    packing: str

    def __str__(self) -> str:
        groups = "by channel" if self.group_size == -1 else f"in groups of {self.group_size!r}"
        symmetry = {"True": "symmetric", "False": "asymmetric"}.get(repr(self.symmetric), "of unknown symmetry")
        return f"{self.bits!r}-bit {self.numbers} {groups}, {symmetry}, packed as {self.packing}"


class QweightDialect(ReadOnlyDialect):
    """A scheme's `config.packings` lists the ways to pack it that this dialect can declare."""

    has_module_rules = True

    @abstractmethod
    def kind(self, settings: Config) -> Kind:
        """What a config, or its settings for one module, quantize weights as."""

    def overrides(self, config: Config) -> list[Config]:
        """The settings that replace the config's own for some of the modules that are quantized."""
        return []

    def declares(self, config: Config, scheme: StorageScheme) -> bool:
        return not self._kinds(config).isdisjoint(_kinds_of(scheme))

    def declared(self, config: Config, family: str | None = None) -> list[StorageScheme]:
        kinds = self._kinds(config)
        schemes = [scheme for scheme in schemes_in(self.name) if not kinds.isdisjoint(_kinds_of(scheme))]
        return [self._as_declared(config, scheme) for scheme in schemes]

    def unread_kinds(self, config: Config, declared: list[StorageScheme]) -> list[str]:
        return sorted(self._kinds(config).difference(*map(_kinds_of, declared)))

    def recognize(
        self, scheme: StorageScheme, codes: TensorInfo, tensors: Mapping[str, TensorInfo]
    ) -> StoredWeight | None:
        if "zero_points" not in scheme.suffixes:
            return super().recognize(scheme, codes, tensors)
        module, _, suffix = codes.name.rpartition(".")
        if suffix != scheme.suffixes["codes"] or codes.dtype != "I32" or len(codes.shape) != 2 or 0 in codes.shape:
            return None
        coding = scheme.format.coding
        per_word = _WORD_BITS // coding.element.bits
        columns, rows = codes.shape
        shape = (rows * per_word, columns) if _packing(scheme) == AWQ else (rows, columns * per_word)
        rows, groups = coding.scales_shape(shape)
        expected = {
            "block_scales": (FLOAT_DTYPES, (groups, rows)),
            "zero_points": (("I32",), (groups, -(-rows // per_word))),
            GROUP_INDEX: (("I32",), shape[1:]),
        }
        parts = {"codes": codes}
        for part, (dtypes, part_shape) in expected.items():
            tensor = tensors.get(f"{module}.{scheme.suffixes.get(part)}")
            if tensor and tensor.dtype in dtypes and tensor.shape == part_shape:
                parts[part] = tensor
            elif tensor or part != GROUP_INDEX or scheme.reordered:
                return None
        bias = tensors.get(f"{module}.bias")
        if bias and ".experts." in module and bias.dtype in FLOAT_DTYPES and bias.shape == (rows,):
            parts[SPARE_BIAS] = bias
        return StoredWeight(f"{module}.weight", shape, parts, scheme)

    def load_part(self, weight: StoredWeight, part: str, stored: Tensor) -> Tensor:
        from moeconv.models.dialects import words

        assert weight.scheme is not None
        if "zero_points" not in weight.parts or part == GROUP_INDEX:
            return stored
        if part == "block_scales":
            return stored.mT.contiguous()
        bits, packing = weight.scheme.format.coding.element.bits, _packing(weight.scheme)
        if part == "codes" and packing != AWQ:
            return words.as_element_bytes(stored.mT, bits)

        codes = words.unpack(stored, bits)
        if packing == AWQ:
            codes = words.reorder(codes, words.AWQ_PLACES)
        if part == "codes":
            return words.pack(codes.mT, bits)
        if packing == GPTQ:
            codes = (codes + 1) & (2**bits - 1)  # a zero point of 0 is stored as all ones
        return words.without_offset(codes[..., : weight.shape[0]].mT.contiguous(), bits)

    def _kinds(self, config: Config) -> set[str]:
        return {str(self.kind(config | override)) for override in ({}, *self.overrides(config))}

    def _as_declared(self, config: Config, scheme: StorageScheme) -> StorageScheme:
        """The scheme with what this config adds to it. With static groups, `desc_act` leaves the columns in order."""
        has_groups = scheme.format.coding.block[1] > 0 and GROUP_INDEX in scheme.suffixes
        desc_act = has_groups and any(settings.get("desc_act") for settings in (config, *self.overrides(config)))
        particulars = {"packing": self.kind(config).packing, "desc_act": desc_act}
        reordered = desc_act and not config.get("static_groups")
        return replace(scheme, config=scheme.config | particulars, reordered=reordered)


def with_word_size(packing: str, settings: Config) -> str:
    """GPTQModel can pack into other words than int32."""
    words = str(settings.get("pack_dtype") or "int32").removeprefix("torch.")
    return packing if words == "int32" else f"{packing} in {words}"


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] == "lm_head"


def _packing(scheme: StorageScheme) -> str:
    return str(scheme.config.get("packing") or scheme.config["packings"][0])


def _kinds_of(scheme: StorageScheme) -> set[str]:
    coding = scheme.format.coding
    numbers = scheme.config.get("numbers", "int")
    group_size = coding.block[1] or -1
    return {
        str(Kind(numbers, coding.element.bits, group_size, not coding.zero_points, packing))
        for packing in scheme.config["packings"]
    }
