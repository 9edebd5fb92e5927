"""Runs a fused kernel on a group of experts, and compares each expert's output with the float32 reference."""

from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import GateError
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer
from moeconv.kernels.packing import Packing
from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.moe import expert_outputs
from moeconv.numerics.formats import all_formats
from moeconv.numerics.tensor import Matrices, dequantize
from moeconv.verification.checks.mistakes import misreadings
from moeconv.verification.checks.probes import TOKENS_PER_EXPERT, Probes, make_probes, relative_errors

# The kernel's FC2 input may be a little larger than the reference's, and must not be clipped.
_HEADROOM = 1.25
# Experts may share FC2's input scale if their own lie within this many octaves. FP8's normal numbers span 14.
_SHARED_OCTAVES = 4


def check_kernel(
    kernel: Kernel,
    experts: ExpertWeights[Matrices],
    module: str,
    first_expert: int = 0,
    runners: dict[Any, Any] | None = None,
) -> Tensor:
    """Run every entry point of the kernel, and return each expert's worst relative L2 error, as `[E]`.

    This raises `GateError` if an error exceeds the kernel's tolerance, or if two entry points disagree. The message
    names `module`, and numbers the experts from `first_expert`.
    """
    count = experts.count
    experts = _repeated_to_multiple(experts, kernel.experts_multiple)
    probes = make_probes(experts.map(dequantize))
    layer = packed_for_probes(kernel, experts, probes, runners)
    outputs = _run_in_bands(layer, probes) if kernel.shares_fc2_scale else _run_entry_points(layer, probes)

    errors_by_function = []
    for function, output in outputs.items():
        errors = probes.errors(output)[:count].cpu()
        failed_count = int((errors > kernel.tolerance).sum())
        if failed_count:
            worst = int(errors.argmax())
            raise GateError(
                f"{module}, expert {first_expert + worst}: {function}, kernel {kernel.name}, is {errors[worst]:#.3g} "
                f"off the reference, and the limit is {kernel.tolerance}. {failed_count} of the {count} experts in "
                f"this group fail. {_diagnose(kernel, experts, probes, output, worst)}"
            )
        errors_by_function.append(errors)

    agreement_limit = kernel.tolerance / 2
    for function, other in combinations(outputs, 2):
        distances = probes.relative_size(outputs[other].float() - outputs[function])[:count]
        if (distances > agreement_limit).any():
            raise GateError(
                f"{module}, expert {first_expert + int(distances.argmax())}: {function} and {other} are "
                f"{distances.max():.3f} apart on the same weights, and the limit is {agreement_limit}. "
                f"Report this to the makers of the kernel {kernel.name}."
            )
    return torch.stack(errors_by_function).amax(0)


def packed_for_probes(
    kernel: Kernel, experts: ExpertWeights[Matrices], probes: Probes, runners: dict[Any, Any] | None = None
) -> PackedLayer:
    """Pack the experts with input scales that suit the probes, since a checkpoint's own suit real text."""
    if kernel.static_inputs:
        largest = all_formats()[kernel.inputs].coding.largest
        fc1_scale = (probes.tokens.abs().amax() / largest).expand(experts.count)
        fc2_scale = (probes.hidden_amax * _HEADROOM / largest).where(probes.hidden_amax > 0, 1.0)
        experts = replace(experts, input_scale=fc1_scale, down_input_scale=fc2_scale)
    packing = Packing.of(kernel.layout, experts)
    return PackedLayer(kernel, packing, packing.pack(experts), runners={} if runners is None else runners)


def _repeated_to_multiple(experts: ExpertWeights[Matrices], multiple: int) -> ExpertWeights[Matrices]:
    """Append copies of the first experts until their number is a multiple of `multiple`."""
    missing = -experts.count % multiple
    if missing == 0:
        return experts
    indices = torch.arange(experts.count + missing, device=experts.up.device) % experts.count
    return experts.map_tensors(lambda tensor: tensor[indices])


def _run_entry_points(layer: PackedLayer, probes: Probes) -> dict[str, Tensor]:
    """Send each token to its own expert alone, and return each entry point's output `[E * T, H]`."""
    tokens = probes.tokens.flatten(0, 1)
    ids = (torch.arange(len(tokens), device=tokens.device) // TOKENS_PER_EXPERT)[:, None]
    weights = torch.ones_like(ids)
    return {function: layer(tokens, ids, weights, function) for function in layer.kernel.caller.entry_points(layer)}


def _run_in_bands(layer: PackedLayer, probes: Probes) -> dict[str, Tensor]:
    """Run once for each band of experts whose inputs to FC2 are of a like size, and join the outputs.

    Under one scale for all, a faint expert's input would round to zero, and the expert would be blamed for it.
    """
    scales = layer.tensors["fc2_input_scale"]
    bands = ((scales.max().log2() - scales.log2()) / _SHARED_OCTAVES).floor().nan_to_num()
    outputs: dict[str, Tensor] = {}
    for band in bands.unique():
        members = bands == band
        tensors = layer.tensors | {"fc2_input_scale": scales[members].max().expand(layer.count)}
        rows = members.repeat_interleave(TOKENS_PER_EXPERT)[:, None]
        for function, output in _run_entry_points(replace(layer, tensors=tensors), probes).items():
            outputs[function] = output.where(rows, outputs.get(function, output))
    return outputs


def _diagnose(kernel: Kernel, experts: ExpertWeights[Matrices], probes: Probes, output: Tensor, index: int) -> str:
    """Name the mistake under which the reference gives what the kernel gave for the expert `index`."""
    selection = slice(index, index + 1)
    expert = experts.map_tensors(lambda tensor: tensor[selection])
    probe = probes.select(selection)
    actual = output.reshape(probes.expected.shape)[selection].float()
    if not actual.any():
        return "Its output is all zeros: the kernel sees a dead expert, or scales of zero."

    best_error = torch.inf
    best_mistake = None
    for misreading in misreadings(expert, kernel.layout):
        mistaken_output = expert_outputs(misreading.experts.map(dequantize), probe.tokens)
        error = float(relative_errors(actual, mistaken_output))
        if error < best_error:
            best_error = error
            best_mistake = misreading.mistake
    # A mistake must explain the output nearly as well as a valid run, and much better than the right weights do.
    if best_error <= 2 * kernel.tolerance and best_error < float(probe.errors(actual)) / 2:
        return f"One known mistake explains its output, to {best_error:.3f}: {best_mistake}."

    best_factor = (actual.double() * probe.expected).sum() / probe.expected.double().square().sum()
    if probe.errors(actual / best_factor) <= kernel.tolerance:
        return f"Its output is {best_factor:.4g} times the reference's: a scale is wrong."
    return "No known mistake explains its output."
