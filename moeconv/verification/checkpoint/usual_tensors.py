"""For a family without a skeleton, finds the absence of tensors that any model has."""

import re
from collections import defaultdict

from moeconv.models.dialects.stored import KV_CACHE_SCALES
from moeconv.models.families.discovery import layer_pattern
from moeconv.models.families.family import STANDARD, Outline
from moeconv.models.families.registry import is_built_in
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings

_MISSING = "tensor-missing"
# Tensors that only some of a model's layers have.
_OPTIONAL = re.compile(r"indexer|rotary_emb|" + "|".join(map(re.escape, KV_CACHE_SCALES)))
_ROUTER = re.compile(r"router|(^|\.)gat(e|ing)(\.|_weight|$)")
_ATTENTION_INPUTS = re.compile(r"[qkv]+_proj|q_[ab]_proj|kv_[ab]_proj\w*")

Shapes = dict[str, tuple[int, ...]]  # by a tensor's name within its layer


def check_usual_tensors(model: Model, findings: Findings) -> None:
    family = model.family
    layers = [layer for layer in model.layers if not layer.is_mtp]
    shapes_by_layer = _shapes_by_layer(model, layers)
    # A user's table may extend a built-in one, and inherits an outline that need not hold for it.
    outline = family.outline if family.is_introspected or is_built_in(family) else None
    if outline:
        _check_outline(model, outline, findings)
    else:
        has_norms = any("norm" in name for shapes in shapes_by_layer.values() for name in shapes)
        _check_any_outline(model, has_norms, findings)

    for layer in layers:
        shapes = shapes_by_layer[layer.name]
        _check_attention_output(layer, shapes, findings)
        if outline:
            absent = [name for mlp in layer.mlps for name in mlp.norms if name not in model.weights]
            findings.add(_MISSING, dict.fromkeys(absent), "It is the norm before an MLP.")
        if family is STANDARD:
            _check_any_router(layer, shapes, findings)
    # The layers of a family that transformers describes may differ by design, in their sinks, gates and compressors.
    if not family.is_introspected and family is not STANDARD:
        _check_layers_alike(shapes_by_layer, findings)


def _shapes_by_layer(model: Model, layers: list[Layer]) -> dict[str, Shapes]:
    """The shapes of each layer's weights, without its routed experts."""
    shapes: dict[str, Shapes] = {layer.name: {} for layer in layers}
    stacks = {name for layer in layers for mlp in layer.mlps for name in mlp.stacked or ()}
    pattern = layer_pattern(model.family)
    for name, weight in model.weights.items():
        match = pattern.match(name)
        if match and match[1] in shapes and ".experts." not in name and name not in stacks:
            shapes[match[1]][name[match.end() :]] = weight.shape
    return shapes


def _names_outside_layers(model: Model) -> list[str]:
    family = model.family
    pattern = layer_pattern(family)
    return [
        name
        for name in model.weights
        if not (".experts." in name or pattern.match(name) or family.is_in_tower(name) or family.is_in_mtp_module(name))
    ]


def _check_outline(model: Model, outline: Outline, findings: Findings) -> None:
    """Only last names are compared, since a text model may be saved without the prefix of a multimodal one."""
    present = {name.removesuffix(".weight").rpartition(".")[2] for name in _names_outside_layers(model)}
    needed = {"The model has no embeddings.": outline.embeddings, "The model has no final norm.": outline.final_norm}
    if not model.config.get("tie_word_embeddings", outline.ties_head_by_default):
        needed["The config does not tie the head to the embeddings."] = outline.head
    for detail, modules in needed.items():
        last_names = [module.rpartition(".")[2] for module in modules]
        if last_names and present.isdisjoint(last_names):
            findings.add(_MISSING, f"{last_names[0]}.weight", detail)


def _check_any_outline(model: Model, has_norms: bool, findings: Findings) -> None:
    names = _names_outside_layers(model)
    if not any("embed" in name for name in names):
        findings.add(_MISSING, "embed_tokens.weight", "The model has no embeddings.")
    if has_norms and not any(re.search(r"norm|\bln_f\b", name) for name in names):
        findings.add(_MISSING, "norm.weight", "The model has no final norm.")
    # Whether the family ties its head by default is not known.
    if model.config.get("tie_word_embeddings") is False and not any("lm_head" in name for name in names):
        findings.add(_MISSING, "lm_head.weight", "The config does not tie the head to the embeddings.")


def _check_attention_output(layer: Layer, shapes: Shapes, findings: Findings) -> None:
    """Families name the output projection in many ways, so any matrix that is no input projection will do."""
    matrices = [name.split(".")[1] for name in shapes if name.startswith("self_attn.") and len(shapes[name]) == 2]
    if matrices and all(map(_ATTENTION_INPUTS.fullmatch, matrices)):
        findings.add(_MISSING, f"{layer.name}.self_attn.o_proj.weight", "The attention has no output projection.")


def _check_any_router(layer: Layer, shapes: Shapes, findings: Findings) -> None:
    """A router is a matrix that is named like one, or that has a row for each expert."""
    if layer.routed is None:
        return
    for name, shape in shapes.items():
        is_attention = "attn" in name or "attention" in name
        if len(shape) == 2 and not is_attention and (_ROUTER.search(name) or shape[0] == layer.routed.count):
            return
    block = layer.routed.module.removesuffix(".experts")
    findings.add(_MISSING, f"{block}.{STANDARD.router}.weight", "The layer has experts and no router.")


def _check_layers_alike(shapes_by_layer: dict[str, Shapes], findings: Findings) -> None:
    """A part that holds only some of the tensors that it holds in another layer has lost the rest."""
    contents: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by part, then by layer
    for layer, shapes in shapes_by_layer.items():
        for name in shapes:
            part, _, name_in_part = name.partition(".")
            if name_in_part and not _OPTIONAL.search(name):
                contents[part][layer].add(name_in_part)

    for part, names_by_layer in contents.items():
        variants = {frozenset(names) for names in names_by_layer.values()}
        # Every layer has the same norms. Other parts, such as linear attention, may be absent from a layer.
        layers = list(shapes_by_layer if part.endswith("norm") else names_by_layer)
        for layer in layers:
            names = names_by_layer[layer]
            missing = {name for variant in variants if names <= variant for name in variant - names}
            findings.add(_MISSING, (f"{layer}.{part}.{name}" for name in missing), "Other layers have it.")
