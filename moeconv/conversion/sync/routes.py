"""Says what becomes of each name that a trainer may send. It is worked out once, for all updates."""

from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.conversion.sync.arrivals import Slot, slots_of
from moeconv.conversion.sync.encoding import Encoding
from moeconv.conversion.sync.inputs import unwrapped_name
from moeconv.conversion.sync.outputs import CanonicalOutput
from moeconv.conversion.sync.rescaling import LayerRescaling
from moeconv.conversion.sync.targets import MlpTarget, Targets
from moeconv.errors import MoeconvError
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.model import Model


@dataclass(frozen=True)
class MlpRoute:
    target: MlpTarget
    encoding: Encoding | None  # None if the experts are packed in BF16
    rescaling: LayerRescaling | None
    outputs: dict[str, CanonicalOutput]  # by the projections that are stored apart; empty if they are packed


@dataclass(frozen=True)
class LinearsRoute:
    """Linears that are quantized together, since an engine fuses them."""

    weights: dict[str, StoredWeight]  # by name
    encoding: Encoding


class Routes:
    def __init__(
        self,
        model: Model,
        targets: Targets,
        *,
        rounding: str | None,
        power_of_two: bool,
        rescalings: Mapping[str, LayerRescaling],
    ) -> None:
        self.family = model.family

        self.linears: dict[str, LinearsRoute] = {}  # by each weight's name
        for weights in targets.linears:
            encoding = Encoding.of(weights, rounding, power_of_two)
            if encoding:
                route = LinearsRoute({weight.name: weight for weight in weights}, encoding)
                self.linears.update(dict.fromkeys(route.weights, route))

        self.mlps: dict[str, MlpRoute] = {}  # by module
        for module, target in targets.mlps.items():
            outputs = {}
            if target.packing is None:
                outputs = {stack: CanonicalOutput(target.canonical.of(stack)) for stack in target.canonical.stacks}
            encoding = Encoding.of(target.weights(), rounding, power_of_two)
            self.mlps[module] = MlpRoute(target, encoding, rescalings.get(module), outputs)

        self.slots: dict[str, Slot] = {}  # by each name under which a trainer may hold a weight of `mlps`
        self._known_names = set(model.weights)
        for layer in model.layers:
            for spec in layer.mlps:
                slots = slots_of(model.family, layer, spec)
                self._known_names.update(slots)
                if spec.module in self.mlps:
                    self.slots.update(slots)
        self._quantized_names = self.slots.keys() | self.linears.keys()

    def require_may_pass_through(self, name: str) -> None:
        """Raise if an unknown name looks like a quantized weight's, whose BF16 values must not reach the engine."""
        if name in self._known_names:
            return
        example = unwrapped_name(name, self._quantized_names)
        if ".experts." in name:
            kind = "expert tensor"
            example = example or min(known for known in self._known_names if ".experts." in known)
        elif example:
            kind = "tensor"
        else:
            return
        raise MoeconvError(
            f"{name} is no {kind} of this model. Use names such as {example}. "
            'WeightSync(..., rename={"module.": ""}) removes a wrapper\'s prefix.'
        )
