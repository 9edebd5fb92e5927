"""SGLang."""

from moeconv.engines.engine import Engine
from moeconv.models.dialects.scheme import StorageScheme


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    serve_prefix = "python -m sglang.launch_server --model-path"
    is_default_target = True

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        return scheme.dialect == "compressed-tensors" and scheme.format.coding.scale_type is None
