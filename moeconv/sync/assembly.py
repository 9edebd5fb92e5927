"""Collects what must be quantized, or sent, together. One of these serves one layer for one update."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from moeconv.dialects.stored import StoredWeight
from moeconv.errors import MoeconvError
from moeconv.families import fusing
from moeconv.families.family import Fused
from moeconv.layouts.packing import MATRICES
from moeconv.numerics.backends import FASTEST
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import Matrices, dense
from moeconv.pipeline.quantizer import Quantizer
from moeconv.sync.arrivals import Arrival
from moeconv.weights.matrices import stored_part
from moeconv.weights.mlps import StoredMlps
from moeconv.weights.packed import PackedMlps

Named = Iterator[tuple[str, Tensor]]


class Assembly:
    def __init__(self, rounding: str | None, power_of_two: bool) -> None:
        self._rounding, self._power_of_two = rounding, power_of_two
        self._held: dict[int, tuple[list[str], dict[str, Tensor]]] = {}  # by expert: names given, and their values

    def quantize(self, stacks: dict[str, Tensor], fmt: Format | None) -> Mapping[str, Matrices]:
        if fmt is None:
            return {name: stack.bfloat16() for name, stack in stacks.items()}
        backend = FASTEST[next(iter(stacks.values())).device.type]
        return Quantizer(backend, self._rounding, self._power_of_two).quantize(stacks, stacks, fmt)

    def paired(self, arrival: Arrival, partners: list[str], fmt: Format | None) -> dict[str, Tensor]:
        """Stacks that share a global scale wait for each other. Empty while they do."""
        if not (fmt and fmt.coding.global_scale) or not set(arrival.stacks) < set(partners):
            return arrival.stacks
        names, stacks = self._held.pop(arrival.first, ([], {}))
        if arrival.name in names:
            raise MoeconvError(f"{arrival.name} came twice in one update. Send each tensor once.")
        if len(stacks) + 1 == len(partners):
            return stacks | arrival.stacks
        copies = {name: stack.clone() for name, stack in arrival.stacks.items()}  # the trainer may reuse its buffer
        self._held[arrival.first] = [*names, arrival.name], stacks | copies
        return {}

    def unpaired(self) -> list[str]:
        return [name for names, _ in self._held.values() for name in names]


class LinearsAssembly(Assembly):
    def __init__(self, targets: tuple[StoredWeight, ...], rounding: str | None, power_of_two: bool) -> None:
        super().__init__(rounding, power_of_two)
        self._targets = {weight.name: weight for weight in targets}

    def add(self, name: str, tensor: Tensor) -> Named:
        fmt = self._targets[name].format
        if tensor.shape != self._targets[name].shape:
            raise MoeconvError(
                f"{name} is {list(tensor.shape)}, not {list(self._targets[name].shape)}. Gather it whole."
            )
        if stacks := self.paired(Arrival(name, 0, {name: tensor[None]}), list(self._targets), fmt):
            for each, quantized in self.quantize(stacks, fmt).items():
                yield from _canonical([self._targets[each]], quantized)


class ExpertsAssembly(Assembly):
    """Per-expert output leaves at once. Stacked output waits until FC1, or FC2, has all its experts."""

    def __init__(self, target: StoredMlps | PackedMlps, rounding: str | None, power_of_two: bool) -> None:
        super().__init__(rounding, power_of_two)
        self._packed = target if isinstance(target, PackedMlps) else None
        self._canonical = target.canonical if isinstance(target, PackedMlps) else target
        self._mlps, self._format = target.mlps, target.format
        self._parts: dict[str, dict[int, Matrices]] = {name: {} for name in target.mlps.projections}

    def add(self, arrival: Arrival) -> Named:
        first_matrix = [name for name in self._mlps.projections if name != "down"]
        if not (stacks := self.paired(arrival, first_matrix, self._format)):
            return
        for projection, quantized in self.quantize(stacks, self._format).items():
            if self._packed or self._mlps.fused:
                self._parts[projection][arrival.first] = quantized if self._format else stacks[projection].clone()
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
                    yield from _deal(self._canonical.of(stack), "input_scale", values)

    def unpaired(self) -> list[str]:
        incomplete = [name for name, parts in self._parts.items() if parts]
        return super().unpaired() + [self._mlps.modules(name)[min(self._parts[name])] for name in incomplete]

    def _has_all(self, projection: str) -> bool:
        parts = self._parts[projection]
        return len(parts) == self._mlps.count or (0 in parts and parts[0].shape[0] == self._mlps.count)

    def _take(self, projection: str) -> Matrices:
        parts, self._parts[projection] = self._parts[projection], {}
        return fusing.concatenate([parts[expert] for expert in sorted(parts)])

    def _stacked(self, matrix: str, stacks: dict[str, Matrices]) -> Named:
        if self._packed:
            packed = self._packed.packing.pack_weights(matrix, stacks)
            yield from ((f"{self._mlps.module}.{key}", tensor) for key, tensor in packed.items())
            return
        name = "down" if matrix == "fc2" else "up"
        whole = fusing.join(self._canonical.family.fused or Fused(), stacks.get("gate"), stacks[name])
        yield from _canonical(self._canonical.of(name), fusing.transpose(whole) if self._mlps.transposed else whole)


def _canonical(weights: list[StoredWeight], matrices: Matrices) -> Named:
    for part in weights[0].parts:
        if part != "input_scale":
            yield from _deal(weights, part, dense(matrices) if part == "values" else getattr(matrices, part))


def _deal(weights: list[StoredWeight], part: str, stack: Tensor) -> Named:
    tensors = stored_part(weights[0], part, stack).reshape(len(weights), *weights[0].parts[part].shape)
    return zip((weight.parts[part].name for weight in weights), tensors.unbind(), strict=True)
