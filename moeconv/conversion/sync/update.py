"""One update: sends each of a trainer's tensors to its assembly, and what comes back to the engine's buffers."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from moeconv.conversion.sync.arrivals import Orienter, Slot, slots_of
from moeconv.conversion.sync.assembly import ExpertsAssembly, LinearsAssembly, Named
from moeconv.conversion.sync.encoding import Encoding
from moeconv.conversion.sync.finite import FiniteCheck, is_wide_float
from moeconv.conversion.sync.inputs import wrapped_name
from moeconv.conversion.sync.rescaling import LayerRescaling
from moeconv.conversion.sync.targets import Targets, weights_of
from moeconv.errors import MoeconvError, listing
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.model import Model


class Routes:
    """What becomes of each name. It is worked out once, for all updates."""

    def __init__(
        self,
        model: Model,
        targets: Targets,
        rounding: str | None,
        power_of_two: bool,
        rescalings: Mapping[str, LayerRescaling],
    ) -> None:
        self.family, self.spec, self.rescalings = model.family, targets.mlps, rescalings
        self.linears = {weight.name: weights for weights in targets.linears for weight in weights}
        self.encodings: dict[str, Encoding] = {}  # by an MLP's module, or by the first of some fused linears
        for weights in targets.linears:
            self.encodings[weights[0].name] = Encoding.of(list(weights), rounding, power_of_two)
        for module, target in targets.mlps.items():
            if target.format:
                canonical = target.canonical if isinstance(target, PackedMlp) else target
                self.encodings[module] = Encoding.of(weights_of(canonical), rounding, power_of_two)

        self.slots: dict[str, Slot] = {}
        self._known = set(model.weights)
        for layer in model.layers:
            for mlp in layer.mlps:
                slots = slots_of(model.family, layer, mlp)
                self._known.update(slots)
                if mlp.module in targets.mlps:
                    self.slots.update(slots)
        self._quantized = self.slots.keys() | self.linears.keys()

    def require_unquantized(self, name: str) -> None:
        """Passing on a quantized weight under a wrong name would put BF16 values into the engine's codes."""
        if name in self._known:
            return
        meant = wrapped_name(name, self._quantized)
        if meant or ".experts." in name:
            example = meant or min(known for known in self._known if ".experts." in known)
            raise MoeconvError(
                f"{name} is no {'expert tensor' if '.experts.' in name else 'tensor'} of this model. "
                f'Use names such as {example}. WeightSync(..., rename={{"module.": ""}}) removes a wrapper\'s prefix.'
            )


class Update:
    def __init__(
        self, routes: Routes, input_scales: Mapping[str, tuple[float, float]], out: Mapping[str, Tensor]
    ) -> None:
        self.check = FiniteCheck()
        self.started = False
        self.unsent_input_scales = dict(input_scales)
        self._routes, self._out = routes, out
        self._orienter = Orienter(routes.family)
        self._experts: dict[str, ExpertsAssembly] = {}
        self._linears: dict[str, LinearsAssembly] = {}

    def run(self, weights: Iterable[tuple[str, Tensor]]) -> Named:
        """Yield the engine's tensors. The caller finishes with `check.finish` and `require_whole`."""
        for name, tensor in weights:
            if slot := self._routes.slots.get(name):
                results = self._add_expert(name, slot, tensor)
            elif partners := self._routes.linears.get(name):
                results = self._add_linear(name, partners, tensor)
            else:
                self._routes.require_unquantized(name)
                results = self._pass_through(name, tensor)
            if self._out:
                results = ((key, self._write(key, value)) for key, value in results)
            yield from results

    def require_whole(self) -> None:
        alone = [name for name, _, _ in self._orienter.waiting.values()]
        for assembly in (*self._experts.values(), *self._linears.values()):
            alone += assembly.unpaired()
        if alone:
            raise MoeconvError(
                f"The update ended without the partners of {listing(alone)}, so these were not sent. "
                "Send an expert's gate with its up, and whole layers for stacked or packed output."
            )

    def _add_expert(self, name: str, slot: Slot, tensor: Tensor) -> Named:
        target, rescaling = self._routes.spec[slot.module], self._routes.rescalings.get(slot.module)
        if slot.module not in self._experts:
            self._experts[slot.module] = ExpertsAssembly(target, self._routes.encodings.get(slot.module), self.check)
        assembly = self._experts[slot.module]
        for arrival in self._orienter.arrivals(name, slot, tensor, target.spec):
            if not slot.bias:
                yield from assembly.add(rescaling.apply(arrival) if rescaling else arrival)
            elif isinstance(target, PackedMlp):
                self.check.scan(name, tensor)
                yield from assembly.add_biases(arrival)
            else:
                yield from self._pass_through(name, tensor)
        if slot.module in self.unsent_input_scales:
            first, down = self.unsent_input_scales.pop(slot.module)
            growth = rescaling.input_growth if rescaling else 1.0
            yield from assembly.input_scales((first, down * growth), tensor.device)

    def _add_linear(self, name: str, partners: tuple[StoredWeight, ...], tensor: Tensor) -> Named:
        key = partners[0].name
        if key not in self._linears:
            self._linears[key] = LinearsAssembly(partners, self._routes.encodings[key], self.check)
        return self._linears[key].add(name, tensor)

    def _pass_through(self, name: str, tensor: Tensor) -> Named:
        buffer = self._out.get(name)
        if buffer is not None and is_wide_float(buffer) and is_wide_float(tensor):
            tensor = tensor.to(buffer.dtype)  # trainers keep FP32 weights for an engine's BF16 ones
        self.check.scan(name, tensor)
        yield name, tensor

    def _write(self, name: str, tensor: Tensor) -> Tensor:
        buffer = self._out.get(name)
        if buffer is None:
            return tensor
        if (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            raise MoeconvError(
                f"The buffer for {name} is {buffer.dtype} {list(buffer.shape)}. "
                f"It must be {tensor.dtype} {list(tensor.shape)}."
            )
        buffer.detach().copy_(tensor)
        return buffer
