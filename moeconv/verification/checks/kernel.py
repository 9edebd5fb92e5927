"""Runs a fused kernel on a group of experts, and compares each expert's output with the float32 reference."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import GateError
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer, caller
from moeconv.kernels.packing import Packing
from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.moe import expert_outputs
from moeconv.numerics.formats import all_formats
from moeconv.numerics.tensor import Matrices, dequantize
from moeconv.verification.checks.mistakes import misreadings
from moeconv.verification.checks.probes import TOKENS_PER_EXPERT, Probes, make_probes


def check_kernel(
    kernel: Kernel, experts: ExpertWeights[Matrices], module: str, first: int = 0, runners: dict[Any, Any] | None = None
) -> Tensor:
    """Each expert's error. Raises `GateError` if one is over the kernel's tolerance. `first` numbers the experts."""
    count = experts.count
    if extra := -count % kernel.experts_multiple:
        repeated = torch.arange(count + extra, device=experts.up.device) % count
        experts = experts.map_tensors(lambda tensor: tensor[repeated])
    probes = make_probes(experts.map(dequantize))
    layer = packed_for_probes(kernel, experts, probes, runners)
    tokens = probes.tokens.flatten(0, 1)
    ids = (torch.arange(len(tokens), device=tokens.device) // TOKENS_PER_EXPERT)[:, None]

    outputs = {name: layer(tokens, ids, torch.ones_like(ids), name) for name in caller(kernel).entry_points(layer)}
    errors = {name: probes.errors(output)[:count].cpu() for name, output in outputs.items()}
    for name, error in errors.items():
        if (failed := error > kernel.tolerance).any():
            worst = int(error.argmax())
            raise GateError(
                f"{module}, expert {first + worst}: {name}, kernel {kernel.label}, is {error[worst]:#.3g} off the "
                f"reference, and the limit is {kernel.tolerance}. {int(failed.sum())} of the {count} experts in this "
                f"group fail. {diagnose(kernel, experts, probes, outputs[name], worst)}"
            )
    if len(outputs) == 2:
        routed, self_routing = outputs.values()
        apart = probes.errors(probes.expected + (self_routing.float() - routed).view_as(probes.expected))[:count]
        if (apart > kernel.tolerance / 2).any():
            raise GateError(
                f"{module}, expert {first + int(apart.argmax())}: {' and '.join(outputs)} are {apart.max():.3f} apart "
                f"on the same weights, and the limit is {kernel.tolerance / 2}. Report this to FlashInfer."
            )
    return torch.stack(list(errors.values())).amax(0)


def packed_for_probes(
    kernel: Kernel, experts: ExpertWeights[Matrices], probes: Probes, runners: dict[Any, Any] | None = None
) -> PackedLayer:
    """A checkpoint's input scales suit real text. The probes get their own."""
    if kernel.static_inputs:
        largest = all_formats()[kernel.inputs].coding.largest
        first = (probes.tokens.abs().amax() / largest).expand(experts.count)
        second = (probes.hidden_amax * 1.25 / largest).where(probes.hidden_amax > 0, 1.0)
        experts = replace(experts, input_scale=first, down_input_scale=second)
    packing = Packing.of(kernel.layout, experts)
    return PackedLayer(kernel, packing, packing.pack(experts), runners={} if runners is None else runners)


def diagnose(kernel: Kernel, experts: ExpertWeights[Matrices], probes: Probes, output: Tensor, index: int) -> str:
    """Name the mistake under which the reference gives what the kernel gave for this expert."""
    chosen = slice(index, index + 1)
    one = Probes(*(value[chosen] for value in vars(probes).values()))
    actual = output.reshape(probes.expected.shape)[chosen].float()
    if not actual.any():
        return "Its output is all zeros: the kernel sees a dead expert, or scales of zero."
    candidates: dict[float, str] = {}
    for name, seen in misreadings(experts.map_tensors(lambda tensor: tensor[chosen]), kernel.layout):
        error = float(one.errors(actual, expert_outputs(seen.map(dequantize), one.tokens)))
        candidates[error] = candidates.get(error, name)
    if candidates and (best := min(candidates)) <= 2 * kernel.tolerance and best < float(one.errors(actual)) / 2:
        return f"One known mistake explains its output, to {best:.3f}: {candidates[best]}."
    factor = (actual.double() * one.expected).sum() / one.expected.double().square().sum()
    if one.errors(actual / factor) <= kernel.tolerance:
        return f"Its output is {factor:.4g} times the reference's: a scale is wrong."
    return "No known mistake explains its output."
