"""Checks stored input scales against each other, and against the inputs that a layer can receive."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.engines.registry import engines_where
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.input_bounds import InputBound, input_bound
from moeconv.models.matrices import load_scalars
from moeconv.models.model import Model
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checks.runs import true_indices

_NOT_POSITIVE = "It is zero, negative or not finite."
_MOST_ABOVE_THE_BOUND = 256
_MOST_BELOW_TYPICAL = 10
_EQUAL_WITHIN = 1e-5


@dataclass(frozen=True)
class _InputScales:
    """One projection's input scales, across a layer's experts."""

    names: list[str]
    values: Tensor  # One for each name.
    scheme: StorageScheme

    def names_where(self, mask: Tensor) -> list[str]:
        return [self.names[index] for index in true_indices(mask)]


def check_input_scales(model: Model, layer: Layer, mlp: MlpSpec, findings: Findings) -> None:
    """Checks the static input scales of one MLP, or of one layer's routed experts. Absent ones are skipped."""
    stored = model.stored(mlp)
    has_norm = bool(mlp.norms) and all(name in model.weights for name in mlp.norms)
    by_projection = {}
    for projection in stored.stacks:
        scales = _load_static_scales(model, stored.of(projection))
        if scales is None:
            continue
        by_projection[projection] = scales

        is_one = scales.values == 1
        if is_one.all():
            findings.add("input-scale-unset", scales.names, "It is 1 for every expert.")
            continue
        findings.add("input-scale-invalid", scales.names_where(~_is_positive(scales.values)), _NOT_POSITIVE)
        findings.add(
            "input-scale-invalid",
            scales.names_where(is_one),
            "It is exactly 1, unlike its siblings: a placeholder for an expert that calibration missed.",
        )
        if projection != "down" and has_norm:
            _check_against_bound(scales, input_bound(model, layer, mlp), findings)

    if "gate" in by_projection and "up" in by_projection:
        _check_gate_equals_up(by_projection["gate"], by_projection["up"], findings)


def check_linear_input_scale(model: Model, weight: StoredWeight, findings: Findings) -> None:
    """Checks the input scale of a weight outside the MLPs, if it has one. No bound is known for its input."""
    scale = load_scalars(model.folder, [weight], "input_scale", CPU)
    if scale is not None and not _is_positive(scale).all():
        findings.add("input-scale-invalid", weight.parts["input_scale"].name, _NOT_POSITIVE)


def _load_static_scales(model: Model, weights: list[StoredWeight]) -> _InputScales | None:
    """None unless some of these weights store an input scale that the engines use."""
    with_scale = [weight for weight in weights if "input_scale" in weight.parts]
    if not with_scale:
        return None
    scheme = with_scale[0].scheme
    if scheme is None or scheme.format.activations != "static":
        return None
    loaded = [load_scalars(model.folder, [weight], "input_scale", CPU) for weight in with_scale]
    return _InputScales(
        names=[weight.parts["input_scale"].name for weight in with_scale],
        # A stacked weight may hold one scale for each expert.
        values=torch.stack([scales.max() for scales in loaded if scales is not None]),
        scheme=scheme,
    )


def _check_against_bound(scales: _InputScales, bound: InputBound, findings: Findings) -> None:
    """The norm before the block limits gate's and up's input, so a scale far from that limit is wrong."""
    amax = scales.values * scales.scheme.format.coding.largest
    findings.add(
        "input-scale-invalid",
        scales.names_where(amax > _MOST_ABOVE_THE_BOUND * bound.amax),
        f"It is far too large for inputs that cannot exceed {bound.amax:.3g}. Is it inverted?",
    )
    # Most kernels use a layer's largest scale for every expert, so only that one can be too small.
    typical = float(bound.gain.abs().median()) / len(bound.gain) ** 0.5
    too_small = (amax < typical / _MOST_BELOW_TYPICAL) & (amax == amax.max())
    detail = f"It is far too small for inputs of about {typical:.3g}."
    findings.add("input-scale-invalid", scales.names_where(too_small), detail)


def _check_gate_equals_up(gate: _InputScales, up: _InputScales, findings: Findings) -> None:
    if len(gate.names) != len(up.names):
        return  # Some are absent, which the headers have shown.
    differing = up.names_where((gate.values - up.values).abs() > _EQUAL_WITHIN)
    engines = engines_where(lambda engine: engine.compares_input_scales(up.scheme))
    findings.add("input-scales-differ", differing, "It differs from gate's.", engines)


def _is_positive(scales: Tensor) -> Tensor:
    return (scales > 0) & scales.isfinite()
