"""SGLang."""

from collections.abc import Mapping
from typing import ClassVar

from moeconv.engines.engine import Engine
from moeconv.engines.name_lists import NameList
from moeconv.engines.rules import FamilyRule
from moeconv.engines.skip_lists import COMPRESSED_TENSORS_KEYS, MODELOPT_KEYS, NATIVE_KEYS, QUARK_KEYS, SkipListReader
from moeconv.models.dialects.compressed_tensors import CompressedTensors
from moeconv.models.dialects.scheme import StorageScheme

_LINEARS = (NameList.dotted_run,)
_EXPERTS = (NameList.dotted_run, NameList.any_expert)
_STRICT = (NameList.exact, NameList.regular_expression)
_BY_SUFFIX = (NameList.dotted_suffix, NameList.regular_expression)


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    version = "1.0.1"
    serve_prefix = "python -m sglang.launch_server --model-path"
    is_default_target = True
    no_fusion_flag = "--disable-shared-experts-fusion"
    skip_list_readers: ClassVar[Mapping[str, SkipListReader]] = {
        "fp8": SkipListReader(NATIVE_KEYS, linears=_LINEARS, experts=_EXPERTS),
        "mxfp8": SkipListReader(NATIVE_KEYS, linears=_LINEARS, experts=_EXPERTS),
        "modelopt mxfp8": SkipListReader(MODELOPT_KEYS, linears=_LINEARS, experts=_EXPERTS),
        "modelopt": SkipListReader(
            MODELOPT_KEYS,
            linears=(NameList.dotted_run, NameList.glob_or_part),
            experts=(NameList.glob_or_part,),
            quantizes_head=True,
        ),
        "compressed-tensors": SkipListReader(
            COMPRESSED_TENSORS_KEYS, linears=_BY_SUFFIX, experts=_BY_SUFFIX, needs_targets=True
        ),
        "quark": SkipListReader(QUARK_KEYS, linears=_STRICT, experts=(*_STRICT, NameList.any_expert)),
        "w4afp8": SkipListReader((), linears=(), experts=()),  # it reads no list, and quantizes every linear
    }

    def own_module_name(self, module: str, rule: FamilyRule, scheme: StorageScheme) -> str:
        # A family needs further skip entries exactly where SGLang's attention lacks the checkpoint's prefix.
        if scheme.dialect in rule.also_skip and ".self_attn." in module:
            return module.replace("language_model.", "")
        return super().own_module_name(module, rule, scheme)

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        return scheme.dialect == CompressedTensors.name and scheme.format.coding.scale_type is None
