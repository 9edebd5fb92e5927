"""vLLM."""

from moeconv.engines.engine import Engine
from moeconv.models.dialects.scheme import StorageScheme


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    serve_prefix = "vllm serve"
    is_default_target = True
    zeroes_subnormal_block_scales = True

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        return scheme.dialect == "compressed-tensors" and scheme.format.coding.scale_type is None
