"""Computes a layer's routed experts from the checkpoint, a few experts at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.models.reference.moe import down_outputs, hidden_states
from moeconv.models.runner.runner import Routed
from moeconv.numerics.tensor import Matrices, dequantize

_GROUP_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}
# From the experts' module, whether this is down's input, and the input.
InputRounding = Callable[[MlpSpec, bool, Tensor], Tensor]


def assignments(ids: Tensor, weights: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """By expert: its tokens' rows, and their routing weights as a column."""
    order = ids.flatten().argsort(stable=True)
    sizes = torch.bincount(ids.flatten(), minlength=count).tolist()
    return list(zip((order // ids.shape[1]).split(sizes), weights.flatten()[order, None].split(sizes), strict=True))


def single(experts: ExpertWeights[Matrices], index: int) -> ExpertWeights[Tensor]:
    """One expert of a group, in float32."""
    return experts.map_tensors(lambda tensor: tensor[index : index + 1]).map(lambda stack: dequantize(stack).float())


def activations(expert: ExpertWeights[Tensor], tokens: Tensor) -> Tensor:
    return hidden_states(expert, tokens[None])[0]


def project_down(expert: ExpertWeights[Tensor], hidden: Tensor) -> Tensor:
    return down_outputs(expert, hidden[None])[0]


@dataclass
class StreamedExperts:
    model: Model
    device: torch.device
    round_inputs: InputRounding | None = None
    resident: bool = False
    _kept: dict[str, list[ExpertWeights[Tensor]]] = field(default_factory=dict)

    def __call__(self, routed: Routed) -> Tensor:
        mlp = routed.layer.routed
        assert mlp is not None
        rounded = self.round_inputs or (lambda _mlps, _down, values: values)
        tokens, output = rounded(mlp, False, routed.tokens), torch.zeros_like(routed.tokens)
        for expert, (rows, weights) in zip(
            self.each(mlp), assignments(routed.ids, routed.weights, mlp.count), strict=True
        ):
            if len(rows):
                hidden = rounded(mlp, True, activations(expert, tokens[rows]))
                output.index_add_(0, rows, project_down(expert, hidden).mul_(weights))
        return output

    def each(self, mlp: MlpSpec) -> Iterator[ExpertWeights[Tensor]]:
        if self.resident and mlp.module not in self._kept:
            self._kept[mlp.module] = list(self._read(mlp))
        return iter(self._kept[mlp.module]) if self.resident else self._read(mlp)

    def _read(self, mlp: MlpSpec) -> Iterator[ExpertWeights[Tensor]]:
        for chosen in mlp.groups(_GROUP_BYTES[self.device.type]):
            group = self.model.stored(mlp).load(self.model.folder, chosen, self.device)
            yield from (single(group, index) for index in range(len(chosen)))
