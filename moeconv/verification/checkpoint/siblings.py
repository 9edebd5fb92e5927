"""Finds experts and layers whose size, beside their siblings', suggests a wrong scale.

A matrix's size here is the root mean square (RMS) of its weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checks.runs import true_indices

# Trained experts of one layer differ by a factor of two or three, and layers by somewhat more.
_MOST_EXPERT_RATIO = 12.0
_MOST_LAYER_RATIO = 30.0
_LEAST_PLAUSIBLE_RMS = 1e-7
_MOST_PLAUSIBLE_RMS = 100.0
_AS_GOOD_AS_ZERO = 1e-12  # Formats with float scales store such weights as zeros.
_SHORTEST_BLOCK = 16


@dataclass(frozen=True)
class MlpSizes:
    """The measured sizes of one MLP, or of one layer's routed experts."""

    mlp: MlpSpec
    rms: dict[str, Tensor]  # By projection: `[experts]`, on the CPU.


def check_expert_sizes(sizes: Sequence[MlpSizes], model: Model, findings: Findings) -> None:
    """Adds findings for dead experts, and for experts or layers that are far larger or smaller than their like.

    A matrix that seems too large is read again from `model`. If single outliers explain its size, its entry in `sizes`
    is overwritten with the size of the rest.
    """
    _discount_outliers(sizes, model)
    _compare_sizes(sizes, findings)


def _compare_sizes(sizes: Sequence[MlpSizes], findings: Findings) -> None:
    usual_rms = {}
    for (role, projection), layers in _by_role_and_projection(sizes).items():
        medians = torch.tensor([_median(layer.rms[projection]) for layer in layers])
        usual_rms[role, projection] = float(medians.nanmedian())

    for layer in sizes:
        mlp = layer.mlp
        is_zero = (torch.stack(list(layer.rms.values())) < _AS_GOOD_AS_ZERO).any(0)
        if is_zero.all() and mlp.count > 1:
            findings.add("weights-implausible", mlp.module, "Every expert of the layer is zero.")
            continue
        _compare_experts(layer, is_zero, findings)
        for projection, rms in layer.rms.items():
            median = _median(rms)
            usual = usual_rms[mlp.role, projection]
            is_absurd = median < _LEAST_PLAUSIBLE_RMS or median > _MOST_PLAUSIBLE_RMS
            if is_absurd or max(median / usual, usual / median) > _MOST_LAYER_RATIO:
                detail = f"Its {projection} weights have an RMS of {median:.3g}; the usual layer's is {usual:.3g}."
                findings.add("weights-implausible", mlp.module, detail)


def _compare_experts(layer: MlpSizes, is_zero: Tensor, findings: Findings) -> None:
    """Compares each expert with its layer's median. `is_zero` marks those that have a matrix of zeros."""
    ratios = {projection: rms / _median(rms) for projection, rms in layer.rms.items()}
    # Weight decay leaves an unused expert tiny in every projection, whereas a wrong scale shrinks only one.
    is_tiny = (torch.stack(list(ratios.values())) < 1 / _MOST_EXPERT_RATIO).all(0)
    is_dead = is_zero | is_tiny
    dead_experts = [f"{layer.mlp.module}.{expert}" for expert in true_indices(is_dead)]
    findings.add("expert-zero", dead_experts, "Its weights are zero, or nearly.")

    for projection, ratio in ratios.items():
        is_far_off = (ratio > _MOST_EXPERT_RATIO) | (ratio < 1 / _MOST_EXPERT_RATIO)
        for expert in true_indices(is_far_off & ~is_dead & layer.rms[projection].isfinite()):
            module = layer.mlp.modules(projection, range(expert, expert + 1))
            detail = f"Its weights are {ratio[expert]:.3g} times as large as its siblings'."
            findings.add("weights-implausible", module, detail)


def _discount_outliers(sizes: Sequence[MlpSizes], model: Model) -> None:
    """Where a matrix is too large only because of single weights, puts the size of the rest in its place.

    A wrong scale enlarges at least a whole block, so it still shows without each block's largest weight.
    """
    for (_, projection), layers in _by_role_and_projection(sizes).items():
        model_median = _median(torch.cat([layer.rms[projection] for layer in layers]))
        for layer in layers:
            rms = layer.rms[projection]
            usual = min(model_median, _median(rms))
            for expert in true_indices(rms > min(_MOST_EXPERT_RATIO * usual, _MOST_PLAUSIBLE_RMS)):
                weights = model.stored(layer.mlp).load(model.folder, range(expert, expert + 1), CPU)
                rest = _rms_without_block_peaks(dequantize(weights.projections[projection])[0])
                if rest > _MOST_PLAUSIBLE_RMS:
                    break  # The whole layer is at fault, and reading all of it again would add nothing.
                if usual / _MOST_EXPERT_RATIO < rest < rms[expert] / 2:
                    rms[expert] = rest


def _by_role_and_projection(sizes: Sequence[MlpSizes]) -> dict[tuple[str, str], list[MlpSizes]]:
    """Groups the layers that can be compared: routed experts with routed ones, and dense MLPs with dense ones."""
    groups: dict[tuple[str, str], list[MlpSizes]] = defaultdict(list)
    for layer in sizes:
        for projection in layer.rms:
            groups[layer.mlp.role, projection].append(layer)
    return groups


def _median(rms: Tensor) -> float:
    """The median size of the live experts, or else of those above zero. It is NaN if all are zero."""
    live = rms[rms >= _LEAST_PLAUSIBLE_RMS]
    if len(live) > 0:
        return float(live.median())
    return float(rms[rms > 0].median())


def _rms_without_block_peaks(matrix: Tensor) -> float:
    padding = -matrix.shape[1] % _SHORTEST_BLOCK
    blocks = pad(matrix.abs().double(), (0, padding)).reshape(-1, _SHORTEST_BLOCK)
    without_peaks = blocks.scatter(1, blocks.argmax(1, keepdim=True), 0.0)
    return float(without_peaks.square().mean().sqrt())
