"""Checks stored input scales against each other, and against the inputs that a layer can receive."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.engines.registry import engines_where
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.input_bounds import InputBound, down_input_bound, input_bound
from moeconv.models.matrices import load_scalars
from moeconv.models.model import Model
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.siblings import MlpSizes
from moeconv.verification.checks.runs import true_indices

_NOT_POSITIVE = "It is zero, negative or not finite."
_MOST_ABOVE_THE_BOUND = 256
_MOST_BELOW_TYPICAL = 10
_EQUAL_WITHIN = 1e-5
# In Granite 3.1 1B, down's largest input is 16 to 3,000 times its usual one, and at most 0.4 of its bound.
_MOST_ABOVE_DOWNS_BOUND = 32
_MOST_ABOVE_IF_RECIPROCAL_FITS = 4
_MOST_BELOW_DOWNS_TYPICAL = 2
_LEAST_PEAK_OVER_TYPICAL = 5
_GROUP_BYTES = 64 * 2**20
# Where nothing bounds an input. Real models' largest activations lie between about 0.01 and 30,000.
_LEAST_RANGE = 1e-3
_MOST_RANGE = 1e5
# In a family with the usual layers, the first norm of a layer feeds these.
_AFTER_FIRST_NORM = re.compile(r"\w+_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|in_proj\w*)\.weight")


@dataclass(frozen=True)
class _InputScales:
    """One projection's input scales, across a layer's experts."""

    names: list[str]
    values: Tensor  # One for each name.
    scheme: StorageScheme

    def names_where(self, mask: Tensor) -> list[str]:
        return [self.names[index] for index in true_indices(mask)]

    @property
    def ranges(self) -> Tensor:
        """The largest activation that each scale can hold."""
        return self.values * self.scheme.largest_input

    @property
    def are_calibrated(self) -> bool:
        """A scale of exactly 1 says nothing of the inputs, and one that is not positive is reported as such."""
        return bool((_is_positive(self.values) & (self.values != 1)).all())


def check_input_scales(model: Model, layer: Layer, mlp: MlpSpec, findings: Findings) -> None:
    """Checks the static input scales of one MLP, or of one layer's routed experts. Absent ones are skipped."""
    stored = model.stored(mlp)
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
        if projection != "down" and _has_norm(model, mlp):
            _check_against_bound(scales, input_bound(model, layer, mlp), findings)

    if "gate" in by_projection and "up" in by_projection:
        _check_gate_equals_up(by_projection["gate"], by_projection["up"], findings)


def check_down_input_scales(
    model: Model, layer: Layer, sizes: MlpSizes, findings: Findings, device: torch.device = CPU
) -> None:
    """Checks down's input scales against what the norm, gate and up can produce."""
    mlp = sizes.mlp
    scales = _load_static_scales(model, model.stored(mlp).of("down"))
    if scales is None or not scales.are_calibrated or not _has_norm(model, mlp):
        return
    bound = input_bound(model, layer, mlp)
    product = _usual_product(model, sizes, bound)
    if not 0 < product < float("inf"):
        return
    largest_output = mlp.activation.largest_output
    typical = min(product / 2, largest_output / 4)
    if _knows_gain(model, mlp) and scales.ranges.max() < typical / _MOST_BELOW_DOWNS_TYPICAL:
        findings.add("input-scale-invalid", scales.names, f"It is far too small for inputs of about {typical:.3g}.")

    def exceeds(most: float) -> Tensor:
        inverted = scales.ranges / scales.values.square()
        is_inverted = (scales.ranges > _MOST_ABOVE_IF_RECIPROCAL_FITS * most) & (typical < inverted) & (inverted < most)
        return is_inverted | (scales.ranges > _MOST_ABOVE_DOWNS_BOUND * most)

    # Only a scale that the usual row cannot explain is worth reading the weights again for.
    most = min(product * mlp.hidden / 2, largest_output)
    for experts in mlp.groups(_GROUP_BYTES):
        if scales.ranges.max() <= _MOST_ABOVE_IF_RECIPROCAL_FITS * most:
            return
        weights = model.stored(mlp).load(model.folder, experts, device).map(dequantize)
        most = max(most, down_input_bound(weights, bound))
    findings.add("input-scale-invalid", scales.names_where(exceeds(most)), _too_large(most))


def _usual_product(model: Model, sizes: MlpSizes, bound: InputBound) -> float:
    """The usual size of gate's output times that of up's, if the input were spread evenly over its columns."""
    length = float(bound.gain.abs().median())
    # A few massive columns can leave the others far below their gains. Up's own scale then shows that.
    up_scales = _load_static_scales(model, model.stored(sizes.mlp).of("up"))
    if up_scales and up_scales.are_calibrated:
        length = min(length, float(up_scales.ranges.max()) / _LEAST_PEAK_OVER_TYPICAL * sizes.mlp.hidden**0.5)
    up_rms = sizes.rms["up"]
    return length**2 * float(up_rms.median()) * float(sizes.rms.get("gate", up_rms).median())


def check_linear_input_scales(model: Model, findings: Findings) -> None:
    """Checks the input scales of the weights outside the MLPs."""
    in_mlps = {name for layer in model.layers for mlp in layer.mlps for name in mlp.all_weights()}
    for name, weight in model.weights.items():
        scales = None if name in in_mlps else _load_static_scales(model, [weight])
        if scales is None:
            continue
        findings.add("input-scale-invalid", scales.names_where(~_is_positive(scales.values)), _NOT_POSITIVE)
        if not scales.are_calibrated or model.family.is_in_tower(name):
            continue
        if bound := _bound_of_attention(model, weight):
            _check_against_bound(scales, bound, findings)
        if not _LEAST_RANGE < scales.ranges < _MOST_RANGE:
            detail = f"It is meant for inputs of up to {float(scales.ranges):.3g}, which fits no model."
            findings.add("input-scale-invalid", scales.names, detail)


def count_unbounded_mlps(model: Model) -> int:
    """How many MLPs have static input scales, and no norm to judge their size by."""
    mlps = [mlp for layer in model.layers for mlp in layer.mlps if not _has_norm(model, mlp)]
    formats = [model.stored(mlp).format for mlp in mlps]
    return sum(fmt is not None and fmt.activations == "static" for fmt in formats)


def _has_norm(model: Model, mlp: MlpSpec) -> bool:
    return bool(mlp.norms) and all(name in model.weights for name in mlp.norms)


def _knows_gain(model: Model, mlp: MlpSpec) -> bool:
    """Whether the bound's gain is the input's real one. Otherwise it may be far larger."""
    family = model.family
    is_projected = mlp.role == "routed" and bool(family.latent) and not family.latent_norm
    return family.norm_gain != "unknown" and len(mlp.norms) == 1 and not is_projected


def _bound_of_attention(model: Model, weight: StoredWeight) -> InputBound | None:
    outline = model.family.outline
    layer = next((layer for layer in model.layers if weight.name.startswith(f"{layer.name}.")), None)
    if layer is None or outline is None or not outline.usual_layers:
        return None
    norm = model.weights.get(f"{layer.name}.input_layernorm.weight")
    if norm is None or norm.shape != weight.shape[1:]:
        return None
    if not _AFTER_FIRST_NORM.fullmatch(weight.name.removeprefix(f"{layer.name}.")):
        return None
    rows, columns = weight.shape
    return input_bound(model, layer, MlpSpec("dense", weight.module, {}, 1, columns, rows, norms=(norm.name,)))


def _load_static_scales(model: Model, weights: list[StoredWeight]) -> _InputScales | None:
    """None unless some of these weights store an input scale that the engines use."""
    with_scale = [weight for weight in weights if "input_scale" in weight.parts]
    if not with_scale:
        return None
    scheme = with_scale[0].scheme
    if scheme is None or scheme.served_format.activations != "static":
        return None
    loaded = [load_scalars(model.folder, [weight], "input_scale", CPU) for weight in with_scale]
    return _InputScales(
        names=[weight.parts["input_scale"].name for weight in with_scale],
        # A stacked weight may hold one scale for each expert.
        values=torch.stack([scales.max() for scales in loaded if scales is not None]),
        scheme=scheme,
    )


def _check_against_bound(scales: _InputScales, bound: InputBound, findings: Findings) -> None:
    """A norm limits the input of the linears after it, so a scale far from that limit is wrong."""
    amax = scales.ranges
    too_large = scales.names_where(amax > _MOST_ABOVE_THE_BOUND * bound.amax)
    findings.add("input-scale-invalid", too_large, _too_large(bound.amax))
    # Most kernels use a layer's largest scale for every expert, so only that one can be too small.
    typical = float(bound.gain.abs().median()) / len(bound.gain) ** 0.5
    too_small = (amax < typical / _MOST_BELOW_TYPICAL) & (amax == amax.max())
    detail = f"It is far too small for inputs of about {typical:.3g}."
    findings.add("input-scale-invalid", scales.names_where(too_small), detail)


def _too_large(most: float) -> str:
    return f"It is far too large for inputs that cannot exceed {most:.3g}. Is it inverted?"


def _check_gate_equals_up(gate: _InputScales, up: _InputScales, findings: Findings) -> None:
    if len(gate.names) != len(up.names):
        return  # Some are absent, which the headers have shown.
    differing = up.names_where((gate.values - up.values).abs() > _EQUAL_WITHIN)
    engines = engines_where(lambda engine: engine.compares_input_scales(up.scheme))
    findings.add("input-scales-differ", differing, "It differs from gate's.", engines)


def _is_positive(scales: Tensor) -> Tensor:
    return (scales > 0) & scales.isfinite()
