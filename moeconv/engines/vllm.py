"""vLLM."""

from collections.abc import Mapping
from typing import ClassVar

from moeconv.engines.engine import Engine
from moeconv.engines.name_lists import NameList
from moeconv.engines.skip_lists import COMPRESSED_TENSORS_KEYS, MODELOPT_KEYS, NATIVE_KEYS, QUARK_KEYS, SkipListReader
from moeconv.models.dialects.compressed_tensors import CompressedTensors
from moeconv.models.dialects.scheme import StorageScheme

_LOOSE = (NameList.substring, NameList.glob)
_STRICT = (NameList.exact, NameList.regular_expression)


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    version = "0.35.0"
    serve_prefix = "vllm serve"
    is_default_target = True
    zeroes_subnormal_block_scales = True  # in its Marlin kernels, which it uses before Blackwell
    infers_weight_only = True
    skip_list_readers: ClassVar[Mapping[str, SkipListReader]] = {
        "fp8": SkipListReader(NATIVE_KEYS, linears=(NameList.exact,), experts=(NameList.any_expert,)),
        "mxfp8": SkipListReader(
            ("ignored_layers",), linears=_LOOSE, experts=(*_LOOSE, NameList.any_expert), quantizes_head=True
        ),
        "modelopt": SkipListReader(
            MODELOPT_KEYS, linears=_LOOSE, experts=(*_LOOSE, NameList.any_expert), quantizes_head=True
        ),
        "compressed-tensors": SkipListReader(COMPRESSED_TENSORS_KEYS, linears=_STRICT, experts=_STRICT),
        "quark": SkipListReader(QUARK_KEYS, linears=_STRICT, experts=(*_STRICT, NameList.any_expert)),
        "w4afp8": SkipListReader(NATIVE_KEYS, linears=(NameList.exact,), experts=(NameList.any_expert,)),
    }

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        return scheme.dialect == CompressedTensors.name and scheme.format.coding.scale_type is None
