"""Finds tensors that a model needs and its checkpoint lacks. Each is a `tensor-missing` finding."""

import re
from collections import defaultdict

from moeconv.models.dialects.stored import KV_CACHE_SCALES
from moeconv.models.families.family import STANDARD
from moeconv.models.families.registry import known_families
from moeconv.models.families.structure import Layer, layer_pattern
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings

_MISSING = "tensor-missing"
# Tensors that only some of a model's layers have.
_OPTIONAL = re.compile(r"indexer|rotary_emb|" + "|".join(map(re.escape, KV_CACHE_SCALES)))
_ROUTER = re.compile(r"router|(^|\.)gat(e|ing)(\.|_weight|$)")

_LATENT_KV = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
# In the built-in families, a module that has any of these children has all of one set.
_ATTENTION_FORMS = (
    {"q_proj", "k_proj", "v_proj", "o_proj"},
    {"q_proj", *_LATENT_KV},
    {"q_a_proj", "q_a_layernorm", "q_b_proj", *_LATENT_KV},
    {"in_proj", "conv1d", "norm", "out_proj"},
    {"in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj"},
    {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "norm", "out_proj"},
)
_ATTENTION_INPUTS = re.compile(r"[qkv]+_proj|q_[ab]_proj|kv_[ab]_proj\w*")

Shapes = dict[str, tuple[int, ...]]


def check_completeness(model: Model, findings: Findings) -> None:
    """A built-in family is held to its whole form. Any other is held only to what every transformer has."""
    layers = [layer for layer in model.layers if not layer.is_mtp]
    by_layer: dict[str, Shapes] = {layer.name: {} for layer in layers}
    outside = []
    pattern = layer_pattern(model.family)
    for name, weight in model.weights.items():
        if ".experts." in name:
            continue
        if match := pattern.match(name):
            if match[1] in by_layer:
                by_layer[match[1]][name[match.end() :]] = weight.shape
        elif not model.family.is_in_tower(name) and not model.family.is_in_mtp_module(name):
            outside.append(name)

    built_in = model.family.name in known_families()
    has_norms = built_in or any("norm" in name for shapes in by_layer.values() for name in shapes)
    _check_ends(model, outside, built_in, has_norms, findings)
    for layer in layers:
        shapes = by_layer[layer.name]
        if built_in:
            _check_parts(model, layer, shapes, findings)
            _check_attention_form(layer, shapes, findings)
        else:
            _check_attention_output(layer, shapes, findings)
        if model.family is STANDARD:
            _check_any_router(layer, shapes, findings)
    if model.family is not STANDARD:
        _check_layers_alike(by_layer, findings)


def _check_ends(model: Model, names: list[str], built_in: bool, has_norms: bool, findings: Findings) -> None:
    """`names` are the language model's tensors outside its layers."""
    if not any("embed" in name for name in names):
        findings.add(_MISSING, "embed_tokens.weight", "The model has no embeddings.")
    if has_norms and not any(re.search(r"norm|\bln_f\b", name) for name in names):
        findings.add(_MISSING, "norm.weight", "The model has no final norm.")
    tied = model.config.get("tie_word_embeddings")
    # No built-in family ties its head by default. Another family's default is not known.
    untied = tied is False or (tied is None and built_in)
    if untied and not any("lm_head" in name for name in names):
        findings.add(_MISSING, "lm_head.weight", "The config does not tie the head to the embeddings.")


def _check_parts(model: Model, layer: Layer, shapes: Shapes, findings: Findings) -> None:
    family, parts = model.family, {name.partition(".")[0] for name in shapes}
    attention = family.attention[0][0].partition(".")[0]
    needed = {family.norm, family.block}
    # Where attention goes by the block's name, a layer holds one or the other. Elsewhere it holds both.
    if attention != family.block:
        needed.add("input_layernorm")
        if "linear_attn" not in parts:
            needed.add(attention)
    if layer.routed:
        needed.remove(family.block)
    lacking = [f"{part}.weight" if part.endswith("norm") else part for part in sorted(needed - parts)]
    if family.shared_gate and any(mlp.role == "shared" for mlp in layer.mlps):
        lacking += {f"{family.block}.{family.shared_gate}.weight"} - shapes.keys()
    if not layer.mlps and (family.block in parts and attention != family.block):
        lacking.append(f"{family.block}.{family.up}.weight")
    findings.add(_MISSING, (f"{layer.name}.{name}" for name in lacking), "Each layer of this family has it.")


def _check_attention_form(layer: Layer, shapes: Shapes, findings: Findings) -> None:
    children: dict[str, set[str]] = defaultdict(set)
    for name in shapes:
        if match := re.fullmatch(r"(\w+)\.(\w+)\.weight", name):
            children[match[1]].add(match[2])
    for module, present in children.items():
        forms = [form for form in _ATTENTION_FORMS if form & present]
        if forms:
            nearest = min(forms, key=lambda form: len(form ^ present))
            lacking = (f"{layer.name}.{module}.{child}.weight" for child in nearest - present)
            findings.add(_MISSING, lacking, "This kind of attention needs it.")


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


def _check_layers_alike(layers: dict[str, Shapes], findings: Findings) -> None:
    """Modules of one kind, such as every layer's `self_attn`, hold the same tensors."""
    parts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for layer, shapes in layers.items():
        for name in shapes:
            part, _, rest = name.partition(".")
            if rest and not _OPTIONAL.search(name):
                parts[part][layer].add(rest)
    for part, by_layer in parts.items():
        kinds = {frozenset(names) for names in by_layer.values()}
        if part.endswith("norm"):
            by_layer |= {layer: set() for layer in layers.keys() - by_layer.keys()}
        for layer, names in by_layer.items():
            lacking = set().union(*(kind for kind in kinds if names <= kind)) - names
            findings.add(_MISSING, (f"{layer}.{part}.{name}" for name in lacking), "Other layers have it.")
