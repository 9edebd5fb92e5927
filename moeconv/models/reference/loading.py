"""Reads one layer's router, or its whole MoE block, for the reference."""

import torch

from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.block import MoeBlock
from moeconv.models.routing import Router
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU


def load_router(model: Model, layer: Layer, device: torch.device = CPU) -> Router:
    """Combines the family's routing rule with the layer's float32 weights and the config's numbers."""
    config = model.config
    rule = model.family.routing
    block = f"{layer.name}.{model.family.block}"

    renormalize = rule.renormalize == "always"
    if rule.renormalize == "config":
        renormalize = bool(config.get("norm_topk_prob"))
    groups = 1
    if rule.groups and config.get("topk_method") != "greedy":
        groups = config.count("n_group") or 1

    return Router(
        rule=rule,
        weight=model.require(f"{block}.{model.family.router}.weight", "Download the model again.", device),
        top_k=config.top_k,
        bias=model.read(f"{block}.{model.family.router}.bias", device),
        choice_bias=model.read(f"{block}.{rule.choice_bias}", device),
        renormalize=renormalize,
        groups=groups,
        kept_groups=config.count("topk_group") or 1,
        scale=config.number("routed_scaling_factor", 1.0) if rule.scaled else 1.0,
    )


def load_block(model: Model, layer: Layer) -> MoeBlock:
    """Reads and decodes all of a layer's experts at once, on the CPU, so it suits only small models."""
    block = f"{layer.name}.{model.family.block}"
    experts_by_role = {}
    for mlp in layer.mlps:
        experts_by_role[mlp.role] = model.stored(mlp).load(model.folder, range(mlp.count), CPU).map(dequantize)

    # A family may have a latent width in only some of its models.
    latent = [model.read(f"{block}.{name}.weight") for name in model.family.latent]
    return MoeBlock(
        router=load_router(model, layer),
        routed=experts_by_role["routed"],
        shared=experts_by_role.get("shared"),
        shared_gate=model.read(f"{block}.{model.family.shared_gate}.weight"),
        latent=tuple(weight for weight in latent if weight is not None),
    )
