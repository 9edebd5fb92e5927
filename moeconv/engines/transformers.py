"""transformers, which loads few quantized MoE checkpoints correctly. moeconv writes nothing for it alone."""

from collections.abc import Collection

from moeconv.engines.engine import Engine
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.families.family import Family


class Transformers(Engine):
    name = "transformers"
    title = "transformers"
    version = "5.21.0"

    def refusal(self, family: Family, schemes: Collection[StorageScheme]) -> str:
        if not self.family_rule(family).only_stacked:
            for scheme in schemes:
                if reason := self.scheme_rule(scheme).reason:
                    return reason
        return "raises, or loads wrong weights; use `moeconv dequantize`"
