"""Reads one layer's router, or its whole MoE block, for the reference."""

import torch

from moeconv.errors import MoeconvError
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.block import MoeBlock
from moeconv.models.routing import Router
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU


def load_router(model: Model, layer: Layer, device: torch.device = CPU) -> Router:
    """Combines the family's routing rule with the layer's float32 weights and the config's numbers."""
    config, family = model.config, model.family
    rule = family.routing
    if rule.scores == "other":
        raise MoeconvError(f"moeconv does not compute the routing of {family.name}.")
    router = family.in_block(layer.name, family.router)

    renormalize = rule.renormalize == "always"
    if rule.renormalize == "config":
        renormalize = bool(config.get("norm_topk_prob"))
    groups = 1
    if rule.groups and config.get("topk_method") != "greedy":
        groups = config.count("n_group") or 1

    return Router(
        rule=rule,
        weight=model.require(f"{router}.weight", "The checkpoint was saved without its router.", device),
        top_k=config.top_k,
        bias=model.read(f"{router}.bias", device),
        choice_bias=model.read(family.in_block(layer.name, rule.choice_bias), device) if rule.choice_bias else None,
        renormalize=renormalize,
        groups=groups,
        kept_groups=config.count("topk_group") or 1,
        scale=config.number("routed_scaling_factor", 1.0) if rule.scaled else 1.0,
    )


def load_block(model: Model, layer: Layer) -> MoeBlock:
    """Reads and decodes all of a layer's experts at once, on the CPU, so it suits only small models."""
    family = model.family
    experts_by_role = {}
    for mlp in layer.mlps:
        experts_by_role[mlp.role] = model.stored(mlp).load(model.folder, range(mlp.count), CPU).map(dequantize)

    # A family may have a latent width in only some of its models.
    latent = [model.read(family.in_block(layer.name, f"{name}.weight")) for name in family.latent]
    return MoeBlock(
        router=load_router(model, layer),
        routed=experts_by_role["routed"],
        shared=experts_by_role.get("shared"),
        shared_gate=model.read(family.in_block(layer.name, f"{family.shared_gate}.weight")),
        latent=tuple(weight for weight in latent if weight is not None),
    )
