"""Computes a layer's routed experts from the checkpoint, a few experts at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.models.reference.moe import down_inputs, down_outputs
from moeconv.models.runner.routed import Routed
from moeconv.numerics.tensor import Matrices, dequantize

_GROUP_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}

# Takes the experts, whether the values are down's input and not gate's and up's, and the values.
# It returns what the projection should see in their place.
InputRounding = Callable[[MlpSpec, bool, Tensor], Tensor]


def assignments(ids: Tensor, weights: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Group the routing `ids` and `weights`, both `[T, k]`, by expert.

    The list has a pair for each of the `count` experts: its tokens' rows `[n]`, and their routing weights `[n, 1]`.
    A choice with a weight of 0 is none.
    """
    chosen = weights.flatten().nonzero()[:, 0]
    order = chosen[ids.flatten()[chosen].argsort(stable=True)]
    token_counts = torch.bincount(ids.flatten()[order], minlength=count).tolist()
    rows = order // ids.shape[1]
    sorted_weights = weights.flatten()[order, None]
    return list(zip(rows.split(token_counts), sorted_weights.split(token_counts), strict=True))


def single(experts: ExpertWeights[Matrices], index: int) -> ExpertWeights[Tensor]:
    """Return one expert of a group, dequantized to float32, as a group of one."""
    expert = experts.map_tensors(lambda tensor: tensor[index : index + 1])
    return expert.map(lambda stack: dequantize(stack).float())


def activations(expert: ExpertWeights[Tensor], tokens: Tensor) -> Tensor:
    """Return down's input `[T, I]` for a single expert's `tokens`, `[T, H]`."""
    return down_inputs(expert, tokens[None])[0]


def project_down(expert: ExpertWeights[Tensor], hidden: Tensor) -> Tensor:
    """Return a single expert's output `[T, H]` for down's input, `[T, I]`."""
    return down_outputs(expert, hidden[None])[0]


@dataclass
class StreamedExperts:
    """Computes the experts for a `Runner`. It reads them again for every batch, unless they are `resident`."""

    model: Model
    device: torch.device
    round_inputs: InputRounding | None = None
    resident: bool = False
    _resident_experts: dict[str, list[ExpertWeights[Tensor]]] = field(default_factory=dict)  # by module

    def __call__(self, routed: Routed) -> Tensor:
        spec = routed.spec
        tokens = self._rounded(spec, routed.tokens, for_down=False)
        output = torch.zeros_like(routed.tokens)
        tokens_by_expert = assignments(routed.ids, routed.weights, spec.count)
        for expert, (rows, weights) in zip(self.experts_of(spec), tokens_by_expert, strict=True):
            if len(rows) > 0:
                hidden = self._rounded(spec, activations(expert, tokens[rows]), for_down=True)
                output.index_add_(0, rows, project_down(expert, hidden).mul_(weights))
        return output

    def experts_of(self, spec: MlpSpec) -> Iterator[ExpertWeights[Tensor]]:
        """Yield a layer's experts in order, in float32. A subclass may change them on their way."""
        if not self.resident:
            return self._read(spec)
        if spec.module not in self._resident_experts:
            self._resident_experts[spec.module] = list(self._read(spec))
        return iter(self._resident_experts[spec.module])

    def _rounded(self, spec: MlpSpec, values: Tensor, *, for_down: bool) -> Tensor:
        if self.round_inputs is None:
            return values
        return self.round_inputs(spec, for_down, values)

    def _read(self, spec: MlpSpec) -> Iterator[ExpertWeights[Tensor]]:
        for expert_range in spec.groups(_GROUP_BYTES[self.device.type]):
            group = self.model.stored(spec).load(self.model.folder, expert_range, self.device)
            for index in range(len(expert_range)):
                yield single(group, index)
