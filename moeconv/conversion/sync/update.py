"""One update: sends each of a trainer's tensors to its assembly, and what comes back to the engine's buffers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.conversion.sync.arrivals import Orienter, Slot
from moeconv.conversion.sync.assembly import ExpertsAssembly, LinearsAssembly
from moeconv.conversion.sync.finite import FiniteCheck, is_wide_float
from moeconv.conversion.sync.options import warn_of_no_effect
from moeconv.conversion.sync.outputs import NamedTensor
from moeconv.conversion.sync.routes import LinearsRoute, Routes
from moeconv.errors import MoeconvError, listing


@dataclass(frozen=True)
class InputScales:
    fc1: float  # of gate's and up's input
    fc2: float  # of down's input


def checked_input_scales(input_scales: Mapping[str, tuple[float, float]], routes: Routes) -> dict[str, InputScales]:
    """Validate the input scales that a caller gave, by experts' module."""
    if unknown := set(input_scales) - set(routes.mlps):
        raise MoeconvError(f"input_scales names {listing(sorted(unknown))}. Use {listing(routes.mlps, 1)}.")
    limits = torch.finfo(torch.float32)
    checked = {}
    for module, scales in input_scales.items():
        problem = f"input_scales gives {module} {scales!r:.60}. Give two positive, finite numbers."
        try:
            fc1, fc2 = map(float, scales)
        except (TypeError, ValueError) as error:
            raise MoeconvError(problem) from error
        if not all(limits.tiny <= scale <= limits.max for scale in (fc1, fc2)):
            raise MoeconvError(problem)
        target = routes.mlps[module].target
        if target.packing is None and not target.canonical.has_input_scales:
            warn_of_no_effect(f"input_scales for {module}", "these experts store none")
        checked[module] = InputScales(fc1, fc2)
    return checked


class Update:
    """After the last `add`, the caller finishes with `check.finish` and `require_all_partners`."""

    def __init__(
        self, routes: Routes, input_scales: dict[str, InputScales], buffers: Mapping[str, Tensor], check: FiniteCheck
    ) -> None:
        self.check = check
        self.started = False
        self.unsent_input_scales = input_scales  # by module; a layer's go out with its first weight
        self._routes = routes
        self._buffers = buffers
        self._orienter = Orienter(routes.family)
        self._experts: dict[str, ExpertsAssembly] = {}  # by module
        self._linears: dict[str, LinearsAssembly] = {}  # by the name of the first of the fused linears

    def add(self, name: str, tensor: Tensor) -> Iterable[NamedTensor]:
        """Take one of the trainer's tensors, and give those of the engine's that it completes."""
        results: Iterable[NamedTensor]
        if name in self._routes.slots:
            results = self._add_expert(name, self._routes.slots[name], tensor)
        elif name in self._routes.linears:
            results = self._add_linear(name, self._routes.linears[name], tensor)
        else:
            self._routes.require_may_pass_through(name)
            results = [(name, self._pass_through(name, tensor))]
        if not self._buffers:
            return results
        return ((engine_name, self._write(engine_name, result)) for engine_name, result in results)

    def require_all_partners(self) -> None:
        """Raise if a tensor is still held back, waiting for another."""
        waiting = self._orienter.waiting_names()
        for experts in self._experts.values():
            waiting += experts.waiting_names()
        for linears in self._linears.values():
            waiting += linears.waiting_names()
        if waiting:
            raise MoeconvError(
                f"The update ended without the partners of {listing(waiting)}, so these were not sent. "
                "Send an expert's gate with its up, and whole layers for stacked or packed output."
            )

    def _add_expert(self, name: str, slot: Slot, tensor: Tensor) -> Iterator[NamedTensor]:
        route = self._routes.mlps[slot.module]
        if slot.module not in self._experts:
            self._experts[slot.module] = ExpertsAssembly(route, self.check)
        assembly = self._experts[slot.module]

        for arrival in self._orienter.arrivals(name, slot, tensor, route.target.canonical.spec):
            if not slot.is_bias:
                yield from assembly.add(arrival)
            elif route.target.packing:
                self.check.scan(name, tensor)
                yield from assembly.pack_biases(route.target.packing, arrival)
            else:
                yield name, self._pass_through(name, tensor)

        if slot.module in self.unsent_input_scales:
            scales = self.unsent_input_scales.pop(slot.module)
            yield from assembly.input_scales(scales.fc1, scales.fc2, tensor.device)

    def _add_linear(self, name: str, route: LinearsRoute, tensor: Tensor) -> Iterator[NamedTensor]:
        first_name = next(iter(route.weights))
        if first_name not in self._linears:
            self._linears[first_name] = LinearsAssembly(route, self.check)
        return self._linears[first_name].add(name, tensor)

    def _pass_through(self, name: str, tensor: Tensor) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is not None and is_wide_float(buffer) and is_wide_float(tensor):
            tensor = tensor.to(buffer.dtype)  # trainers keep FP32 weights for an engine's BF16 ones
        self.check.scan(name, tensor)
        return tensor

    def _write(self, name: str, tensor: Tensor) -> Tensor:
        """Copy the tensor into its buffer and return that, or return the tensor if it has none."""
        buffer = self._buffers.get(name)
        if buffer is None:
            return tensor
        if buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            raise MoeconvError(
                f"The buffer for {name} is {buffer.dtype} {list(buffer.shape)}. "
                f"It must be {tensor.dtype} {list(tensor.shape)}."
            )
        buffer.detach().copy_(tensor)
        return buffer
