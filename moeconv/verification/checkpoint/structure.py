"""The config against the tensors, and the files beside them. Headers are enough."""

from typing import Any

from moeconv.errors import Malformed
from moeconv.models.dialects.modelopt import QUANT_FILE, config_in_file
from moeconv.models.dialects.stored import KV_CACHE_SCALES
from moeconv.models.families.family import STANDARD
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.files import LFS_POINTER, refuse_lfs_pointer
from moeconv.storage.output import REPORT
from moeconv.verification.checkpoint.completeness import check_completeness
from moeconv.verification.checkpoint.findings import Findings

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json", "vocab.txt")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_SETTINGS = ("tokenizer_config.json", "generation_config.json", *_PROCESSORS)


def check_structure(model: Model, findings: Findings) -> None:
    checkpoint = model.checkpoint
    if checkpoint.index:
        misplaced = [name for name, tensor in checkpoint.tensors.items() if checkpoint.index.get(name) != tensor.file]
        findings.add("index-stale", misplaced, "The index omits this tensor, or gives another shard for it.")
    for layer, _ in model.routed:
        _check_sizes(model, layer, findings)
    check_completeness(model, findings)
    _check_drafts(model, findings)
    _check_kv_scales(model, findings)
    _check_routing_biases(model, findings)
    for check in (_check_modelopt_configs, _check_side_files):
        try:
            check(model, findings)
        except Malformed as error:
            findings.add_error(error)


def own_report(model: Model) -> dict[str, Any]:
    """moeconv's report, if the checkpoint has a readable one."""
    try:
        return model.checkpoint.files.read_json(REPORT) if REPORT in model.checkpoint.files.sizes else {}
    except Malformed:
        return {}


def _check_sizes(model: Model, layer: Layer, findings: Findings) -> None:
    config, routed = model.config, layer.routed
    assert routed is not None
    declared = (
        config.count("moe_latent_size", "hidden_size"),
        config.count("moe_intermediate_size", "intermediate_size"),
    )
    if model.family is STANDARD:  # its config may name the experts' width in any way
        declared = declared[0], config.count("moe_intermediate_size")
    actual = routed.hidden, routed.intermediate
    if any(size not in (None, found) for size, found in zip(declared, actual, strict=True)):
        findings.add(
            "config-mismatch", routed.module, f"Its hidden and expert widths are {actual}; the config's are {declared}."
        )
    if config.top_k > routed.count:
        findings.add(
            "config-mismatch", routed.module, f"The config routes to {config.top_k} of {routed.count} experts."
        )
    if model.family is STANDARD:
        return
    block = f"{layer.name}.{model.family.block}"
    router = model.weights.get(name := f"{block}.{model.family.router}.weight")
    if router is None:
        findings.add("tensor-missing", name, "The layer has experts and no router.")
    elif router.shape[:1] != (routed.count,):
        findings.add("tensor-shape", name, f"It is {list(router.shape)}, for {routed.count} experts.")
    if (bias := model.family.routing.choice_bias) and f"{block}.{bias}" not in model.weights:
        findings.add("tensor-missing", f"{block}.{bias}", "This family routes with a bias.")
    has_shared = any(mlp.role == "shared" for mlp in layer.mlps)
    if model.family.shared and not has_shared and config.count("n_shared_experts", "shared_expert_intermediate_size"):
        findings.add("tensor-missing", f"{block}.{model.family.shared}", "The config declares a shared expert.")


def _check_drafts(model: Model, findings: Findings) -> None:
    drafts = [layer for layer in model.layers if layer.is_mtp]
    if model.config.mtp_layers and not drafts:
        findings.add("mtp-dropped", CONFIG, "It declares MTP layers, and the checkpoint has none.")
    most = (model.config.layers or 0) + model.config.mtp_layers
    beyond = [layer.name for layer in drafts if "mtp" not in layer.name and layer.index >= most]
    findings.add("tensor-unexpected", beyond, f"The config declares {most} layers.")


def _check_kv_scales(model: Model, findings: Findings) -> None:
    declared = model.quantization.config if model.quantization else {}
    quantizes_cache = any(declared.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo"))
    if quantizes_cache and not any(name.endswith(KV_CACHE_SCALES) for name in model.weights):
        findings.add("kv-scales-missing", CONFIG, "It declares a quantized KV cache, and no tensor holds its scales.")


def _check_routing_biases(model: Model, findings: Findings) -> None:
    source = own_report(model).get("source")
    as_released = source.get("routing_bias_dtype") if isinstance(source, dict) else None
    for tensor in model.routing_biases:
        if tensor.dtype not in ("F32", as_released):
            findings.add("routing-bias-narrowed", tensor.name, f"It is {tensor.dtype}, and releases keep it in F32.")


def _check_modelopt_configs(model: Model, findings: Findings) -> None:
    files, quantization = model.checkpoint.files, model.quantization
    if quantization is None:
        return
    sizes = {each.config["group_size"] for each in quantization.schemes if "group_size" in each.config}
    if len(sizes) == 1 and quantization.config.get("group_size") not in (None, *sizes):
        findings.add("config-mismatch", CONFIG, f"Its group_size is not this format's, which is {sizes.pop()}.")
    if QUANT_FILE not in files.sizes:
        return
    file = config_in_file(files.read_json(QUANT_FILE))
    config = quantization.config
    for key in ("quant_algo", "group_size", "quantized_layers", "ignore"):
        ours, theirs = (
            sorted(map(str, each[key])) if isinstance(each.get(key), list) else each.get(key) for each in (config, file)
        )
        if (ours or None) != (theirs or None) and (key != "group_size" or (ours and theirs)):
            findings.add("configs-disagree", QUANT_FILE, f"Its {key} differs from config.json's.", ["trtllm"])


def _check_side_files(model: Model, findings: Findings) -> None:
    files, raw = model.checkpoint.files, model.checkpoint.config
    if not any(name in files.sizes for name in _TOKENIZERS):
        findings.add("tokenizer-missing", _TOKENIZERS[0], "The folder has no tokenizer.")
    if raw.get("vision_config") and not any(name in files.sizes for name in _PROCESSORS):
        findings.add("processor-missing", _PROCESSORS[0], "The config has a vision_config.")
    classes = raw["auto_map"].values() if isinstance(raw.get("auto_map"), dict) else ()
    modules = {f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name}
    findings.add("code-missing", sorted(modules - files.sizes.keys()), "The config's auto_map names it.")
    for name in files.sizes:
        if name in _SETTINGS:
            files.read_json(name)
        elif name in _TOKENIZERS:
            refuse_lfs_pointer(files.read(name, 0, min(len(LFS_POINTER), files.sizes[name])), files.show(name))
