"""TensorRT-LLM."""

from moeconv.engines.engine import Engine
from moeconv.models.dialects.scheme import StorageScheme


class Trtllm(Engine):
    name = "trtllm"
    title = "TensorRT-LLM"
    serve_prefix = "trtllm-serve"

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        return scheme.format.coding.scale_type is not None
