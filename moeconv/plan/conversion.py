"""Plans the jobs that round nothing new: `convert` and `dequantize`."""

from collections import defaultdict
from dataclasses import replace

from moeconv.dialects.registry import with_declaration
from moeconv.dialects.spelling import Spelling
from moeconv.dialects.stored import StoredWeight
from moeconv.errors import MoeconvError
from moeconv.plan.dialect_choice import choose_dialect, scope_of
from moeconv.plan.plan import Plan, assemble, declare, with_copies
from moeconv.plan.quantization import kv_cache_scales, serve_flags
from moeconv.plan.selection import list_units
from moeconv.plan.targets import decode_rest, quantized_mlps
from moeconv.plan.work import Experts, Linears, Work, planned_weight
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.output import json_bytes
from moeconv.weights.mlps import StoredMlps
from moeconv.weights.model import Model


def plan_dequantization(model: Model, max_shard_size: int | str | None) -> Plan:
    _require_quantized(model)
    dropped, warnings = kv_cache_scales(model)
    works = with_copies(model.checkpoint, decode_rest(model, []), dropped)
    configs = {CONFIG: json_bytes(with_declaration(model.checkpoint.config, None))}
    return assemble(model, works, configs, max_shard_size, warnings)


def plan_conversion(model: Model, dialect: str | None, engine: str | None, max_shard_size: int | str | None) -> Plan:
    _require_quantized(model)
    units = list_units(model)
    for unit in units:
        unit.format = model.weights[unit.weights[0]].format
    quantized = [weight for weight in model.weights.values() if weight.spelling]
    in_order = [unit.format for unit in units if unit.group == "format"] + [each.format for each in quantized]
    routed = {name for unit in units if unit.group == "format" for name in unit.weights}
    scope = replace(scope_of(units), linears=any(weight.name not in routed for weight in quantized))
    choice = choose_dialect([*filter(None, dict.fromkeys(in_order))], model.family, dialect, engine, scope)

    works: list[Work] = []
    modules: dict[Spelling, list[str]] = defaultdict(list)
    for unit in units:
        if not unit.format:
            continue
        spelling = choice.spellings[unit.format]
        if unit.layer.draft and spelling.unquantized_drafts:
            raise MoeconvError(
                f"{unit.layer.name} is a quantized MTP layer, which SGLang misreads in the {choice.dialect} dialect. "
                f"Use `moeconv quantize --format {unit.format.name}`: it decodes that layer and keeps the other codes."
            )
        if unit.mlps and unit.group == "format":
            modules[spelling].append(unit.mlps.module)
            if unit.mlps.fused:
                require_splittable(model.stored(unit.mlps))
                works.append(Experts(unit.layer, model.stored(unit.mlps), quantized_mlps(model, unit.mlps, spelling)))
    for weight in quantized:
        spelling = choice.spellings[weight.spelling.format]  # type: ignore[union-attr]
        if len(weight.shape) == 2:
            works.append(Linears((weight,), (_moved(weight, spelling, weight.name in routed),)))
        if weight.name not in routed:
            modules[spelling].append(weight.module)

    dropped, warnings = kv_cache_scales(model)
    if any("input_scale" in each.suffixes for each in modules) and any(
        "input_scale" not in each.parts for each in quantized
    ):
        warnings.append(
            "The source has no input scales, which SGLang wants for Mixtral and on Blackwell. "
            "`moeconv quantize` in the same format keeps the codes and estimates them."
        )
    works = with_copies(model.checkpoint, works, dropped)
    power_of_two = model.declaration is not None and model.declaration.power_of_two
    flags, serve_warnings = serve_flags(model, units, choice, engine)
    return assemble(
        model, works, declare(model, works, modules, power_of_two), max_shard_size, warnings + serve_warnings,
        format=next(iter(choice.spellings)).name, dialect=choice.dialect, serve_flags=flags,
    )  # fmt: skip


def _require_quantized(model: Model) -> None:
    model.require_understood()
    if not model.formats:
        raise MoeconvError(f"{model.checkpoint.files.label} holds no quantized weights. Use `moeconv quantize`.")


def require_splittable(stored: StoredMlps) -> None:
    """Refuse fused experts whose codes cannot be taken apart, or turned, without decoding them."""
    mlps, weight = stored.mlps, stored.of("up")[0]
    height, width = (weight.format and weight.format.coding.block) or (1, 1)
    cuts_blocks = mlps.intermediate % height or (mlps.transposed and height != width)
    if mlps.fused and (cuts_blocks or "input_scale" in weight.parts):
        raise MoeconvError(
            f"{weight.name} is fused in a way that cannot be split as it is. Use `moeconv quantize` instead."
        )


def _moved(weight: StoredWeight, spelling: Spelling, routed: bool) -> StoredWeight:
    optional = routed and spelling.format.activations != "static"
    if "input_scale" in spelling.suffixes and not optional and "input_scale" not in weight.parts:
        raise MoeconvError(
            f"{weight.module} has no input scale, which {spelling.format_name} needs. "
            "Use `moeconv quantize`: it keeps the codes and estimates the input scales."
        )
    return planned_weight(weight.name, weight.shape, spelling, "input_scale" in weight.parts)
