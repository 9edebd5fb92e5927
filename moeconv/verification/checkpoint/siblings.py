"""Experts beside their siblings, and input scales beside what a layer can be given."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.input_bounds import input_bound
from moeconv.models.matrices import load_scalars
from moeconv.models.model import Model
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Findings

# Trained experts of one layer differ by a factor of two or three, and layers by somewhat more.
_EXPERTS_APART, _LAYERS_APART = 12.0, 30.0
_PLAUSIBLE_RMS = (1e-7, 100.0)
_AS_GOOD_AS_ZERO = 1e-12  # formats with float scales store such weights as zeros
_SHORTEST_BLOCK = 16

Sizes = dict[str, tuple[MlpSpec, dict[str, Tensor]]]  # by module and projection, each expert's root mean square


def check_sizes(sizes: Sizes, findings: Findings) -> None:
    """Finds experts and layers whose size, beside their siblings', suggests a wrong scale."""
    medians = {module: {name: _median(rms) for name, rms in by.items()} for module, (_, by) in sizes.items()}
    for module, (mlp, by_projection) in sizes.items():
        rms = torch.stack(list(by_projection.values()))
        ratios = rms / torch.tensor(list(medians[module].values()))[:, None]
        # Weight decay leaves an unused expert tiny throughout.
        is_zero = (rms < _AS_GOOD_AS_ZERO).any(0)
        dead = is_zero | (ratios < 1 / _EXPERTS_APART).all(0)
        if is_zero.all() and mlp.count > 1:
            findings.add("weights-implausible", module, "Every expert of the layer is zero.")
            continue
        findings.add(
            "expert-zero",
            (f"{module}.{at}" for at in dead.nonzero().flatten().tolist()),
            "Its weights are zero, or nearly.",
        )
        for row, projection in enumerate(by_projection):
            apart = ((ratios[row] > _EXPERTS_APART) | (ratios[row] < 1 / _EXPERTS_APART)) & ~dead & rms[row].isfinite()
            for at in apart.nonzero().flatten().tolist():
                name = mlp.modules(projection, range(at, at + 1))[0]
                findings.add(
                    "weights-implausible",
                    name,
                    f"Its weights are {ratios[row, at]:.3g} times as large as its siblings'.",
                )
            peers = [each[projection] for name, each in medians.items() if sizes[name][0].role == mlp.role]
            own, usual = medians[module][projection], float(torch.tensor(peers).nanmedian())
            if own < _PLAUSIBLE_RMS[0] or own > _PLAUSIBLE_RMS[1] or max(own / usual, usual / own) > _LAYERS_APART:
                findings.add(
                    "weights-implausible",
                    module,
                    f"Its {projection} weights have an RMS of {own:.3g}; the usual layer's is {usual:.3g}.",
                )


def _median(rms: Tensor) -> float:
    """Of the live experts, if there are any. NaN if all are zero."""
    live = rms[rms >= _PLAUSIBLE_RMS[0]]
    return float((live if len(live) else rms[rms > 0]).median())


def discount_outliers(sizes: Sizes, model: Model) -> None:
    """Where a matrix is too large only because of single weights, put the size of the rest in its place.

    A wrong scale enlarges at least a whole block, so it still shows without each block's largest weight.
    """
    by_kind: dict[tuple[str, str], list[tuple[MlpSpec, Tensor]]] = {}
    for mlp, by_projection in sizes.values():
        for projection, rms in by_projection.items():
            by_kind.setdefault((mlp.role, projection), []).append((mlp, rms))
    for (_, projection), layers in by_kind.items():
        usual = _median(torch.cat([rms for _, rms in layers]))
        for mlp, rms in layers:
            reference = min(usual, _median(rms))
            for expert in (rms > min(_EXPERTS_APART * reference, _PLAUSIBLE_RMS[1])).nonzero().flatten().tolist():
                stored = model.stored(mlp).load(model.folder, range(expert, expert + 1), CPU)
                rest = _rms_without_peaks(dequantize(stored.projections[projection])[0])
                if rest > _PLAUSIBLE_RMS[1]:
                    break  # the layer is at fault, and reading all of it again would add nothing
                if reference / _EXPERTS_APART < rest < rms[expert] / 2:
                    rms[expert] = rest


def _rms_without_peaks(matrix: Tensor) -> float:
    magnitudes = pad(matrix.abs().double(), (0, -matrix.shape[1] % _SHORTEST_BLOCK)).reshape(-1, _SHORTEST_BLOCK)
    return float(magnitudes.scatter(1, magnitudes.argmax(1, keepdim=True), 0.0).square().mean().sqrt())


def check_input_scales(model: Model, layer: Layer, mlp: MlpSpec, findings: Findings) -> None:
    stored, found = model.stored(mlp), {}
    for stack in stored.stacks:
        weights = [weight for weight in stored.of(stack) if "input_scale" in weight.parts]
        if not weights or (fmt := weights[0].format) is None or fmt.activations != "static":
            continue
        names = [weight.parts["input_scale"].name for weight in weights]
        loaded = (load_scalars(model.folder, [weight], "input_scale", CPU) for weight in weights)
        scales = torch.stack([each.max() for each in loaded if each is not None])
        found[stack] = names, scales
        unset = scales == 1
        problems = {"It is zero, negative or not finite.": ~((scales > 0) & scales.isfinite())}
        if unset.all():
            findings.add("input-scale-unset", names, "It is 1 for every expert.")
        else:
            problems["It is exactly 1, unlike its siblings: a placeholder for an expert that calibration missed."] = (
                unset
            )
        if stack != "down" and not unset.all() and f"{layer.name}.{model.family.norm}.weight" in model.weights:
            bound, amax = input_bound(model, layer, mlp), scales * fmt.coding.largest
            typical = float(bound.gain.abs().median()) / len(bound.gain) ** 0.5
            problems[f"It is far too large for inputs that cannot exceed {bound.amax:.3g}. Is it inverted?"] = (
                amax > 256 * bound.amax
            )
            problems[f"It is far too small for inputs of about {typical:.3g}."] = (amax < typical / 10) & (
                amax == amax.max()
            )
        for detail, where in problems.items():
            findings.add("input-scale-invalid", (names[at] for at in where.nonzero().flatten().tolist()), detail)

    if "gate" in found and "up" in found and len(found["gate"][0]) == len(found["up"][0]) and model.quantization:
        (names, up), gate = found["up"], found["gate"][1]
        blockwise = stored.format is not None and stored.format.coding.scale_type is not None
        compares = ["vllm", "sglang"] if model.quantization.dialect.name == "compressed-tensors" else []
        apart = ((gate - up).abs() > 1e-5).nonzero().flatten().tolist()
        findings.add(
            "input-scales-differ",
            (names[at] for at in apart),
            "It differs from gate's.",
            ["trtllm"] if blockwise else compares,
        )
