"""Checks the names and dtypes of quantized tensors against their scheme, and what each engine makes of them."""

from moeconv.engines.registry import ENGINES, SERVING_ENGINES
from moeconv.engines.shared_experts import fuses_shared_expert
from moeconv.models.dialects.dialect import tables
from moeconv.models.dialects.native import takes_experts, unmet_settings
from moeconv.models.dialects.row_major import BLOCK_SCALE_SUFFIXES, stored_dtype
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Stacking
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.models.stored_mlp import stacks_any_scheme
from moeconv.verification.checkpoint.findings import Findings


def check_schemes(model: Model, findings: Findings) -> None:
    need_input_scales = _engines_that_need_input_scales(model)
    possible_suffixes = _suffixes_that_may_be_right(model)
    for weight in model.weights.values():
        if weight.scheme:
            _check_input_scale(weight, weight.scheme, need_input_scales, findings)
            _check_block_scales(weight, weight.scheme, possible_suffixes, findings)
            if not weight.scheme.linears and ".experts." not in weight.name:
                findings.add("tensor-name", weight.name, "Outside the routed experts, codes need their usual name.")
    _check_fused_formats(model, findings)
    _check_expert_method(model, findings)
    _check_tables(model, findings)
    for layer, routed in model.routed:
        scheme = model.stored(routed).scheme
        _check_stacked_names(model, routed, scheme, findings)
        if scheme:
            _check_mtp_layer(layer, routed, scheme, findings)
            _check_shared_experts(model, layer, scheme, findings)


def _engines_that_need_input_scales(model: Model) -> list[str] | None:
    """None stands for every engine."""
    groups = tables(model.quantization.config.get("config_groups")) if model.quantization else []
    if groups and not any(group.get("input_activations") for group in groups):
        return [name for name in SERVING_ENGINES if not ENGINES[name].infers_weight_only]
    return None


def _check_input_scale(
    weight: StoredWeight, scheme: StorageScheme, engines: list[str] | None, findings: Findings
) -> None:
    if scheme.served_format.activations == "static" and "input_scale" not in weight.parts:
        separator = scheme.own_stack.separator if scheme.own_stack else "."
        name = weight.module + separator + scheme.suffixes["input_scale"]
        detail = f"{scheme.format_name} quantizes activations with a stored scale."
        findings.add("input-scale-missing", name, detail, engines)


def _suffixes_that_may_be_right(model: Model) -> set[str]:
    """A family of which nothing is known may name its block scales as an older one's release does."""
    quantization = model.quantization
    if quantization is None or quantization.has_known_family:
        return set()
    own = [scheme for scheme in quantization.dialect.declared(quantization.config) if scheme.families]
    return {scheme.suffixes.get("block_scales", "") for scheme in own} - set(BLOCK_SCALE_SUFFIXES)


def _check_block_scales(
    weight: StoredWeight, scheme: StorageScheme, possible_suffixes: set[str], findings: Findings
) -> None:
    scales = weight.parts.get("block_scales")
    if scales is None:
        return
    suffix, wanted = scales.name.rpartition(".")[2], scheme.suffixes["block_scales"]
    if len(weight.shape) == 2 and suffix not in (wanted, *possible_suffixes):
        affected = [name for name in SERVING_ENGINES if suffix not in ENGINES[name].scheme_rule(scheme).also_takes]
        findings.add("tensor-name", scales.name, f"The dialect calls it {wanted}.", affected)
    # The loaders copy by value. That is harmless for float scales, but destroys an exponent's byte.
    taken = (stored_dtype(scheme, "block_scales"), *scheme.other_scale_dtypes)
    if scheme.format.coding.scale_type == "e8m0" and scales.dtype not in taken:
        findings.add("scale-dtype", scales.name, f"It is stored as {scales.dtype}.")


def _check_fused_formats(model: Model, findings: Findings) -> None:
    for fused in list_fused_modules(model):
        names = fused.weights
        if fused.spec and fused.spec.role != "routed":  # a single MLP's down is a linear of its own
            names = [name for name in names if name not in fused.spec.weights("down")]
        formats = {scheme.format_name if scheme else None for scheme in (model.weights[name].scheme for name in names)}
        if len(formats) > 1:
            findings.add("fused-unlike", fused.modules[0], "It is fused with a matrix of another format.")


def _check_expert_method(model: Model, findings: Findings) -> None:
    """A config that hands its experts to another method has to name the one that they are stored in."""
    if model.quantization is None:
        return
    config, file_name = model.quantization.config, model.checkpoint.layout.config
    stored = {scheme for layer, mlp in model.routed if not layer.is_mtp and (scheme := model.stored(mlp).scheme)}
    for scheme in stored:
        for engine, keys in scheme.read_by.items():
            if unmet := unmet_settings(config, scheme, keys):
                detail = f"For its {scheme.format_name} experts, {unmet[0]} must be {scheme.config[unmet[0]]}."
                findings.add("config-mismatch", file_name, detail, [engine])
        for engine in SERVING_ENGINES:
            if absent := [key for key in ENGINES[engine].scheme_rule(scheme).needs_keys if key not in config]:
                detail = f"For its {scheme.format_name} experts, the quantization config needs {absent[0]}."
                findings.add("config-mismatch", file_name, detail, [engine])

    explained = {name for scheme in stored for name in (scheme.format_name, scheme.mtp_format)}
    for scheme in sorted(model.quantization.schemes, key=lambda scheme: not scheme.families):
        if stored and takes_experts(scheme) and scheme.format_name not in explained:
            explained.add(scheme.format_name)
            detail = f"The engines take its routed experts for {scheme.format_name}, which they are not."
            for key, value in scheme.otherwise.items():
                if config.get(key) is None:
                    detail += f" Set {key} to {value}."
            findings.add("config-mismatch", file_name, detail, list(scheme.read_by) or None)


def _check_tables(model: Model, findings: Findings) -> None:
    """An engine learns that a lookup table is quantized from a key of its own, or else from the quantization config."""
    for weight in model.weights.values():
        if weight.scheme is None or not weight.is_table or _implies_table(model, weight.module, weight.scheme):
            continue
        for key, value in weight.scheme.model_config.items():
            if model.config.get(key) != value:
                detail = f"It is {weight.scheme.format_name}, and the config does not set {key} to {value}."
                findings.add("config-mismatch", weight.module, detail)


def _implies_table(model: Model, shard: str, scheme: StorageScheme) -> bool:
    quantization = model.quantization
    if quantization is None:
        return False
    table_name = shard.split(".")[-2]
    listed = quantization.dialect.listed_modules(quantization.config) or []
    method = quantization.dialect.method(quantization.config, quantization.schemes[0])
    return method == scheme.format_name or any(table_name in module.split(".") for module in listed)


def _check_stacked_names(model: Model, routed: MlpSpec, scheme: StorageScheme | None, findings: Findings) -> None:
    stacking = model.family.stacked
    is_stacked_by_design = stacking is not None
    if scheme:
        is_stacked_by_design = scheme.stacked or (stacking is not None and stacks_any_scheme(stacking))
    if not routed.stacked or is_stacked_by_design:
        return
    label = scheme.label if scheme else "bf16 native"
    has_usual_names = routed.stacked[0].endswith(Stacking().gate_up)
    affected = [
        name
        for name in SERVING_ENGINES
        if not (has_usual_names and ENGINES[name].family_rule(model.family).takes_stacked(label))
    ]
    findings.add("expert-names", routed.stacked, "The experts are stacked in 3-D tensors.", affected)


def _check_mtp_layer(layer: Layer, routed: MlpSpec, scheme: StorageScheme, findings: Findings) -> None:
    if layer.is_mtp:
        affected = [name for name in SERVING_ENGINES if ENGINES[name].scheme_rule(scheme).builds_mtp_unquantized]
        findings.add("mtp-quantized", routed.module, f"This MTP layer is {scheme.format_name}.", affected)


def _check_shared_experts(model: Model, layer: Layer, routed_scheme: StorageScheme, findings: Findings) -> None:
    if takes_experts(routed_scheme) and routed_scheme.families:  # the engines know that such a release mixes
        return
    for mlp in layer.mlps:
        fmt = model.stored(mlp).format
        if mlp.role != "shared" or fmt == routed_scheme.format:
            continue
        affected = [name for name in SERVING_ENGINES if fuses_shared_expert(ENGINES[name], model, mlp, routed_scheme)]
        detail = f"It is {fmt.name if fmt else 'unquantized'}, beside {routed_scheme.format_name} routed experts."
        findings.add("shared-expert-fusion", mlp.module, detail, affected)
