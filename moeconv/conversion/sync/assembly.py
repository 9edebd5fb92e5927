"""Collects what must be quantized, or sent, together. One of these serves one layer for one update."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeconv.conversion.sync.arrivals import Arrival, require_shape
from moeconv.conversion.sync.encoding import Encoding
from moeconv.conversion.sync.finite import FiniteCheck
from moeconv.errors import MoeconvError
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.packing import MATRICES
from moeconv.models import stacking
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Stacking
from moeconv.models.matrices import stored_part
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.tensor import Matrices, dequantize

Named = Iterator[tuple[str, Tensor]]


@dataclass
class _Partners:
    """Stacks that are quantized together, and the trainer's name for each."""

    stacks: dict[str, Tensor] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


class Assembly:
    def __init__(self, encoding: Encoding | None, check: FiniteCheck) -> None:
        self._encoding, self._check = encoding, check  # without an encoding, experts are packed in BF16
        self._held: dict[int, _Partners] = {}  # by expert

    def quantize(self, arrival: Arrival, partners: list[str]) -> Mapping[str, Matrices]:
        """Stacks that share a global scale wait for each other. The result is empty while they do."""
        if self._encoding is None:
            # Copies, because the trainer may reuse its buffer before the layer is whole.
            copies = {key: stack.to(torch.bfloat16, copy=True) for key, stack in arrival.stacks.items()}
            for stack in copies.values():
                self._check.scan(arrival.name, stack)
            return copies
        if not self._encoding.format.coding.global_scale or not set(arrival.stacks) < set(partners):
            return self._encoding.quantize(arrival.stacks, dict.fromkeys(arrival.stacks, arrival.name), self._check)
        held = self._held.pop(arrival.first, _Partners())
        if arrival.name in held.names.values():
            raise MoeconvError(f"{arrival.name} came twice in one update. Send each tensor once.")
        held.names |= dict.fromkeys(arrival.stacks, arrival.name)
        if len(held.names) == len(partners):
            return self._encoding.quantize(held.stacks | arrival.stacks, held.names, self._check)
        held.stacks |= {key: stack.clone() for key, stack in arrival.stacks.items()}
        self._held[arrival.first] = held
        return {}

    def unpaired(self) -> list[str]:
        return [name for held in self._held.values() for name in held.names.values()]


class LinearsAssembly(Assembly):
    def __init__(self, targets: tuple[StoredWeight, ...], encoding: Encoding, check: FiniteCheck) -> None:
        super().__init__(encoding, check)
        self._targets = {weight.name: weight for weight in targets}

    def add(self, name: str, tensor: Tensor) -> Named:
        require_shape(name, tensor, [self._targets[name].shape])
        for key, quantized in self.quantize(Arrival(name, 0, {name: tensor[None]}), list(self._targets)).items():
            yield from _canonical([self._targets[key]], quantized)


class ExpertsAssembly(Assembly):
    """Per-expert output leaves at once. Stacked output waits until FC1, or FC2, has all its experts."""

    def __init__(self, target: StoredMlp | PackedMlp, encoding: Encoding | None, check: FiniteCheck) -> None:
        super().__init__(encoding, check)
        self._packed = target if isinstance(target, PackedMlp) else None
        self._canonical = target.canonical if isinstance(target, PackedMlp) else target
        self._mlps = target.spec
        self._parts: dict[str, dict[int, Matrices]] = {name: {} for name in target.spec.projections}

    def add(self, arrival: Arrival) -> Named:
        first_matrix = [name for name in self._mlps.projections if name != "down"]
        if not (stacks := self.quantize(arrival, first_matrix)):
            return
        for projection, quantized in stacks.items():
            if self._packed or self._mlps.stacked:
                self._parts[projection][arrival.first] = quantized
            else:
                chosen = range(arrival.first, arrival.first + quantized.shape[0])
                yield from _canonical(self._canonical.of(projection, chosen), quantized)
        names = ["down"] if "down" in stacks else first_matrix
        if all(self._has_all(name) for name in names):
            yield from self._stacked("fc2" if "down" in stacks else "fc1", {name: self._take(name) for name in names})

    def add_biases(self, arrival: Arrival) -> Named:
        if self._packed:
            packed = self._packed.packing.pack_biases("fc2" if "down" in arrival.stacks else "fc1", arrival.stacks)
            yield from ((f"{self._mlps.module}.{key}", bias) for key, bias in packed.items())

    def input_scales(self, scales: tuple[float, float], device: torch.device) -> Named:
        for matrix, scale in zip(MATRICES, scales, strict=True):
            values = torch.full((self._mlps.count,), scale, dtype=torch.float32, device=device)
            if self._packed:
                yield f"{self._mlps.module}.{matrix}_input_scale", values
                continue
            for stack in self._canonical.stacks:
                if (stack == "down") == (matrix == "fc2") and self._canonical.has_input_scales:
                    weights = self._canonical.of(stack)
                    # Stacked experts may have one input scale for all.
                    count = len(weights) * math.prod(weights[0].parts["input_scale"].shape)
                    yield from _deal(weights, "input_scale", values[:count])

    def unpaired(self) -> list[str]:
        incomplete = [name for name, parts in self._parts.items() if parts]
        return super().unpaired() + [self._mlps.modules(name)[min(self._parts[name])] for name in incomplete]

    def _has_all(self, projection: str) -> bool:
        parts = self._parts[projection]
        return len(parts) == self._mlps.count or (0 in parts and parts[0].shape[0] == self._mlps.count)

    def _take(self, projection: str) -> Matrices:
        parts, self._parts[projection] = self._parts[projection], {}
        return stacking.concatenate([parts[expert] for expert in sorted(parts)])

    def _stacked(self, matrix: str, stacks: dict[str, Matrices]) -> Named:
        if self._packed:
            packed = self._packed.packing.pack_weights(matrix, stacks)
            yield from ((f"{self._mlps.module}.{key}", tensor) for key, tensor in packed.items())
            return
        name = "down" if matrix == "fc2" else "up"
        whole = stacking.join(self._canonical.family.stacked or Stacking(), stacks.get("gate"), stacks[name])
        yield from _canonical(self._canonical.of(name), stacking.transpose(whole) if self._mlps.transposed else whole)


def _canonical(weights: list[StoredWeight], matrices: Matrices) -> Named:
    for part in weights[0].parts:
        if part != "input_scale":
            yield from _deal(weights, part, dequantize(matrices) if part == "values" else getattr(matrices, part))


def _deal(weights: list[StoredWeight], part: str, stack: Tensor) -> Named:
    tensors = stored_part(weights[0], part, stack).reshape(len(weights), *weights[0].parts[part].shape)
    return zip((weight.parts[part].name for weight in weights), tensors.unbind(), strict=True)
