"""Decides once what every update will send, from a served checkpoint or from a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moeconv import schema
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import load_recipe
from moeconv.conversion.sync.options import SyncOptions, warn_of_no_effect
from moeconv.conversion.sync.rescaling import read_rescalings
from moeconv.conversion.sync.routes import Routes
from moeconv.conversion.sync.targets import (
    MlpTarget,
    Targets,
    planned_targets,
    require_sendable,
    served_targets,
    why_powers_of_two,
)
from moeconv.engines.registry import SERVING_ENGINES
from moeconv.errors import MoeconvError
from moeconv.kernels.archs import parse_arch
from moeconv.kernels.choice import packing_choice
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.models.dialects.registry import WRITTEN_DIALECTS
from moeconv.models.model import Model
from moeconv.numerics.devices import choose_device
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS, ROUNDINGS
from moeconv.storage.output import REPORT


def prepare_routes(model: Model, packed_layers: Mapping[str, PackedMlp], options: SyncOptions) -> Routes:
    """`packed_layers` holds a packed checkpoint's experts by module, and is empty for any other."""
    asks_for_a_format = options.format or options.recipe
    # With a kernel alone, the engine serves BF16 experts, which only need packing.
    can_be_served = model.formats or packed_layers or options.kernel
    if can_be_served and not asks_for_a_format:
        return _routes_from_served(model, packed_layers, options)
    return _routes_from_recipe(model, options)


def _routes_from_recipe(model: Model, options: SyncOptions) -> Routes:
    recipe = load_recipe(
        options.recipe,
        format=options.format,
        group_size=options.group_size,
        dialect=options.dialect,
        engine=options.engine,
        rounding=options.rounding,
        power_of_two_scales=options.power_of_two_scales,
    )
    rounding = _usable_rounding(recipe.rounding)
    plan = plan_quantization(model, recipe)
    targets = _packed_as_asked(model, planned_targets(plan), options)
    _check_targets(targets, rounding, options)
    return Routes(model, targets, rounding=rounding, power_of_two=plan.power_of_two, rescalings={})


def _routes_from_served(served: Model, packed_layers: Mapping[str, PackedMlp], options: SyncOptions) -> Routes:
    _check_served_options(served, options)
    targets = served_targets(served, packed_layers)
    rounding = _usable_rounding(options.rounding)
    power_of_two = _served_power_of_two(served, targets, options.power_of_two_scales)
    targets = _packed_as_asked(served, targets, options)
    _check_targets(targets, rounding, options)

    if rounding is None and _recorded_recipe(served).get("rounding") == "absmax":
        rounding = "absmax"
    rescalings = read_rescalings(served) if options.rescale and served.formats else {}
    return Routes(served, targets, rounding=rounding, power_of_two=power_of_two, rescalings=rescalings)


def _usable_rounding(rounding: str | None) -> str | None:
    if rounding is None:
        return None
    name = schema.choose(str(rounding), ROUNDINGS, "The rounding")
    if name in CALIBRATED_ROUNDINGS:
        raise MoeconvError(f"The rounding {name} needs text, which an update has none of. Use search.")
    return name


def _check_served_options(served: Model, options: SyncOptions) -> None:
    if options.dialect is not None:
        dialect = schema.choose(str(options.dialect), WRITTEN_DIALECTS, "The dialect")
        if served.quantization is None:
            warn_of_no_effect(f"dialect={dialect}", "nothing is quantized")
        elif dialect != served.quantization.dialect.name:
            raise MoeconvError(
                f"{served.checkpoint.files.label} is in the dialect {served.quantization.dialect.name}, and updates "
                f"take its form. Leave out dialect={dialect}, or give a format too."
            )
    if options.group_size is not None:
        warn_of_no_effect(f"group_size={options.group_size}", "updates take the served checkpoint's form")
    if options.engine is not None:
        engine = schema.choose(str(options.engine), SERVING_ENGINES, "The engine")
        warn_of_no_effect(f"engine={engine}", "updates take the served checkpoint's form")


def _served_power_of_two(served: Model, targets: Targets, requested: bool | None) -> bool:
    reason = why_powers_of_two(served, targets)
    if requested is None:
        return reason is not None or _recorded_recipe(served).get("power_of_two_scales") is True
    if reason and not requested:
        raise MoeconvError(
            f"{served.checkpoint.files.label} needs power-of-two scales, because {reason}. "
            "Leave out power_of_two_scales=False."
        )
    return requested


def _recorded_recipe(served: Model) -> dict[str, Any]:
    """Return the recipe in the checkpoint's report, which is empty if moeconv did not make the checkpoint."""
    files = served.checkpoint.files
    if REPORT not in files.sizes:
        return {}
    recipe = files.read_json(REPORT).get("recipe")
    return recipe if isinstance(recipe, dict) else {}


def _packed_as_asked(model: Model, targets: Targets, options: SyncOptions) -> Targets:
    """With a kernel, every layer's routed experts are packed for it, including those that stay in BF16."""
    if not options.kernel:
        if options.arch:
            warn_of_no_effect(f"arch=sm{parse_arch(options.arch)}", "no kernel is given to pack for")
        return targets
    choice = packing_choice(options.kernel, options.arch, choose_device(None))
    mlps = dict(targets.mlps)
    for _, spec in model.routed:
        canonical = mlps[spec.module].canonical if spec.module in mlps else model.stored(spec)
        kernel = choice.fitting(canonical.format, canonical.activation, canonical.has_biases)[0]
        mlps[spec.module] = MlpTarget(canonical, PackedMlp(canonical, kernel).packing)
    return replace(targets, mlps=mlps)


def _check_targets(targets: Targets, rounding: str | None, options: SyncOptions) -> None:
    if rounding == "search" and not any(fmt.search for fmt in targets.formats):
        warn_of_no_effect("rounding=search", "only the 4-bit formats search for their scales")
    if options.power_of_two_scales and not any(fmt.coding.has_float_tiles for fmt in targets.formats):
        warn_of_no_effect("power_of_two_scales", "no weight has float32 block scales")
    require_sendable(targets)
