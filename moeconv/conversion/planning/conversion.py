"""Plans `convert` and `dequantize`, which round no weight to a new format."""

from collections import defaultdict
from dataclasses import replace

from moeconv.conversion.planning.configs import (
    kv_cache_tensors,
    quantized_configs,
    unquantized_configs,
)
from moeconv.conversion.planning.dialect_choice import DialectChoice, Scope, choose_dialect
from moeconv.conversion.planning.kv_cache import dropped_cache_warnings
from moeconv.conversion.planning.mixes import InPlace, assemble_in_place, serving_in_place, ways_in_place
from moeconv.conversion.planning.plan import Plan, assemble, with_copies
from moeconv.conversion.planning.selection import Assignment
from moeconv.conversion.planning.serving import engines_that_build_mtp_unquantized, plan_serving
from moeconv.conversion.planning.targets import chunked_weights, decode_rest, decode_tables, quantized_mlp
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, Work, planned_weight
from moeconv.errors import MoeconvError, listing
from moeconv.models.dialects.native import Native
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.formats import Format


def plan_dequantization(model: Model, max_shard_size: int | str | None) -> Plan:
    _require_quantized(model)
    dropped = kv_cache_tensors(model)
    works = with_copies(model.checkpoint, decode_rest(model, []) + decode_tables(model), dropped)
    warnings = dropped_cache_warnings(model)
    if chunked := chunked_weights(model):
        warnings.append(
            f"The rows of {listing(chunked)} stay in the order of their training ranks. The engines may undo that "
            "order only in the source's format, so do not serve this output."
        )
    # Such a table's scheme has no setting with which a config could choose another.
    tables = [weight for weight in model.weights.values() if weight.is_table]
    fixed = [table.name for table in tables if table.scheme and not table.scheme.model_config]
    if fixed:
        warnings.append(f"The engines load {listing(fixed)} only in the source's format, so do not serve this output.")
    return assemble(model, works, unquantized_configs(model), max_shard_size, warnings)


def plan_conversion(model: Model, dialect: str | None, engine: str | None, max_shard_size: int | str | None) -> Plan:
    """Plan a move to this dialect, or to one that this engine loads. Every weight keeps its format."""
    _require_quantized(model)
    if dialect in (None, Native.name) and (way := _published_way(model, engine)):
        return _plan_in_place(model, way, engine, max_shard_size)
    if chunked := chunked_weights(model):
        raise MoeconvError(
            f"{listing(chunked)} is stored by training rank, and the engines read it correctly only as it is. "
            "Serve the model in its own dialect."
        )
    assignments = [Assignment(fused, model.weights[fused.weights[0]].format) for fused in list_fused_modules(model)]
    quantized = [(weight, weight.format) for weight in model.weights.values() if weight.format and not weight.is_table]
    if not quantized:
        raise MoeconvError("Only the lookup tables of this model are quantized. Use `moeconv quantize`.")
    for weight, stored_format in quantized:
        _require_plain_groups(weight, stored_format)
    routed_weights = {name for _, mlp in model.routed for name in mlp.all_weights()}

    formats = [item.format for item in assignments if item.format and item.fused.is_routed]
    formats += [fmt for _, fmt in quantized]
    scope = replace(Scope.of(assignments), linears=any(weight.name not in routed_weights for weight, _ in quantized))
    choice = choose_dialect(list(dict.fromkeys(formats)), model.family, dialect, engine, scope)
    _require_loadable_mtp_layers(assignments, choice)

    works: list[Work] = []
    modules: dict[StorageScheme, list[str]] = defaultdict(list)
    for layer, mlp in model.routed:
        if fmt := model.weights[mlp.all_weights()[0]].format:
            modules[choice.schemes[fmt]].append(mlp.module)
            if mlp.stacked or choice.schemes[fmt].own_stack:
                works += _moving_experts(model, layer, mlp, choice.schemes[fmt])
    for weight, fmt in quantized:
        is_routed = weight.name in routed_weights
        if len(weight.shape) == 2:
            works.append(LinearsWork((weight,), (_moved_weight(weight, choice.schemes[fmt], is_routed),)))
        if not is_routed:
            modules[choice.schemes[fmt]].append(weight.module)
    dropped = kv_cache_tensors(model)
    works = with_copies(model.checkpoint, works, dropped)

    warnings = []
    stores_input_scales = any("input_scale" in scheme.suffixes for scheme in modules)
    if stores_input_scales and any("input_scale" not in weight.parts for weight, _ in quantized):
        warnings.append(
            "The source has no input scales, which SGLang wants for Mixtral and on Blackwell. "
            "`moeconv quantize` in the same format keeps the codes and estimates them."
        )
    warnings += _changed_activations([weight for weight, _ in quantized], choice)
    serving = plan_serving(model, assignments, choice, engine)
    power_of_two = model.quantization is not None and model.quantization.power_of_two
    plan = assemble(
        model,
        works,
        quantized_configs(model, works, modules, power_of_two),
        max_shard_size,
        warnings + serving.warnings,
        format=choice.main_scheme.format_name,
        dialect=choice.dialect,
    )
    return replace(plan, serve_flags=serving.flags)


def _changed_activations(weights: list[StoredWeight], choice: DialectChoice) -> list[str]:
    """Warns where the weights move exactly, and the new config has the engines treat their inputs otherwise."""
    warnings = []
    for source, has_input_scale in dict.fromkeys((weight.scheme, "input_scale" in weight.parts) for weight in weights):
        if source is None:
            continue
        target = choice.schemes[source.format]
        before, after = _describe_activations(source), _describe_activations(target)
        if source.served_format != target.served_format:
            warnings.append(
                f"The {source.format_name} weights are unchanged, but the source asks for {before} activations and "
                f"the output for {after} ones, so the answers may differ. `moeconv eval` measures each."
            )
        elif has_input_scale and target.served_format.activations == "dynamic":
            warnings.append(f"The source's input scales are dropped, because the output asks for {after} activations.")
    return list(dict.fromkeys(warnings))


def _describe_activations(scheme: StorageScheme) -> str:
    fmt = scheme.served_format
    if fmt.activations == "unquantized" or fmt.activation_coding is None:
        return "16-bit"
    return f"{fmt.activations} {fmt.activation_coding.element.bits}-bit"


def _published_way(model: Model, engine: str | None) -> InPlace | None:
    """A release in a form that no dialect has stays in it. At most its experts take the engine's own spelling."""
    schemes = [weight.scheme for weight in model.weights.values() if weight.scheme and not weight.is_table]
    formats = {model.stored(mlp).format for layer, mlp in model.routed if not layer.is_mtp}
    fmt = formats.pop()
    if formats or fmt is None or not any(scheme.read_only for scheme in schemes):
        return None
    in_mtp_layers = {model.stored(mlp).format for layer, mlp in model.routed if layer.is_mtp}
    for way in ways_in_place(model, fmt):
        if engine in (None, *way.choice.engines) and in_mtp_layers <= {None, way.mtp_experts.format}:
            return way
    return None


def _plan_in_place(model: Model, way: InPlace, engine: str | None, max_shard_size: int | str | None) -> Plan:
    main = way.choice.main_scheme
    works: list[Work] = []
    for layer, mlp in model.routed:
        scheme = way.mtp_experts if layer.is_mtp else main
        if model.stored(mlp).scheme not in (None, scheme):
            works += _moving_experts(model, layer, mlp, scheme)
    serving = serving_in_place(model, [], way, engine)
    return assemble_in_place(model, works, way, serving, max_shard_size)


def _moving_experts(model: Model, layer: Layer, mlp: MlpSpec, scheme: StorageScheme) -> list[Work]:
    source, target = model.stored(mlp), quantized_mlp(model, mlp, scheme)
    if scheme.own_stack and not (source.scheme is scheme and source.has_input_scales):
        raise MoeconvError(
            f"The engines load {mlp.module} only in stacks with input scales. "
            f"Use `moeconv quantize --format {scheme.format_name}`, which keeps the codes where it can."
        )
    if not mlp.stacked:
        return [
            LinearsWork((weight,), (_moved_weight(weight, scheme, is_routed=True),)) for weight in source.own_weights()
        ]
    if source.has_input_scales and target.spec.stacked and source.scheme is scheme:
        return []  # they are copied, which `ExpertsWork` does not do for input scales
    require_splittable(source)
    return [ExpertsWork(layer, source, target)]


def require_splittable(stored: StoredMlp) -> None:
    """Refuse stacked experts whose codes cannot be taken apart, or transposed, without decoding them."""
    mlp = stored.spec
    if not mlp.stacked:
        return
    (weight,) = stored.of("up")
    block_height, block_width = 1, 1
    if weight.format and weight.format.coding.block:
        block_height, block_width = weight.format.coding.block
    # Interleaved rows of gate and up share every block that is higher than one row.
    rows_apart = 1 if mlp.stacking.interleaved else mlp.intermediate
    halves_share_a_block = mlp.joins_gate_and_up and rows_apart % block_height != 0
    cannot_transpose = mlp.transposed and block_height != block_width
    # A family's own stacks are split only by `pack`, which keeps their scalars.
    loses_input_scales = "input_scale" in weight.parts and not (weight.scheme and weight.scheme.own_stack)
    if halves_share_a_block or cannot_transpose or loses_input_scales:
        raise MoeconvError(
            f"{weight.name} is stacked in a way that cannot be split as it is. Use `moeconv quantize` instead."
        )


def _require_quantized(model: Model) -> None:
    model.require_understood()
    if not model.formats:
        raise MoeconvError(f"{model.checkpoint.files.label} holds no quantized weights. Use `moeconv quantize`.")


def _require_plain_groups(weight: StoredWeight, fmt: Format) -> None:
    """GPTQ alone can store these groups."""
    height, width = fmt.coding.block_of(*weight.shape[-2:])
    if fmt.coding.reordered:
        raise MoeconvError(
            f"The groups of {weight.module} follow its g_idx (desc_act), which no dialect that moeconv writes can "
            "store. Use `moeconv quantize`, best on the unquantized model, or `moeconv dequantize`."
        )
    if height == 1 and weight.shape[-1] % width:
        raise MoeconvError(
            f"{weight.module} ends in a part of a group, which no dialect that moeconv writes can store. "
            "Use `moeconv quantize` with smaller groups, or `moeconv dequantize`."
        )


def _require_loadable_mtp_layers(assignments: list[Assignment], choice: DialectChoice) -> None:
    for assignment in assignments:
        layer, fmt = assignment.fused.layer, assignment.format
        if fmt and layer.is_mtp and (engines := engines_that_build_mtp_unquantized([choice.schemes[fmt]])):
            raise MoeconvError(
                f"{layer.name} is a quantized MTP layer, which {engines} misreads in the {choice.dialect} dialect. "
                f"Use `moeconv quantize --format {fmt.name}`: it decodes that layer and keeps the other codes."
            )


def _moved_weight(weight: StoredWeight, scheme: StorageScheme, is_routed: bool) -> StoredWeight:
    has_input_scale = "input_scale" in weight.parts
    # The engines can do without the input scales of routed experts whose format does not quantize activations.
    is_optional = is_routed and scheme.format.activations != "static"
    if "input_scale" in scheme.suffixes and not has_input_scale and not is_optional:
        raise MoeconvError(
            f"{weight.module} has no input scale, which {scheme.format_name} needs. "
            "Use `moeconv quantize`: it keeps the codes and estimates the input scales."
        )
    return planned_weight(weight.name, weight.shape, scheme, has_input_scale, weight)
