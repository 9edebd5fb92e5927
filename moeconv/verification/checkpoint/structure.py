"""Checks the config against the tensors' names and shapes, and against ModelOpt's file."""

from typing import Any

from moeconv.engines.registry import engines_where
from moeconv.errors import Malformed, listing
from moeconv.models.dialects.modelopt import QUANT_FILE, config_in_file
from moeconv.models.families.family import STANDARD
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.models.skeleton.skeleton import skeleton_of
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.output import REPORT
from moeconv.verification.checkpoint.completeness import check_completeness
from moeconv.verification.checkpoint.findings import Findings


def check_structure(model: Model, findings: Findings) -> None:
    _check_index(model, findings)
    if doubt := model.family_doubt():
        findings.add("family-unknown", CONFIG, doubt)
    for layer, routed in model.routed:
        _check_expert_sizes(model, routed, findings)
        if model.family is not STANDARD:
            _check_block(model, layer, routed, findings)
    check_completeness(model, findings)
    _check_mtp_layers(model, findings)
    _check_routing_biases(model, findings)
    # These read further files, and a damaged one must not hide the other findings.
    for check in (_check_settings, _check_modelopt_file):
        try:
            check(model, findings)
        except Malformed as error:
            findings.add_error(error)


def _check_index(model: Model, findings: Findings) -> None:
    index, tensors = model.checkpoint.index, model.checkpoint.tensors
    if index:
        misplaced = [name for name, tensor in tensors.items() if index.get(name) != tensor.file]
        findings.add("index-stale", misplaced, "The index omits this tensor, or gives another shard for it.")


def _check_expert_sizes(model: Model, routed: MlpSpec, findings: Findings) -> None:
    config = model.config
    width_keys = config.keys.expert_width
    if model.family is STANDARD:  # in an unknown family, `intermediate_size` may be the width of something else
        width_keys = width_keys[:1]
    declared = config.count(*config.keys.expert_input), config.count(*width_keys)
    actual = routed.hidden, routed.intermediate
    if any(size not in (None, found) for size, found in zip(declared, actual, strict=True)):
        detail = f"Its hidden and expert widths are {actual}; the config's are {declared}."
        findings.add("config-mismatch", routed.module, detail)
    if config.top_k > routed.count:
        detail = f"The config routes to {config.top_k} of {routed.count} experts."
        findings.add("config-mismatch", routed.module, detail)


def _check_block(model: Model, layer: Layer, routed: MlpSpec, findings: Findings) -> None:
    """Check the router, its bias and the shared expert."""
    family, config = model.family, model.config
    router_module = family.in_block(layer.name, family.router)
    router = model.weights.get(f"{router_module}.weight") or model.weights.get(router_module)
    if router is None:
        findings.add("tensor-missing", f"{router_module}.weight", "The layer has experts and no router.")
    elif family.router_has_expert_rows and router.shape[:1] != (routed.count,):
        findings.add("tensor-shape", router.name, f"It is {list(router.shape)}, for {routed.count} experts.")

    routing = family.routing
    if routing.choice_bias and _needs_routing_bias(model, layer, routing.choice_bias):
        names = [family.in_block(layer.name, name) for name in (routing.choice_bias, routing.lookup) if name]
        if not any(name in model.weights for name in names):
            findings.add("tensor-missing", names[0], "This family routes with a bias.")

    has_shared_expert = any(mlp.role == "shared" for mlp in layer.mlps)
    if family.shared and not has_shared_expert and config.count(*config.keys.shared_experts):
        shared = family.in_block(layer.name, family.shared)
        findings.add("tensor-missing", shared, "The config declares a shared expert.")


def _needs_routing_bias(model: Model, layer: Layer, bias: str) -> bool:
    """A family's own skeleton knows better whether a release has the bias. An MTP layer follows the other layers."""
    skeleton = skeleton_of(model.family)
    if skeleton is None or skeleton.only:
        return model.config.first(model.config.keys.choice_bias) is not False
    return layer.is_mtp and any(model.family.in_block(other.name, bias) in model.weights for other in model.layers)


def _check_mtp_layers(model: Model, findings: Findings) -> None:
    mtp_layers = [layer for layer in model.layers if layer.is_mtp]
    if model.config.mtp_layers and not mtp_layers:
        findings.add("mtp-dropped", CONFIG, "It declares MTP layers, and the checkpoint has none.")
    declared = (model.config.layers or 0) + model.config.mtp_layers
    beyond = [
        layer.name for layer in mtp_layers if layer.index >= declared and not model.family.is_in_mtp_module(layer.name)
    ]
    findings.add("tensor-unexpected", beyond, f"The config declares {declared} layers.")


def _check_routing_biases(model: Model, findings: Findings) -> None:
    narrow = [tensor for tensor in model.routing_biases if tensor.dtype != "F32"]
    dtype_in_source = _routing_bias_dtype_in_source(model) if narrow else None
    for tensor in narrow:
        if tensor.dtype != dtype_in_source:
            findings.add("routing-bias-narrowed", tensor.name, f"It is {tensor.dtype}, and releases keep it in F32.")


def _routing_bias_dtype_in_source(model: Model) -> Any:
    """What moeconv's report says, if the checkpoint has a readable one."""
    files = model.checkpoint.files
    if REPORT not in files.sizes:
        return None
    try:
        source = files.read_json(REPORT).get("source")
    except Malformed:
        return None
    return source.get("routing_bias_dtype") if isinstance(source, dict) else None


def _check_settings(model: Model, findings: Findings) -> None:
    if model.quantization is None:
        return
    config = model.quantization.config
    sizes = {scheme.config["group_size"] for scheme in model.quantization.schemes if "group_size" in scheme.config}
    if len(sizes) == 1 and config.get("group_size") not in (None, *sizes):
        findings.add("config-mismatch", CONFIG, f"Its group_size is not this format's, which is {sizes.pop()}.")
    if unknown := model.unknown_settings():
        findings.add("setting-unknown", CONFIG, f"Its quantization config sets {listing(unknown)}.")


def _check_modelopt_file(model: Model, findings: Findings) -> None:
    files = model.checkpoint.files
    if model.quantization is None or QUANT_FILE not in files.sizes:
        return
    file = config_in_file(files.read_json(QUANT_FILE))
    affected = engines_where(lambda engine: engine.prefers_modelopt_file)
    for key in ("quant_algo", "group_size", "quantized_layers", "ignore"):
        in_config, in_file = _comparable(model.quantization.config.get(key)), _comparable(file.get(key))
        if key == "group_size" and None in (in_config, in_file):  # the format implies it
            continue
        if in_config != in_file:
            findings.add("configs-disagree", QUANT_FILE, f"Its {key} differs from config.json's.", affected)


def _comparable(value: Any) -> Any:
    """The order of a list does not matter, and an empty value equals an absent one."""
    if not value:
        return None
    return sorted(map(str, value)) if isinstance(value, list) else value
