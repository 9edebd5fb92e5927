"""Reads one layer's router, or its whole MoE block, for the reference."""

import torch

from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.reference.block import MoeBlock
from moeconv.models.routing import Router
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU


def load_router(model: Model, layer: Layer, device: torch.device = CPU) -> Router:
    config, rule = model.config, model.family.routing
    block = f"{layer.name}.{model.family.block}"
    grouped = rule.groups and config.get("topk_method") != "greedy"
    return Router(
        rule,
        model.require(f"{block}.{model.family.router}.weight", "Download the model again.", device),
        top_k=config.top_k,
        bias=model.read(f"{block}.{model.family.router}.bias", device),
        choice_bias=model.read(f"{block}.{rule.choice_bias}", device),
        renormalize=bool(config.get("norm_topk_prob"))
        if rule.renormalize == "config"
        else rule.renormalize == "always",
        groups=(grouped and config.count("n_group")) or 1,
        kept_groups=config.count("topk_group") or 1,
        scale=config.number("routed_scaling_factor", 1.0) if rule.scaled else 1.0,
    )


def load_block(model: Model, layer: Layer) -> MoeBlock:
    block = f"{layer.name}.{model.family.block}"
    by_role = {
        mlp.role: model.stored(mlp).load(model.folder, range(mlp.count), CPU).map(dequantize) for mlp in layer.mlps
    }
    latent = (model.read(f"{block}.{name}.weight") for name in model.family.latent)
    return MoeBlock(
        load_router(model, layer),
        by_role["routed"],
        by_role.get("shared"),
        model.read(f"{block}.{model.family.shared_gate}.weight"),
        tuple(weight for weight in latent if weight is not None),
    )
