"""Checks that the linears which an engine joins agree in the scales of which it keeps only one."""

from collections.abc import Iterator, Sequence

from moeconv.engines.registry import engines_where
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.fusions import joined_linears
from moeconv.models.matrices import load_scalars
from moeconv.models.model import Model
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Findings

_EQUAL_WITHIN = 1e-5
# Joined linears see the same input, so calibration gives them one scale but for rounding.
_HARMLESS_INPUT_RATIO = 1.25


def check_joined_scales(model: Model, findings: Findings) -> None:
    for weights, engines in _groups(model):
        scheme = weights[0].scheme
        if scheme is None or any(weight.format != scheme.format for weight in weights):
            continue  # The headers have shown unlike formats.
        _check_global_scales(model, weights, scheme, engines, findings)
        if scheme.format.activations == "static":
            _check_input_scales(model, weights, scheme, engines, findings)


def _groups(model: Model) -> Iterator[tuple[Sequence[StoredWeight], Sequence[str] | None]]:
    """Each group of weights, with the engines that join it."""
    for layer in model.layers:
        for names in layer.attention:
            if len(names) > 1:
                yield [model.weights[name] for name in names], None
    for joined in joined_linears(model):
        yield joined.weights, joined.fusion.engines


def _check_global_scales(
    model: Model,
    weights: Sequence[StoredWeight],
    scheme: StorageScheme,
    engines: Sequence[str] | None,
    findings: Findings,
) -> None:
    # The engines requantize joined matrices to one scale, but only if there are no block scales under it.
    code = "global-scales-differ" if scheme.format.coding.scale else "second-rounding"
    scales = _valid_scales(model, weights, "global_scale")
    first = next(iter(scales), "")
    differing = [name for name, scale in scales.items() if abs(scale / scales[first] - 1) > _EQUAL_WITHIN]
    findings.add(code, differing, f"Its scale differs from that of {first}, which it is fused with.", engines)


def _check_input_scales(
    model: Model,
    weights: Sequence[StoredWeight],
    scheme: StorageScheme,
    engines: Sequence[str] | None,
    findings: Findings,
) -> None:
    """The engines keep the largest stored number. That is the widest range, or the narrowest if it is a divisor."""
    scales = _valid_scales(model, weights, "input_scale")
    narrowest = min(scales, key=scales.__getitem__, default="")
    ratio = max(scales.values()) / scales[narrowest] if scales else 1
    detail = f"Its input scale allows 1/{ratio:.3g} of the range of a matrix that it is fused with."
    if scheme.reciprocal and ratio > _HARMLESS_INPUT_RATIO:
        findings.add("input-scales-differ", narrowest, detail, engines)
    elif scheme.format.coding.scale and ratio > 1 + _EQUAL_WITHIN and engines is None:
        comparing = engines_where(lambda engine: engine.compares_input_scales(scheme))
        findings.add("input-scales-differ", narrowest, detail, comparing)


def _valid_scales(model: Model, weights: Sequence[StoredWeight], part: str) -> dict[str, float]:
    """By module, as multipliers. Other checks report the scales that are absent, or not positive and finite."""
    scales = {}
    for weight in weights:
        loaded = load_scalars(model.folder, [weight], part, CPU)
        if loaded is not None and 0 < loaded.max() < float("inf"):
            scales[weight.module] = float(loaded.max())
    return scales
