"""Checks the names and dtypes of quantized tensors against their scheme, and what each engine makes of them."""

from moeconv.engines.registry import ENGINES, SERVING_ENGINES
from moeconv.models.dialects.dialect import tables
from moeconv.models.dialects.row_major import stored_dtype
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Stacking
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings


def check_schemes(model: Model, findings: Findings) -> None:
    need_input_scales = _engines_that_need_input_scales(model)
    for weight in model.weights.values():
        if weight.scheme:
            _check_input_scale(weight, weight.scheme, need_input_scales, findings)
            _check_block_scales(weight, weight.scheme, findings)
            if not weight.scheme.linears and ".experts." not in weight.name:
                findings.add("tensor-name", weight.name, "Outside the routed experts, codes need their usual name.")
    _check_fused_formats(model, findings)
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
    if scheme.format.activations == "static" and "input_scale" not in weight.parts:
        name = f"{weight.module}.{scheme.suffixes['input_scale']}"
        detail = f"{scheme.format_name} quantizes activations with a stored scale."
        findings.add("input-scale-missing", name, detail, engines)


def _check_block_scales(weight: StoredWeight, scheme: StorageScheme, findings: Findings) -> None:
    scales = weight.parts.get("block_scales")
    if scales is None:
        return
    suffix, wanted = scales.name.rpartition(".")[2], scheme.suffixes["block_scales"]
    if len(weight.shape) == 2 and suffix != wanted:
        affected = [name for name in SERVING_ENGINES if suffix not in ENGINES[name].scheme_rule(scheme).also_takes]
        findings.add("tensor-name", scales.name, f"The dialect calls it {wanted}.", affected)
    # The loaders copy by value. That is harmless for float scales, but destroys an exponent's byte.
    if scheme.format.coding.scale_type == "e8m0" and scales.dtype != stored_dtype(scheme, "block_scales"):
        findings.add("scale-dtype", scales.name, f"It is stored as {scales.dtype}.")


def _check_fused_formats(model: Model, findings: Findings) -> None:
    for fused in list_fused_modules(model):
        names = fused.weights
        if fused.spec and fused.spec.role != "routed":  # a single MLP's down is a linear of its own
            names = [name for name in names if name not in fused.spec.weights("down")]
        formats = {scheme.format_name if scheme else None for scheme in (model.weights[name].scheme for name in names)}
        if len(formats) > 1:
            findings.add("fused-unlike", fused.modules[0], "It is fused with a matrix of another format.")


def _check_stacked_names(model: Model, routed: MlpSpec, scheme: StorageScheme | None, findings: Findings) -> None:
    is_stacked_by_design = scheme.stacked if scheme else model.family.stacked is not None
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
    for mlp in layer.mlps:
        fmt = model.stored(mlp).format
        if mlp.role != "shared" or fmt == routed_scheme.format:
            continue
        affected = []
        for name in SERVING_ENGINES:
            rule = ENGINES[name].family_rule(model.family)
            heeds_skip = rule.heeds_skipped_shared_expert and ENGINES[name].scheme_rule(routed_scheme).skip_stops_fusion
            if rule.fuses_shared_expert(model.config) and not (fmt is None and heeds_skip):
                affected.append(name)
        detail = f"It is {fmt.name if fmt else 'unquantized'}, beside {routed_scheme.format_name} routed experts."
        findings.add("shared-expert-fusion", mlp.module, detail, affected)
