"""Weight updates for reinforcement learning: from a trainer's tensors to an engine's."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeconv import schema
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import load_recipe
from moeconv.conversion.sync.finite import FiniteCheck
from moeconv.conversion.sync.inputs import Rename, Weights, renamer, whole_tensors
from moeconv.conversion.sync.rescaling import LayerRescaling
from moeconv.conversion.sync.targets import (
    Targets,
    planned_targets,
    require_sendable,
    served_targets,
    why_powers_of_two,
)
from moeconv.conversion.sync.update import Routes, Update
from moeconv.errors import MoeconvError, listing
from moeconv.kernels.choice import packing_choice, parse_arch
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.packed_model import open_any
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import ENGINES
from moeconv.models.model import Model
from moeconv.models.rescaling import Rescaling
from moeconv.numerics.devices import choose_device, explained
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS, ROUNDINGS
from moeconv.storage.output import REPORT

InputScales = Mapping[str, tuple[float, float]]


class WeightSync:
    """Quantizes each update as `moeconv quantize` would. It reads none of `model`'s weights.

    Give the quantized or packed checkpoint that the engine serves, and updates take its form. Or give the
    unquantized one with a `format` or a `recipe`. With a `kernel`, routed experts come packed for it.

    `rename` turns the trainer's names into the checkpoint's. It is a function, or replacements such as
    `{"module.": "", "_orig_mod.": ""}`. Pass `rescale=False` if calibration rescaled the served checkpoint and the
    trainer's weights have that rescaling already. The other arguments are flags of `moeconv quantize`.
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
        rename: Rename | None = None,
        rescale: bool = True,
    ) -> None:
        self._rename = renamer(rename)
        self._unfinished: FiniteCheck | None = None  # of an update that was not read to its end
        for option, value in (("power_of_two_scales", power_of_two_scales), ("rescale", rescale)):
            if value not in (None, True, False):
                raise MoeconvError(f"{option} is {value!r}. Pass True or False.")
        source, packed = open_any(model, revision, family)
        is_served = not (format or recipe) and bool(source.formats or packed or kernel)
        if is_served:
            _check_served_options(source, dialect, engine)
            targets = served_targets(source)
            targets.mlps.update(packed.layers if packed else {})
            rounding = _usable_rounding(rounding)
            power_of_two = _served_power_of_two(source, targets, power_of_two_scales)
        else:
            settings = load_recipe(
                recipe,
                format=format,
                dialect=dialect,
                engine=engine,
                rounding=rounding,
                power_of_two_scales=power_of_two_scales,
            )
            rounding = _usable_rounding(settings.rounding)
            plan = plan_quantization(source, settings)
            targets, power_of_two = planned_targets(plan), plan.power_of_two
        if kernel:
            _pack_experts(source, targets, kernel, arch)
        elif arch:
            _no_effect(f"arch=sm{parse_arch(arch)}", "no kernel is given to pack for")
        if packed and family:
            _no_effect("family", "a packed checkpoint records its own")
        if rounding == "search" and not any(fmt.search for fmt in targets.formats):
            _no_effect("rounding=search", "only the 4-bit formats search for their scales")
        if power_of_two_scales and not any(fmt.coding.scale_type == "f32" for fmt in targets.formats):
            _no_effect("power_of_two_scales", "no weight has float32 block scales")
        require_sendable(targets)

        if is_served and rounding is None and _recorded_recipe(source).get("rounding") == "absmax":
            rounding = "absmax"
        rescalings = _rescalings(source) if is_served and rescale and source.formats else {}
        self._routes = Routes(source, targets, rounding, power_of_two, rescalings)

    def __call__(
        self, weights: Weights, *, input_scales: InputScales | None = None, out: Mapping[str, Tensor] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield one update, which does its work only as it is iterated. Tensors that are not quantized pass through.

        `weights` is a mapping, or pairs of a name and a tensor. DTensors are gathered, so all ranks must iterate.
        `input_scales` gives, by experts' module, the scales of FC1's input and FC2's. Other layers yield none.
        A tensor whose name is in `out` is written into that buffer, and the buffer is yielded.

        A NaN or an infinity raises `MoeconvError`. On a CPU that happens before its tensor is yielded or written.
        On a GPU it happens after the last tensor, so serve nothing until the iteration has ended.
        """
        update = Update(self._routes, self._checked_input_scales(input_scales or {}), out or {})
        iterator = self._run(update, weights)
        if out:
            weakref.finalize(iterator, _warn_if_never_run, update)
        return iterator

    def update(
        self, weights: Weights, out: Mapping[str, Tensor], *, input_scales: InputScales | None = None
    ) -> list[str]:
        """Write one whole update into the buffers `out`, and return the names that were written.

        The arguments are those of a call. Every tensor needs a buffer here, since it would otherwise be lost.
        """
        written = []
        for name, _ in self(weights, input_scales=input_scales, out=out):
            if name not in out:
                raise MoeconvError(
                    f"out has no buffer for {name}, so the update stopped there. Add one, or leave that weight out."
                )
            written.append(name)
        return written

    def _run(self, update: Update, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        update.started = True
        earlier, self._unfinished = self._unfinished, None
        if earlier:
            earlier.finish("the previous, unfinished update")
        self._unfinished = update.check
        yield from update.run(whole_tensors(weights, self._rename))
        self._unfinished = None
        update.check.finish()
        update.require_whole()
        if update.unsent_input_scales:
            _no_effect(f"input_scales for {listing(update.unsent_input_scales)}", "the update had no weight of theirs")

    def _checked_input_scales(self, input_scales: InputScales) -> dict[str, tuple[float, float]]:
        targets = self._routes.spec
        if unknown := set(input_scales) - set(targets):
            raise MoeconvError(f"input_scales names {listing(sorted(unknown))}. Use {listing(targets, 1)}.")
        checked, limits = {}, torch.finfo(torch.float32)
        for module, scales in input_scales.items():
            problem = f"input_scales gives {module} {scales!r:.60}. Give two positive, finite numbers."
            try:
                first, down = map(float, scales)
            except (TypeError, ValueError) as error:
                raise MoeconvError(problem) from error
            if not all(limits.tiny <= scale <= limits.max for scale in (first, down)):
                raise MoeconvError(problem)
            if not isinstance(targets[module], PackedMlp) and not targets[module].has_input_scales:
                _no_effect(f"input_scales for {module}", "these experts store none")
            checked[module] = first, down
        return checked


def _usable_rounding(rounding: str | None) -> str | None:
    if rounding is None:
        return None
    name = schema.choose(str(rounding), ROUNDINGS, "The rounding")
    if name in CALIBRATED_ROUNDINGS:
        raise MoeconvError(f"The rounding {name} needs text, which an update has none of. Use search.")
    return name


def _check_served_options(served: Model, dialect: str | None, engine: str | None) -> None:
    if dialect is not None:
        name = schema.choose(str(dialect), DIALECTS, "The dialect")
        if served.quantization is None:
            _no_effect(f"dialect={name}", "nothing is quantized")
        elif name != served.quantization.dialect.name:
            raise MoeconvError(
                f"{served.checkpoint.files.label} is in the dialect {served.quantization.dialect.name}, and updates "
                f"take its form. Leave out dialect={name}, or give a format too."
            )
    if engine is not None:
        name = schema.choose(str(engine), ENGINES, "The engine")
        _no_effect(f"engine={name}", "updates take the served checkpoint's form")


def _served_power_of_two(served: Model, targets: Targets, requested: bool | None) -> bool:
    if reason := why_powers_of_two(served, targets):
        if requested is not None and not requested:
            raise MoeconvError(
                f"{served.checkpoint.files.label} needs power-of-two scales, because {reason}. "
                "Leave out power_of_two_scales=False."
            )
        return True
    if requested is None:
        return _recorded_recipe(served).get("power_of_two_scales") is True
    return requested


def _recorded_recipe(served: Model) -> dict[str, Any]:
    files = served.checkpoint.files
    recipe = files.read_json(REPORT).get("recipe") if REPORT in files.sizes else None
    return recipe if isinstance(recipe, dict) else {}


def _pack_experts(source: Model, targets: Targets, kernel: str, arch: str | None) -> None:
    choice = packing_choice(kernel, arch, choose_device(None))
    for _, mlp in source.routed:
        target = targets.mlps.get(mlp.module) or source.stored(mlp)
        canonical = target.canonical if isinstance(target, PackedMlp) else target
        chosen = choice.fitting(canonical.format, source.activation, canonical.has_biases)[0]
        targets.mlps[mlp.module] = PackedMlp(canonical, chosen)


def _rescalings(served: Model) -> dict[str, LayerRescaling]:
    record = Rescaling(served.checkpoint.files)
    rescalings = {}
    for _, mlp in served.routed:
        if (steps := record.steps(mlp)) is not None:
            rescalings[mlp.module] = LayerRescaling(steps, served.activation.gated)
    return rescalings


def _no_effect(option: str, reason: str) -> None:
    warnings.warn(f"WeightSync: {option} has no effect, because {reason}.", stacklevel=2)


def _warn_if_never_run(update: Update) -> None:
    if not update.started:
        message = "WeightSync: nothing was written, because sync(..., out=...) was never iterated. Call sync.update()."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
