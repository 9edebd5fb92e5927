"""Weight updates for reinforcement learning: from a trainer's tensors to an engine's."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from moeconv.dialects.stored import StoredWeight
from moeconv.errors import MoeconvError, listing
from moeconv.jobs.job import explained
from moeconv.jobs.packing import packing_choice
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS
from moeconv.pipeline.quantizer import choose_device
from moeconv.plan.quantization import plan_quantization
from moeconv.plan.selection import list_units
from moeconv.plan.work import Experts, Linears
from moeconv.recipe import load_recipe
from moeconv.storage.output import REPORT
from moeconv.sync.arrivals import Orienter, Slot, slots_of
from moeconv.sync.assembly import Assembly, ExpertsAssembly, LinearsAssembly
from moeconv.weights.mlps import StoredMlps
from moeconv.weights.model import Model
from moeconv.weights.packed import PackedMlps
from moeconv.weights.packed_model import open_any

Targets = tuple[dict[str, Any], list[tuple[StoredWeight, ...]]]  # MLPs by module, and fused sets of linears


class WeightSync:
    """Quantizes each update as `moeconv quantize` would. It reads only `model`'s config and headers.

    Give the quantized or packed checkpoint that the engine serves, and updates take its form. Or give the
    unquantized one with a `format` or a `recipe`. With a `kernel`, routed experts come packed for it.
    """

    @explained()
    def __init__(
        self,
        model: str | Path,
        *,
        format: str | None = None,
        recipe: str | Path | None = None,
        dialect: str | None = None,
        engine: str | None = None,
        rounding: str | None = None,
        power_of_two_scales: bool | None = None,
        kernel: str | None = None,
        arch: str | None = None,
        revision: str | None = None,
        family: str | Path | None = None,
    ) -> None:
        source, packed = open_any(model, revision, family)
        checkpoint = source.checkpoint
        flags: dict[str, Any] = {
            "dialect": dialect,
            "engine": engine,
            "rounding": rounding,
            "power_of_two_scales": power_of_two_scales,
        }
        if format or recipe or not (source.formats or packed or kernel):
            settings = load_recipe(recipe, format=format, **flags)
            if settings.rounding in CALIBRATED_ROUNDINGS:
                raise MoeconvError(
                    f"The rounding {settings.rounding} needs text, which an update has none of. Use search."
                )
            self._rounding = settings.rounding, settings.power_of_two_scales
            self._targets, linears = _planned(plan_quantization(source, settings).works)
        else:
            made = checkpoint.files.read_json(REPORT).get("recipe") if REPORT in checkpoint.files.sizes else None
            given = (made if isinstance(made, dict) else {}) | {
                key: flags[key] for key in flags if flags[key] is not None
            }
            self._rounding = given.get("rounding"), bool(given.get("power_of_two_scales"))
            self._targets, linears = _as_stored(source)
            self._targets |= packed.layers if packed else {}
        if kernel:
            choice = packing_choice(kernel, arch, choose_device(None))
            for _, mlps in source.routed:
                target = self._targets.get(mlps.module) or source.stored(mlps)
                canonical = target.canonical if isinstance(target, PackedMlps) else target
                chosen = choice.fitting(canonical.format, source.activation, canonical.has_biases)[0]
                self._targets[mlps.module] = PackedMlps(canonical, chosen)

        self._family = source.family
        self._linears = {weight.name: together for together in linears for weight in together}
        self._slots: dict[str, Slot] = {}
        self._untouched: set[str] = set()
        for layer in source.layers:
            for mlps in layer.mlps:
                slots = slots_of(source.family, layer, mlps)
                (self._slots if mlps.module in self._targets else self._untouched).update(slots)

    def __call__(
        self,
        weights: Iterable[tuple[str, Tensor]],
        *,
        input_scales: Mapping[str, tuple[float, float]] | None = None,
        out: Mapping[str, Tensor] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield one update. Tensors that are not quantized pass through.

        `input_scales` gives, by experts' module, the scales of FC1's input and FC2's. Other layers yield none.
        A tensor whose name is in `out` is written into that buffer, and the buffer is yielded.
        """
        if unknown := set(input_scales or ()) - set(self._targets):
            raise MoeconvError(f"input_scales names {listing(sorted(unknown))}. Use {listing(self._targets, 1)}.")
        for name, tensor in self._update(weights, dict(input_scales or {})):
            buffer = out.get(name) if out else None
            if buffer is not None and (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                raise MoeconvError(
                    f"The buffer for {name} is {buffer.dtype} {list(buffer.shape)}. "
                    f"It must be {tensor.dtype} {list(tensor.shape)}."
                )
            if buffer is not None:
                buffer.detach().copy_(tensor)
            yield name, tensor if buffer is None else buffer

    def _update(
        self, weights: Iterable[tuple[str, Tensor]], input_scales: dict[str, tuple[float, float]]
    ) -> Iterator[tuple[str, Tensor]]:
        orienter, assemblies = Orienter(self._family), dict[str, Any]()
        for name, given in weights:
            tensor = given.detach()
            if slot := self._slots.get(name):
                target = self._targets[slot.module]
                if slot.module not in assemblies:
                    assemblies[slot.module] = ExpertsAssembly(target, *self._rounding)
                assembly = assemblies[slot.module]
                if slot.bias and not isinstance(target, PackedMlps):
                    yield name, tensor
                for arrival in orienter.arrivals(name, slot, tensor, target.mlps):
                    yield from assembly.add_biases(arrival) if slot.bias else assembly.add(arrival)
                if slot.module in input_scales:
                    yield from assembly.input_scales(input_scales.pop(slot.module), tensor.device)
            elif together := self._linears.get(name):
                yield from assemblies.setdefault(together[0].name, LinearsAssembly(together, *self._rounding)).add(
                    name, tensor
                )
            elif ".experts." in name and name not in self._untouched:
                # Passing it on would put BF16 values into the engine's quantized buffers.
                raise MoeconvError(
                    f"{name} is no expert tensor of this model. Use names such as {next(iter(self._slots))}."
                )
            else:
                yield name, tensor
        waiting: list[Assembly] = list(assemblies.values())
        if alone := [name for name, _, _ in orienter.waiting.values()] + [
            n for each in waiting for n in each.unpaired()
        ]:
            raise MoeconvError(
                f"The update ended without the partners of {listing(alone)}, so these were not sent. "
                "Send an expert's gate with its up, and whole layers for stacked or packed output."
            )


def _planned(works: Iterable[object]) -> Targets:
    works = list(works)
    mlps = {work.source.mlps.module: work.target for work in works if isinstance(work, Experts) and work.target.format}
    return mlps, [work.targets for work in works if isinstance(work, Linears) and work.targets[0].format]


def _as_stored(model: Model) -> Targets:
    mlps: dict[str, StoredMlps] = {}
    rest = {name: weight for name, weight in model.weights.items() if weight.spelling}
    linears = []
    for unit in list_units(model):
        if (weights := tuple(rest.pop(name) for name in unit.weights if name in rest)) and unit.mlps:
            mlps[unit.mlps.module] = model.stored(unit.mlps)
        elif weights:
            linears.append(weights)
    return mlps, linears + [(weight,) for weight in rest.values()]
