"""Plans `quantize`."""

from collections import defaultdict

from moeconv.conversion.planning.dialect_choice import Choice, choose_dialect, scope_of
from moeconv.conversion.planning.plan import Plan, assemble, declare, with_copies
from moeconv.conversion.planning.selection import select
from moeconv.conversion.planning.targets import decode_rest, quantized_mlps
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, Work, planned_weight
from moeconv.conversion.recipe import Recipe
from moeconv.engines.registry import ENGINE_NAMES
from moeconv.errors import MoeconvError, listing
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import KV_CACHE_SCALES
from moeconv.models.fused_modules import FusedModules
from moeconv.models.model import Model
from moeconv.numerics.formats import Format, target_formats


def plan_quantization(model: Model, recipe: Recipe, max_shard_size: int | str | None = None) -> Plan:
    model.require_understood()
    units = select(model, recipe)
    choice = _choose(model, recipe, units)
    main = next(iter(choice.schemes.values()))
    warnings = _fill_in(model, recipe, units, choice) if main.reads_skip_list and main.linears else []

    works: list[Work] = []
    modules: dict[StorageScheme, list[str]] = defaultdict(list)
    for unit in units:
        if unit.format:
            _require_widths(model, unit, unit.format)
            works.append(_work(model, recipe, unit, choice.schemes[unit.format]))
            modules[choice.schemes[unit.format]] += unit.modules
    if decoded := decode_rest(model, works):
        names = listing(work.reads()[0].name for work in decoded)
        warnings.append(f"Quantized weights that the recipe gives no format are decoded to BF16: {names}.")
    dropped, dropped_warnings = kv_cache_scales(model)
    works = with_copies(model.checkpoint, works + decoded, dropped)
    power_of_two = _power_of_two(model, recipe, units)
    configs = declare(model, works, modules, power_of_two)
    flags, serve_warnings = serve_flags(model, units, choice, recipe.engine)
    return assemble(
        model, works, configs, max_shard_size, warnings + dropped_warnings + serve_warnings,
        format=main.format_name, dialect=choice.dialect, serve_flags=flags, power_of_two=power_of_two,
    )  # fmt: skip


def _power_of_two(model: Model, recipe: Recipe, units: list[FusedModules]) -> bool:
    """DeepGEMM rounds any other float32 block scales again at load, so powers of two are the default."""
    if recipe.power_of_two_scales is not None:
        return recipe.power_of_two_scales
    affected = [unit for unit in units if unit.format and unit.format.coding.scale_type == "f32"]
    if any(model.weights[unit.weights[0]].format == unit.format for unit in affected):
        # Keeping the source's codes is exact, and changing their scales would be a second rounding of our own.
        return model.quantization is not None and model.quantization.power_of_two
    return bool(affected)


def kv_cache_scales(model: Model) -> tuple[list[str], list[str]]:
    """Their names, and the warning that they are dropped. Our configs declare no quantized KV cache."""
    names = [name for name in model.checkpoint.tensors if model.quantization and name.endswith(KV_CACHE_SCALES)]
    warning = f"The source's KV-cache scales are dropped ({listing(names)}), so serve with the default cache dtype."
    return names, [warning] if names else []


def serve_flags(
    model: Model, units: list[FusedModules], choice: Choice, engine: str | None
) -> tuple[dict[str, list[str]], list[str]]:
    flags: dict[str, list[str]] = {name: [] for name in choice.engines}
    warnings = []
    routed = {unit.layer.name: unit.format for unit in units if unit.group == "format"}
    unlike = any(unit.format != routed.get(unit.layer.name) for unit in units if unit.group == "shared_experts")
    if "sglang" in flags and unlike and model.family.sglang_fuses_shared(model.config):
        flags["sglang"].append("--disable-shared-experts-fusion")
        warnings.append(
            "SGLang fuses this model's shared expert with the routed ones, and their formats differ. "
            "Serve it there with --disable-shared-experts-fusion, or its answers will be wrong."
        )
    if engine is None:
        warnings += [
            f"{ENGINE_NAMES[name]} does not load this output. To serve it there, convert with --engine {name}."
            for name in ("vllm", "sglang")
            if name not in flags
        ]
    return flags, warnings


def _choose(model: Model, recipe: Recipe, units: list[FusedModules]) -> Choice:
    entries: dict[Format, str | None] = {}
    for unit in sorted(units, key=lambda unit: unit.entry != "format"):
        if unit.format:
            entries.setdefault(unit.format, unit.entry)
    unusual = [unit.entry for unit in units if (unit.group == "format") != bool(unit.format)]
    try:
        return choose_dialect(list(entries), model.family, recipe.dialect, recipe.engine, scope_of(units))
    except MoeconvError as error:
        blamed = list(entries.values())[1:] or unusual
        hint = "".join(
            f" With --calibration, {fmt.name} gets input scales and loads more widely."
            for fmt in entries
            if fmt.calibrated and not recipe.calibrated
        )
        raise MoeconvError(f"{recipe.origin}: {blamed[0]}: {error}{hint}" if blamed else f"{error}{hint}") from None


def _fill_in(model: Model, recipe: Recipe, units: list[FusedModules], choice: Choice) -> list[str]:
    """Decide what the recipe left open, and hold back what an engine would misread."""
    main, warnings = next(iter(choice.schemes)), []
    routed = {unit.layer.name: unit.format for unit in units if unit.group == "format"}
    fuses = (
        recipe.engine in (None, "sglang")
        and "sglang" in choice.engines
        and model.family.sglang_fuses_shared(model.config)
    )
    for unit in units:
        if unit.entry is None and fuses and unit.group == "shared_experts":
            unit.format = routed.get(unit.layer.name)
            warnings.append(
                "Shared experts get the routed experts' format, because SGLang fuses them. "
                'To keep them, pass --engine vllm or set shared_experts = "bf16" in a recipe.'
            )
        elif unit.entry is None and _already_fits(model, unit, choice.schemes[main]):
            unit.format = main
        if unit.layer.is_mtp and unit.format and any(each.unquantized_mtp for each in choice.schemes.values()):
            unit.format = None
            warnings.append("MTP layers stay in BF16, because SGLang builds them unquantized under this config.")
    return list(dict.fromkeys(warnings))


def _already_fits(model: Model, unit: FusedModules, scheme: StorageScheme) -> bool:
    formats = [model.weights[name].format for name in unit.weights]
    same = all(each and each.coding == scheme.format.coding for each in formats)
    return same and ("input_scale" not in scheme.suffixes or _has_measured_inputs(model, unit))


def _has_measured_inputs(model: Model, unit: FusedModules) -> bool:
    return all("input_scale" in model.weights[name].parts for name in unit.weights)


def _work(model: Model, recipe: Recipe, unit: FusedModules, scheme: StorageScheme) -> Work:
    if unit.spec:
        return ExpertsWork(unit.layer, model.stored(unit.spec), quantized_mlps(model, unit.spec, scheme))
    measurable = recipe.calibrated and not unit.layer.is_mtp
    if "input_scale" in scheme.suffixes and not measurable and not _has_measured_inputs(model, unit):
        raise MoeconvError(
            f"{recipe.origin}: {unit.entry}: {scheme.format_name} needs input scales in this dialect, "
            f"which moeconv cannot estimate for {unit.modules[0]}. Pass --calibration, or choose another format."
        )
    sources = tuple(model.weights[name] for name in unit.weights)
    return LinearsWork(sources, tuple(planned_weight(each.name, each.shape, scheme) for each in sources))


def _require_widths(model: Model, unit: FusedModules, fmt: Format) -> None:
    def misfit(fmt: Format) -> tuple[str, int, int] | None:
        if mlp := unit.spec:
            widths = [(mlp.hidden, fmt.hidden_multiple), (mlp.intermediate, fmt.intermediate_multiple)]
            demands = [(mlp.weights("up")[0], *each) for each in widths]
        else:
            # Blocks must not straddle two matrices that are fused.
            height = fmt.coding.block[0] if fmt.coding.block else 1
            demands = [(name, model.weights[name].shape[1], fmt.hidden_multiple) for name in unit.weights]
            demands += [(name, model.weights[name].shape[0], height) for name in unit.weights[:-1]]
        return next((demand for demand in demands if demand[1] % demand[2]), None)

    if found := misfit(fmt):
        name, width, multiple = found
        fitting = ", ".join(other.name for other in target_formats().values() if not misfit(other))
        raise MoeconvError(
            f"{name} has a width of {width}, and {fmt.name} needs a multiple of {multiple}. "
            f"Choose a format that holds it: {fitting}."
        )
