"""Plans the jobs that round nothing new: `convert` and `dequantize`."""

from collections import defaultdict
from dataclasses import replace

from moeconv.conversion.planning.dialect_choice import choose_dialect, scope_of
from moeconv.conversion.planning.plan import Plan, assemble, declare, with_copies
from moeconv.conversion.planning.quantization import kv_cache_scales, serve_flags
from moeconv.conversion.planning.targets import decode_rest, quantized_mlps
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, Work, planned_weight
from moeconv.errors import MoeconvError
from moeconv.models.dialects.registry import with_quantization_config
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.output import json_bytes


def plan_dequantization(model: Model, max_shard_size: int | str | None) -> Plan:
    _require_quantized(model)
    dropped, warnings = kv_cache_scales(model)
    works = with_copies(model.checkpoint, decode_rest(model, []), dropped)
    configs = {CONFIG: json_bytes(with_quantization_config(model.checkpoint.config, None))}
    return assemble(model, works, configs, max_shard_size, warnings)


def plan_conversion(model: Model, dialect: str | None, engine: str | None, max_shard_size: int | str | None) -> Plan:
    _require_quantized(model)
    units = list_fused_modules(model)
    for unit in units:
        unit.format = model.weights[unit.weights[0]].format
    quantized = [weight for weight in model.weights.values() if weight.scheme]
    in_order = [unit.format for unit in units if unit.group == "format"] + [each.format for each in quantized]
    routed = {name for unit in units if unit.group == "format" for name in unit.weights}
    scope = replace(scope_of(units), linears=any(weight.name not in routed for weight in quantized))
    choice = choose_dialect([*filter(None, dict.fromkeys(in_order))], model.family, dialect, engine, scope)

    works: list[Work] = []
    modules: dict[StorageScheme, list[str]] = defaultdict(list)
    for unit in units:
        if not unit.format:
            continue
        scheme = choice.schemes[unit.format]
        if unit.layer.is_mtp and scheme.unquantized_mtp:
            raise MoeconvError(
                f"{unit.layer.name} is a quantized MTP layer, which SGLang misreads in the {choice.dialect} dialect. "
                f"Use `moeconv quantize --format {unit.format.name}`: it decodes that layer and keeps the other codes."
            )
        if unit.spec and unit.group == "format":
            modules[scheme].append(unit.spec.module)
            if unit.spec.stacked:
                require_splittable(model.stored(unit.spec))
                works.append(ExpertsWork(unit.layer, model.stored(unit.spec), quantized_mlps(model, unit.spec, scheme)))
    for weight in quantized:
        scheme = choice.schemes[weight.scheme.format]  # type: ignore[union-attr]
        if len(weight.shape) == 2:
            works.append(LinearsWork((weight,), (_moved(weight, scheme, weight.name in routed),)))
        if weight.name not in routed:
            modules[scheme].append(weight.module)

    dropped, warnings = kv_cache_scales(model)
    if any("input_scale" in each.suffixes for each in modules) and any(
        "input_scale" not in each.parts for each in quantized
    ):
        warnings.append(
            "The source has no input scales, which SGLang wants for Mixtral and on Blackwell. "
            "`moeconv quantize` in the same format keeps the codes and estimates them."
        )
    works = with_copies(model.checkpoint, works, dropped)
    power_of_two = model.quantization is not None and model.quantization.power_of_two
    flags, serve_warnings = serve_flags(model, units, choice, engine)
    return assemble(
        model, works, declare(model, works, modules, power_of_two), max_shard_size, warnings + serve_warnings,
        format=next(iter(choice.schemes)).name, dialect=choice.dialect, serve_flags=flags,
    )  # fmt: skip


def _require_quantized(model: Model) -> None:
    model.require_understood()
    if not model.formats:
        raise MoeconvError(f"{model.checkpoint.files.label} holds no quantized weights. Use `moeconv quantize`.")


def require_splittable(stored: StoredMlp) -> None:
    """Refuse fused experts whose codes cannot be taken apart, or turned, without decoding them."""
    mlp, weight = stored.spec, stored.of("up")[0]
    height, width = (weight.format and weight.format.coding.block) or (1, 1)
    cuts_blocks = mlp.intermediate % height or (mlp.transposed and height != width)
    if mlp.stacked and (cuts_blocks or "input_scale" in weight.parts):
        raise MoeconvError(
            f"{weight.name} is fused in a way that cannot be split as it is. Use `moeconv quantize` instead."
        )


def _moved(weight: StoredWeight, scheme: StorageScheme, routed: bool) -> StoredWeight:
    optional = routed and scheme.format.activations != "static"
    if "input_scale" in scheme.suffixes and not optional and "input_scale" not in weight.parts:
        raise MoeconvError(
            f"{weight.module} has no input scale, which {scheme.format_name} needs. "
            "Use `moeconv quantize`: it keeps the codes and estimates the input scales."
        )
    return planned_weight(weight.name, weight.shape, scheme, "input_scale" in weight.parts)
