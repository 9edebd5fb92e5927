"""What every engine provides."""

from moeconv.models.dialects.scheme import StorageScheme


class Engine:
    name: str
    title: str
    serve_prefix: str | None = None
    is_default_target = False
    zeroes_subnormal_block_scales = False

    @property
    def serves(self) -> bool:
        return self.serve_prefix is not None

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        """Whether the load fails when gate's and up's input scales differ."""
        return False
