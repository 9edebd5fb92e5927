"""Checks the values of a quantized KV cache's scales, alone and against the source's."""

import torch
from torch import Tensor

from moeconv.engines.kv_cache import cache_rules
from moeconv.engines.registry import SERVING_ENGINES
from moeconv.models.kv_cache import CacheTensor, cached_attention, stored_cache
from moeconv.models.model import Model
from moeconv.storage.header import FLOAT_DTYPES
from moeconv.storage.records import kv_scales_origin
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.source import without_prefix

# A scale is the largest key or value over 448. Those of real models lie between about 0.05 and 1,000.
_LEAST_SCALE = 1e-3 / 448
_MOST_SCALE = 30_000 / 448


def check_kv_scales(model: Model, findings: Findings) -> None:
    if model.quantization is None:
        return
    family, dialect = model.family.name, model.quantization.dialect.name
    latent_modules = {attention.module for attention in cached_attention(model) if attention.is_latent}
    for scale in stored_cache(model).scales:
        name, values = scale.tensor.name, _read(model, scale)
        if values is None:
            continue
        if not ((values > 0) & values.isfinite()).all():
            findings.add("kv-scale-invalid", name, "It is zero, negative or not finite.")
        elif not _LEAST_SCALE < values.max() < _MOST_SCALE:
            findings.add("kv-scale-invalid", name, f"It is {values.max():.3g}, which fits no model's keys or values.")
        elif scale.module in latent_modules and "k" in scale.parts and (values != 1).any():
            fates = {
                engine: cache_rules(engine).fate(family, dialect, scale.spelling, True) for engine in SERVING_ENGINES
            }
            affected = [engine for engine, fate in fates.items() if fate == "misapplies"]
            findings.add("kv-scale-misapplied", name, f"It is {values.max():.3g}, and scales a latent.", affected)


def compare_kv_scales(model: Model, source: Model, findings: Findings) -> None:
    """Pairs the scales whatever each dialect calls them. Those that moeconv measured anew are meant to differ."""
    in_source = {without_prefix(module): scales for module, scales in stored_cache(source).scales_by_module().items()}
    if not in_source or kv_scales_origin(model.checkpoint.files) == "measured":
        return
    for module, scales in stored_cache(model).scales_by_module().items():
        for part, source_scale in in_source.get(without_prefix(module), {}).items():
            ours, theirs = _read(model, scales[part]) if part in scales else None, _read(source, source_scale)
            if ours is None or theirs is None or ours.shape != theirs.shape:
                continue
            # A tool may have stored it in 16 bits.
            if not torch.allclose(ours, theirs, rtol=2**-8, atol=0):
                detail = f"It is {ours.max():.4g}, and the source's {source_scale.suffix} is {theirs.max():.4g}."
                findings.add("tensor-changed", scales[part].tensor.name, detail)


def _read(model: Model, scale: CacheTensor) -> Tensor | None:
    """None for a tensor that can be no scale, which the check of headers reports."""
    if scale.tensor.dtype not in FLOAT_DTYPES or not scale.tensor.nbytes:
        return None
    return model.require(scale.tensor.name, "").flatten()
