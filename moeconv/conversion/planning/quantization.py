"""Plans `quantize`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from moeconv.conversion.planning.configs import (
    kv_cache_tensors,
    quantized_configs,
)
from moeconv.conversion.planning.dialect_choice import DialectChoice, Scope, choose_dialect
from moeconv.conversion.planning.idle_keys import check_idle_keys
from moeconv.conversion.planning.keeping import keep_in_a_mix, keep_in_place, open_linears
from moeconv.conversion.planning.mixes import (
    InPlace,
    assemble_in_place,
    quantized_linears,
    serving_in_place,
    ways_in_place,
)
from moeconv.conversion.planning.plan import Plan, assemble, with_copies
from moeconv.conversion.planning.selection import Assignment, assign_formats, routed_formats
from moeconv.conversion.planning.serving import (
    engines_that_build_mtp_unquantized,
    engines_that_fuse_shared_experts,
    plan_serving,
)
from moeconv.conversion.planning.targets import chunked_weights, decode_rest, quantized_mlp
from moeconv.conversion.planning.work import CopyWork, ExpertsWork, LinearsWork, Work, planned_weight
from moeconv.conversion.recipe import Recipe
from moeconv.engines.registry import DEFAULT_TARGETS
from moeconv.errors import MoeconvError, listing
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.fused_modules import FusedModules
from moeconv.models.model import Model
from moeconv.numerics.formats import Format, target_formats


def plan_quantization(model: Model, recipe: Recipe, max_shard_size: int | str | None = None) -> Plan:
    """Raises `MoeconvError` if the recipe does not suit the model, or if no engine would load the result."""
    model.require_understood()
    idle_keys = check_idle_keys(model, recipe)
    plan = _plan(model, recipe, max_shard_size)
    return replace(plan, warnings=[*plan.warnings, *idle_keys])


def _plan(model: Model, recipe: Recipe, max_shard_size: int | str | None) -> Plan:
    assignments = assign_formats(model, recipe)
    try:
        _require_no_chunked_weights(model, recipe.engine)
        usual = _choose_dialect(model, recipe, assignments)
    except MoeconvError:
        in_place = keep_in_place(model, recipe, assignments, None)
        if in_place is None:
            raise
        return _plan_in_place(model, recipe, assignments, in_place, max_shard_size)
    if in_place := keep_in_place(model, recipe, assignments, usual):
        return _plan_in_place(model, recipe, assignments, in_place, max_shard_size)
    return _plan_with_new_config(model, recipe, assignments, usual, max_shard_size)


def _plan_in_place(
    model: Model, recipe: Recipe, assignments: list[Assignment], way: InPlace, max_shard_size: int | str | None
) -> Plan:
    main = way.choice.main_scheme
    works = []
    changed = []
    for assignment in assignments:
        fused = assignment.fused
        if not fused.is_routed:
            continue
        scheme = way.mtp_experts if fused.layer.is_mtp else main
        stored = model.weights[fused.weights[0]].scheme
        if fused.layer.is_mtp and stored in (None, scheme):  # the source's skip list names unquantized ones already
            continue
        _require_widths(model, fused, scheme.format)
        changed.append(replace(assignment, format=scheme.format))
        works.append(_quantizing_work(model, recipe, assignment, scheme))
    serving = serving_in_place(model, changed, way, recipe.engine)
    plan = assemble_in_place(model, works, way, serving, max_shard_size)
    return replace(plan, power_of_two=_uses_powers_of_two(model, recipe, changed))


def _plan_with_new_config(
    model: Model, recipe: Recipe, assignments: list[Assignment], usual: DialectChoice, max_shard_size: int | str | None
) -> Plan:
    mix = keep_in_a_mix(model, recipe, assignments, usual)
    keeping_engines = [] if mix else _engines_that_keep_more(model, recipe, assignments, usual)
    choice = mix or usual
    main = choice.main_scheme
    warnings = []
    if main.reads_skip_list and main.linears:  # otherwise the scheme holds the routed experts alone
        warnings += _decide_what_is_open(model, recipe, assignments, choice, keeps_formats=mix is not None)
        warnings += _keep_mtp_layers_loadable(assignments, choice)

    works: list[Work] = []
    modules: dict[StorageScheme, list[str]] = defaultdict(list)
    for assignment in assignments:
        if assignment.format:
            scheme = choice.schemes[assignment.format]
            _require_widths(model, assignment.fused, assignment.format)
            works.append(_quantizing_work(model, recipe, assignment, scheme))
            modules[scheme] += assignment.fused.modules
    for weight, scheme in _other_linears_to_copy(model, assignments, mix) if mix else ():
        works += map(CopyWork, weight.parts.values())
        modules[scheme].append(weight.module)
    decoding = decode_rest(model, works)
    if decoding:
        names = listing(work.reads()[0].name for work in decoding)
        warning = f"Quantized weights that the recipe gives no format are decoded to BF16: {names}."
        if keeping_engines:
            warning += f" With --engine {' or '.join(keeping_engines)}, linears keep their format."
        warnings.append(warning)
    dropped = kv_cache_tensors(model)
    works = with_copies(model.checkpoint, works + decoding, dropped)

    power_of_two = _uses_powers_of_two(model, recipe, assignments)
    configs = quantized_configs(model, works, modules, power_of_two)
    serving = plan_serving(model, assignments, choice, recipe.engine)
    warnings += serving.warnings
    plan = assemble(model, works, configs, max_shard_size, warnings, format=main.format_name, dialect=choice.dialect)
    return replace(plan, serve_flags=serving.flags, power_of_two=power_of_two)


def _require_no_chunked_weights(model: Model, engine: str | None) -> None:
    """The engines would misread the order of their rows in any other form."""
    chunked = chunked_weights(model)
    if not chunked:
        return
    fitting = [
        name
        for name, fmt in target_formats().items()
        if any(engine in (None, *way.choice.engines) for way in ways_in_place(model, fmt))
    ]
    raise MoeconvError(
        f"{listing(chunked)} is stored by training rank, and the engines read it correctly only as it is. So only the "
        f"routed experts can change: choose one of {', '.join(fitting)}, with no other setting."
    )


def _engines_that_keep_more(
    model: Model, recipe: Recipe, assignments: list[Assignment], usual: DialectChoice
) -> list[str]:
    """Those that load a mix, which the output does not become because another target does not load it."""
    if recipe.engine or not open_linears(model, assignments):
        return []
    names = []
    for name in DEFAULT_TARGETS:
        for_one = replace(recipe, engine=name)
        if keep_in_place(model, for_one, assignments, usual) or keep_in_a_mix(model, for_one, assignments, usual):
            names.append(name)
    return names


def _other_linears_to_copy(
    model: Model, assignments: list[Assignment], mix: DialectChoice
) -> Iterator[tuple[StoredWeight, StorageScheme]]:
    """The quantized linears that no recipe can name, such as an indexer's, if their tensors can stay as they are.

    They are not renamed, because an engine's loader may single them out by the names of the release.
    """
    in_groups = {name for assignment in assignments for name in assignment.fused.weights}
    quantized_layers = tuple({f"{item.fused.layer.name}." for item in assignments if item.format})
    for weight in quantized_linears(model):
        if weight.scheme and weight.name not in in_groups and weight.name.startswith(quantized_layers):
            scheme = mix.schemes[weight.scheme.format]
            if (scheme.suffixes, scheme.reciprocal) == (weight.scheme.suffixes, weight.scheme.reciprocal):
                yield weight, scheme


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
    model: Model, recipe: Recipe, assignments: list[Assignment], choice: DialectChoice, keeps_formats: bool
) -> list[str]:
    """Give a format to the modules that the recipe does not name, where they need or have one. Returns warnings."""
    targets = [name for name in choice.engines if recipe.engine in (None, name)]
    fusing = engines_that_fuse_shared_experts(model, targets, choice.main_scheme)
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
        elif keeps_formats:
            stored = model.weights[assignment.fused.weights[0]].format
            if stored and _is_stored_as(model, assignment.fused, choice.schemes[stored]):
                assignment.format = stored
    if not follows_routed:
        return []

    remedy = "--shared-experts bf16"
    if others := [name for name in choice.engines if name not in [engine.name for engine in fusing]]:
        remedy = f"--engine {others[0]} or {remedy}"
    return [
        f"Shared experts get the routed experts' format, because {fusing[0].title} fuses them. "
        f"To keep them, pass {remedy}."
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
        if fmt is None or not (fmt.coding == scheme.format.coding or scheme.format.coding.keeps_scales_of(fmt.coding)):
            return False
    return "input_scale" not in scheme.suffixes or _has_input_scales(model, fused)


def _has_input_scales(model: Model, fused: FusedModules) -> bool:
    return all("input_scale" in model.weights[name].parts for name in fused.weights)


def _uses_powers_of_two(model: Model, recipe: Recipe, assignments: list[Assignment]) -> bool:
    """DeepGEMM rounds any other float32 block scales again at load, so powers of two are the default."""
    if recipe.power_of_two_scales is not None:
        return recipe.power_of_two_scales
    affected = [item for item in assignments if item.format and item.format.coding.has_float_tiles]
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
    targets = tuple(planned_weight(weight.name, weight.shape, scheme, source=weight) for weight in sources)
    return LinearsWork(sources, targets)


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
