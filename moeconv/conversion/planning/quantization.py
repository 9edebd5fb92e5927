"""Plans `quantize`."""

from collections import defaultdict
from dataclasses import dataclass, replace

from moeconv.conversion.planning.configs import kv_cache_scales, kv_cache_warnings, quantized_configs
from moeconv.conversion.planning.dialect_choice import DialectChoice, Scope, choose_dialect
from moeconv.conversion.planning.plan import Plan, assemble, with_copies
from moeconv.conversion.planning.selection import Assignment, assign_formats, routed_formats
from moeconv.conversion.planning.serving import (
    engines_that_build_mtp_unquantized,
    engines_that_fuse_shared_experts,
    plan_serving,
)
from moeconv.conversion.planning.targets import decode_rest, quantized_mlp
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, Work, planned_weight
from moeconv.conversion.recipe import Recipe
from moeconv.errors import MoeconvError, listing
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.fused_modules import FusedModules
from moeconv.models.model import Model
from moeconv.numerics.formats import Format, target_formats


def plan_quantization(model: Model, recipe: Recipe, max_shard_size: int | str | None = None) -> Plan:
    """Raises `MoeconvError` if the recipe does not suit the model, or if no engine would load the result."""
    model.require_understood()
    assignments = assign_formats(model, recipe)
    choice = _choose_dialect(model, recipe, assignments)
    main = choice.main_scheme
    warnings = []
    if main.reads_skip_list and main.linears:  # otherwise the scheme holds the routed experts alone
        warnings += _decide_what_is_open(model, recipe, assignments, choice)
        warnings += _keep_mtp_layers_loadable(assignments, choice)

    works: list[Work] = []
    modules: dict[StorageScheme, list[str]] = defaultdict(list)
    for assignment in assignments:
        if assignment.format:
            scheme = choice.schemes[assignment.format]
            _require_widths(model, assignment.fused, assignment.format)
            works.append(_quantizing_work(model, recipe, assignment, scheme))
            modules[scheme] += assignment.fused.modules
    decoding = decode_rest(model, works)
    if decoding:
        names = listing(work.reads()[0].name for work in decoding)
        warnings.append(f"Quantized weights that the recipe gives no format are decoded to BF16: {names}.")
    dropped = kv_cache_scales(model)
    works = with_copies(model.checkpoint, works + decoding, dropped)

    power_of_two = _uses_powers_of_two(model, recipe, assignments)
    configs = quantized_configs(model, works, modules, power_of_two)
    serving = plan_serving(model, assignments, choice, recipe.engine)
    warnings += kv_cache_warnings(dropped) + serving.warnings
    plan = assemble(model, works, configs, max_shard_size, warnings, format=main.format_name, dialect=choice.dialect)
    return replace(plan, serve_flags=serving.flags, power_of_two=power_of_two)


def _choose_dialect(model: Model, recipe: Recipe, assignments: list[Assignment]) -> DialectChoice:
    """Where there is none, the error names the recipe's entry that is the likeliest cause."""
    entry_of_format: dict[Format, str | None] = {}
    for assignment in sorted(assignments, key=lambda assignment: assignment.entry != "format"):
        if assignment.format:
            entry_of_format.setdefault(assignment.format, assignment.entry)
    formats = list(entry_of_format)
    try:
        return choose_dialect(formats, model.family, recipe.dialect, recipe.engine, Scope.of(assignments))
    except MoeconvError as error:
        message = str(error)

    suspects = [entry_of_format[fmt] for fmt in formats[1:]]
    # Next come the entries that quantize anything else than exactly the routed experts.
    suspects += [item.entry for item in assignments if item.fused.is_routed != (item.format is not None)]
    if suspects:
        message = f"{recipe.origin}: {suspects[0]}: {message}"
    for fmt in formats:
        if fmt.calibrated and not recipe.calibrated:
            message += f" With --calibration, {fmt.name} gets input scales and loads more widely."
    raise MoeconvError(message)


def _decide_what_is_open(
    model: Model, recipe: Recipe, assignments: list[Assignment], choice: DialectChoice
) -> list[str]:
    """Give a format to the modules that the recipe does not name, where they need or have one. Returns warnings."""
    targets = [name for name in choice.engines if recipe.engine in (None, name)]
    fusing = engines_that_fuse_shared_experts(model, targets)
    routed = routed_formats(assignments)
    follows_routed = False
    for assignment in assignments:
        if assignment.entry is not None:
            continue
        if fusing and assignment.fused.group == "shared_experts":
            assignment.format = routed.get(assignment.fused.layer.name)
            follows_routed = True
        elif _is_stored_as(model, assignment.fused, choice.main_scheme):
            assignment.format = choice.main_scheme.format
    if not follows_routed:
        return []

    remedy = 'set shared_experts = "bf16" in a recipe'
    if others := [name for name in choice.engines if name not in [engine.name for engine in fusing]]:
        remedy = f"pass --engine {others[0]} or {remedy}"
    return [
        f"Shared experts get the routed experts' format, because {fusing[0].title} fuses them. To keep them, {remedy}."
    ]


def _keep_mtp_layers_loadable(assignments: list[Assignment], choice: DialectChoice) -> list[str]:
    """Returns a warning if MTP layers have to stay unquantized."""
    engines = engines_that_build_mtp_unquantized(list(choice.schemes.values()))
    quantized = [assignment for assignment in assignments if assignment.fused.layer.is_mtp and assignment.format]
    if not engines or not quantized:
        return []
    for assignment in quantized:
        assignment.format = None
    return [f"MTP layers stay in BF16, because {engines} builds them unquantized under this config."]


def _is_stored_as(model: Model, fused: FusedModules, scheme: StorageScheme) -> bool:
    """Whether the source has everything that the scheme stores, so that its codes can be kept."""
    for name in fused.weights:
        fmt = model.weights[name].format
        if fmt is None or fmt.coding != scheme.format.coding:
            return False
    return "input_scale" not in scheme.suffixes or _has_input_scales(model, fused)


def _has_input_scales(model: Model, fused: FusedModules) -> bool:
    return all("input_scale" in model.weights[name].parts for name in fused.weights)


def _uses_powers_of_two(model: Model, recipe: Recipe, assignments: list[Assignment]) -> bool:
    """DeepGEMM rounds any other float32 block scales again at load, so powers of two are the default."""
    if recipe.power_of_two_scales is not None:
        return recipe.power_of_two_scales
    affected = [item for item in assignments if item.format and item.format.coding.scale_type == "f32"]
    if any(model.weights[item.fused.weights[0]].format == item.format for item in affected):
        # Keeping the source's codes is exact, and changing their scales would be a second rounding of our own.
        return model.quantization is not None and model.quantization.power_of_two
    return bool(affected)


def _quantizing_work(model: Model, recipe: Recipe, assignment: Assignment, scheme: StorageScheme) -> Work:
    fused = assignment.fused
    can_measure_inputs = recipe.calibrated and not fused.layer.is_mtp
    must_estimate = "input_scale" in scheme.suffixes and not can_measure_inputs and not _has_input_scales(model, fused)
    if fused.spec:
        if must_estimate:
            model.require_bounded_input(fused.spec)
        return ExpertsWork(fused.layer, model.stored(fused.spec), quantized_mlp(model, fused.spec, scheme))
    if must_estimate:
        raise MoeconvError(
            f"{recipe.origin}: {assignment.entry}: {scheme.format_name} needs input scales in this dialect, "
            f"which moeconv cannot estimate for {fused.modules[0]}. Pass --calibration, or choose another format."
        )
    sources = tuple(model.weights[name] for name in fused.weights)
    return LinearsWork(sources, tuple(planned_weight(weight.name, weight.shape, scheme) for weight in sources))


@dataclass(frozen=True)
class _Width:
    weight: str
    size: int
    multiple: int  # that the format demands


def _require_widths(model: Model, fused: FusedModules, fmt: Format) -> None:
    if misfits := _misfits(model, fused, fmt):
        width = misfits[0]
        fitting = [name for name, other in target_formats().items() if not _misfits(model, fused, other)]
        raise MoeconvError(
            f"{width.weight} has a width of {width.size}, and {fmt.name} needs a multiple of {width.multiple}. "
            f"Choose a format that holds it: {', '.join(fitting)}."
        )


def _misfits(model: Model, fused: FusedModules, fmt: Format) -> list[_Width]:
    if fused.spec:
        name = fused.spec.weights("up", range(1))[0]
        widths = [
            _Width(name, fused.spec.hidden, fmt.hidden_multiple),
            _Width(name, fused.spec.intermediate, fmt.intermediate_multiple),
        ]
    else:
        widths = [_Width(name, model.weights[name].shape[1], fmt.hidden_multiple) for name in fused.weights]
        # A block must not straddle two matrices that are fused, so all but the last need whole blocks of rows.
        block_height = fmt.coding.block[0] if fmt.coding.block else 1
        widths += [_Width(name, model.weights[name].shape[0], block_height) for name in fused.weights[:-1]]
    return [width for width in widths if width.size % width.multiple]
