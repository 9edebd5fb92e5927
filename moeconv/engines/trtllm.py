"""TensorRT-LLM. Its rules are read from its source, and have not been run."""

from collections.abc import Mapping
from typing import ClassVar

from moeconv.engines.engine import Engine
from moeconv.engines.name_lists import NameList
from moeconv.engines.skip_lists import MODELOPT_KEYS, NATIVE_KEYS, SkipListReader
from moeconv.models.dialects.scheme import StorageScheme

_MATCHES = (NameList.glob_or_parent, NameList.regular_expression)


class Trtllm(Engine):
    name = "trtllm"
    title = "TensorRT-LLM"
    version = "source, not run"
    serve_prefix = "trtllm-serve"
    prefers_modelopt_file = True
    skip_list_readers: ClassVar[Mapping[str, SkipListReader]] = {
        "fp8": SkipListReader(("modules_to_not_convert",), linears=_MATCHES, experts=_MATCHES),
        "mxfp8": SkipListReader(NATIVE_KEYS, linears=_MATCHES, experts=_MATCHES),
        "modelopt": SkipListReader(MODELOPT_KEYS, linears=_MATCHES, experts=_MATCHES),
    }

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        return scheme.format.coding.scale_type is not None
