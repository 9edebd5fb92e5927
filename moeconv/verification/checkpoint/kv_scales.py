"""Checks the stored scales of a quantized KV cache. In every dialect they multiply the cached value."""

from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings

# The engines take a query's scale that is not positive as unset.
_ENDINGS = (".k_scale", ".v_scale", ".kv_scale", ".k_fake_quantizer.qscale_act", ".v_fake_quantizer.qscale_act")
# A scale is the largest key or value over 448. Those of real models lie between about 0.05 and 1,000.
_LEAST_SCALE = 1e-3 / 448
_MOST_SCALE = 30_000 / 448


def check_kv_scales(model: Model, findings: Findings) -> None:
    if model.quantization is None:
        return
    for name in model.weights:
        scales = model.read(name) if name.endswith(_ENDINGS) else None
        if scales is None or scales.numel() == 0:
            continue
        if not ((scales > 0) & scales.isfinite()).all():
            findings.add("kv-scale-invalid", name, "It is zero, negative or not finite.")
        elif not _LEAST_SCALE < scales.max() < _MOST_SCALE:
            detail = f"It is {scales.max():.3g}, which fits no model's keys or values."
            findings.add("kv-scale-invalid", name, detail)
