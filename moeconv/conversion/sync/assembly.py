"""Collects what must be quantized together, or sent together. An assembly serves one layer for one update."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeconv.conversion.sync.arrivals import Arrival, require_shape
from moeconv.conversion.sync.encoding import Encoding
from moeconv.conversion.sync.finite import FiniteCheck
from moeconv.conversion.sync.outputs import CanonicalOutput, NamedTensor
from moeconv.conversion.sync.routes import LinearsRoute, MlpRoute
from moeconv.errors import MoeconvError
from moeconv.kernels.packing import Packing
from moeconv.models import stacking
from moeconv.numerics.tensor import Matrices


@dataclass
class _HeldStacks:
    """Both tables have the keys of `Arrival.stacks`."""

    stacks: dict[str, Tensor] = field(default_factory=dict)
    trainer_names: dict[str, str] = field(default_factory=dict)


class _PartnerQuantizer:
    """Quantizes arrivals. Where the stacks of `partners` share a global scale, they wait for each other."""

    def __init__(self, encoding: Encoding | None, partners: Collection[str], check: FiniteCheck) -> None:
        self._encoding = encoding
        self._partners = set(partners)
        self._check = check
        self._held: dict[int, _HeldStacks] = {}  # by expert

    def quantize(self, arrival: Arrival) -> Mapping[str, Matrices]:
        """Return the stacks that are ready, which are none while a partner is missing."""
        if self._encoding is None:
            return self._copy_as_bf16(arrival)
        trainer_names = dict.fromkeys(arrival.stacks, arrival.name)
        lacks_partners = arrival.stacks.keys() < self._partners
        if not (self._encoding.format.coding.global_scale and lacks_partners):
            return self._encoding.quantize(arrival.stacks, trainer_names, self._check)

        held = self._held.pop(arrival.first_expert, _HeldStacks())
        if arrival.name in held.trainer_names.values():
            raise MoeconvError(f"{arrival.name} came twice in one update. Send each tensor once.")
        held.trainer_names |= trainer_names
        if len(held.trainer_names) == len(self._partners):
            return self._encoding.quantize(held.stacks | arrival.stacks, held.trainer_names, self._check)
        # These are copies, because the trainer may reuse its buffer before the partner comes.
        held.stacks |= {key: stack.clone() for key, stack in arrival.stacks.items()}
        self._held[arrival.first_expert] = held
        return {}

    def waiting_names(self) -> list[str]:
        return [name for held in self._held.values() for name in held.trainer_names.values()]

    def _copy_as_bf16(self, arrival: Arrival) -> dict[str, Tensor]:
        """Copy, because the trainer may reuse its buffer before the layer is whole."""
        copies = {key: stack.to(torch.bfloat16, copy=True) for key, stack in arrival.stacks.items()}
        for stack in copies.values():
            self._check.scan(arrival.name, stack)
        return copies


class LinearsAssembly:
    def __init__(self, route: LinearsRoute, check: FiniteCheck) -> None:
        self._weights = route.weights
        self._quantizer = _PartnerQuantizer(route.encoding, route.weights.keys(), check)

    def add(self, name: str, tensor: Tensor) -> Iterator[NamedTensor]:
        require_shape(name, tensor, [self._weights[name].shape])
        arrival = Arrival(name, first_expert=0, stacks={name: tensor[None]})
        for ready_name, quantized in self._quantizer.quantize(arrival).items():
            yield from CanonicalOutput([self._weights[ready_name]]).tensors(quantized)

    def waiting_names(self) -> list[str]:
        return self._quantizer.waiting_names()


class ExpertsAssembly:
    """Per-expert output leaves at once. Stacked or packed output waits until FC1, or FC2, has all its experts."""

    def __init__(self, route: MlpRoute, check: FiniteCheck) -> None:
        self._route = route
        self._canonical = route.target.canonical
        self._packing = route.target.packing
        self._spec = self._canonical.spec
        self._fc1_projections = [name for name in self._spec.projections if name != "down"]
        self._quantizer = _PartnerQuantizer(route.encoding, self._fc1_projections, check)
        # The quantized stacks that wait for the rest of their layer, by projection and first expert.
        self._waiting: dict[str, dict[int, Matrices]] = {name: {} for name in self._spec.projections}

    def add(self, arrival: Arrival) -> Iterator[NamedTensor]:
        if self._route.rescaling:
            arrival = self._route.rescaling.apply(arrival)
        stacks = self._quantizer.quantize(arrival)
        if self._packing is None and not self._spec.stacked:
            for projection, stack in stacks.items():
                yield from self._route.outputs[projection].tensors(stack, arrival.first_expert, count=stack.shape[0])
            return

        for projection, stack in stacks.items():
            self._waiting[projection][arrival.first_expert] = stack
        matrix = _matrix_of(arrival)
        projections = ["down"] if matrix == "fc2" else self._fc1_projections
        if all(self._has_all_experts(projection) for projection in projections):
            yield from self._whole_matrix(matrix, {projection: self._take(projection) for projection in projections})

    def pack_biases(self, packing: Packing, arrival: Arrival) -> list[NamedTensor]:
        return self._in_module(packing.pack_biases(_matrix_of(arrival), arrival.stacks))

    def input_scales(self, fc1: float, fc2: float, device: torch.device) -> Iterator[NamedTensor]:
        if self._route.rescaling:
            fc2 *= self._route.rescaling.input_growth
        if self._packing:
            for matrix, scale in (("fc1", fc1), ("fc2", fc2)):
                values = torch.full((self._spec.count,), scale, dtype=torch.float32, device=device)
                yield f"{self._spec.module}.{matrix}_input_scale", values
        elif self._canonical.has_input_scales:
            for projection, output in self._route.outputs.items():
                yield from output.input_scales(fc2 if projection == "down" else fc1, device)

    def waiting_names(self) -> list[str]:
        names = self._quantizer.waiting_names()
        for projection, stacks in self._waiting.items():
            if stacks:
                names.append(self._spec.modules(projection)[min(stacks)])
        return names

    def _has_all_experts(self, projection: str) -> bool:
        """They come one by one, or all in one stack."""
        stacks = self._waiting[projection]
        if len(stacks) == self._spec.count:
            return True
        return 0 in stacks and stacks[0].shape[0] == self._spec.count

    def _take(self, projection: str) -> Matrices:
        stacks = self._waiting[projection]
        self._waiting[projection] = {}
        return stacking.concatenate([stacks[first_expert] for first_expert in sorted(stacks)])

    def _whole_matrix(self, matrix: str, stacks: dict[str, Matrices]) -> Iterator[NamedTensor]:
        if self._packing:
            yield from self._in_module(self._packing.pack_weights(matrix, stacks))
            return
        if self._spec.joins_gate_and_up and matrix != "fc2":
            stacks = {"up": stacking.join(self._spec.stacking, stacks["gate"], stacks["up"])}
        for projection, stack in stacks.items():
            if self._spec.is_transposed(projection):
                stack = stacking.transpose(stack)
            yield from self._route.outputs[projection].tensors(stack)

    def _in_module(self, packed: Mapping[str, Tensor]) -> list[NamedTensor]:
        return [(f"{self._spec.module}.{key}", tensor) for key, tensor in packed.items()]


def _matrix_of(arrival: Arrival) -> str:
    """Return a fused kernel's name for the matrix that the arrival belongs to."""
    return "fc2" if "down" in arrival.stacks else "fc1"
