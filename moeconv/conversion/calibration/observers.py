"""Observers measure something as text passes through a layer, and enter it in the layer's record.

A new measurement is a class here, and a field of `LayerRecord`, which the journal keeps.
"""

import torch
from torch import Tensor

from moeconv.conversion.execution.layer_journal import LayerRecord
from moeconv.conversion.execution.worker import input_amax_key
from moeconv.conversion.planning.cache_work import cache_amax_key
from moeconv.models.families.structure import MlpSpec
from moeconv.models.kv_cache import CachedAttention

HEADROOM = 2.0  # of an input scale, over the largest input that was seen


class Observer:
    """Is told of everything that it could measure in one layer, and ignores it unless a subclass does not."""

    def __init__(self, record: LayerRecord) -> None:
        self.record = record

    def see_linear_input(self, module: str, values: Tensor) -> None:
        """See the input of a linear outside the routed experts. It may come in several batches."""

    def see_experts_input(self, mlp: MlpSpec, projection: str, values: Tensor) -> None:
        """See inputs of the routed experts' `up` or `down`. Of fitted experts, `down` shows only its largest."""

    def see_cache_input(self, attention: CachedAttention, keys: Tensor, values: Tensor) -> None:
        """See what goes into a KV cache, if the plan measures it. It may come in several batches."""

    def see_routing(self, mlp: MlpSpec, expert_ids: Tensor) -> None:
        """See the experts `[tokens, top_k]` that the router chose. Where it chose none, the id is -1."""


class InputMaxima(Observer):
    """Finds each module's largest input, from which its input scale is made."""

    def see_linear_input(self, module: str, values: Tensor) -> None:
        if values.numel():
            maxima = self.record.input_amax
            maxima[module] = max(maxima.get(module, 0.0), HEADROOM * float(values.abs().max()))

    def see_experts_input(self, mlp: MlpSpec, projection: str, values: Tensor) -> None:
        self.see_linear_input(input_amax_key(mlp, projection), values)

    def see_cache_input(self, attention: CachedAttention, keys: Tensor, values: Tensor) -> None:
        self.see_linear_input(cache_amax_key(attention, "k"), keys)
        self.see_linear_input(cache_amax_key(attention, "v"), values)


class ExpertCoverage(Observer):
    """Counts the tokens that each expert gets."""

    def see_routing(self, mlp: MlpSpec, expert_ids: Tensor) -> None:
        counts = torch.bincount(expert_ids[expert_ids >= 0], minlength=mlp.count)
        self.record.tokens_per_expert[mlp.module] = counts.tolist()


OBSERVERS: list[type[Observer]] = [InputMaxima, ExpertCoverage]
