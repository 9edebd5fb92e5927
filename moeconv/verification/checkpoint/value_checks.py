"""Runs the three checks of `verify` that read weights: the values, the source and the kernel."""

import torch

from moeconv.kernels.choice import KernelChoice
from moeconv.models.budget import Budget
from moeconv.models.model import Model
from moeconv.progress import Progress
from moeconv.report import Check
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.input_scales import count_unbounded_mlps
from moeconv.verification.checkpoint.kv_scales import compare_kv_scales
from moeconv.verification.checkpoint.settings import compare_settings
from moeconv.verification.checkpoint.side_files import compare_side_files
from moeconv.verification.checkpoint.source import SourceComparison
from moeconv.verification.checkpoint.sweep import Sweep
from moeconv.verification.checks.kernel_check import KernelCheck

_UNLIKE_THE_SOURCE = ("weights-differ", "halves-exchanged", "nibbles-exchanged", "offset-twice", "awq-order")


def run_value_checks(
    model: Model, source: Model | None, findings: Findings, *, device: torch.device, progress: Progress
) -> list[Check]:
    """Downloads the weights if need be, adds what is wrong with them to `findings`, and says which checks ran."""
    model.checkpoint.files.fetch(model.checkpoint.shards)
    comparison = None
    if source is None:
        source_check = Check("source", False, "no --source was given")
    else:
        compared = _compare_files(model, source, findings)
        if _is_rotated(model) != _is_rotated(source):
            rotated = "the checkpoint" if _is_rotated(model) else "the source"
            reason = f"the weights cannot be compared, as only {rotated} declares a rotation; {compared}"
            source_check = Check("source", False, reason)
        else:
            source_check = Check("source", True, f"every tensor against the source's; {compared}")
            source.checkpoint.files.fetch(source.checkpoint.shards)
            comparison = SourceComparison(model, source, findings)
            comparison.check_names()
            compare_kv_scales(model, source, findings)
            comparison.follow_folding()

    kernel_check = KernelCheck("auto", device, KernelChoice(), Progress())
    Sweep(model, findings, device, kernel_check, Budget.of(model, device.type), comparison).run(progress)
    if comparison and not findings.has(*_UNLIKE_THE_SOURCE):
        # The source's weights have the same odd sizes, so no scale is wrong.
        findings.discard("weights-implausible")

    values_check = Check("values", True, _values_coverage(model))
    kernel_checks = [Check("kernel", ran, detail) for ran, detail in kernel_check.outcomes()]
    if not kernel_checks:
        ran = findings.has("kernel-mismatch")
        kernel_checks = [Check("kernel", ran, "it stopped at the first fault in the values")]
    return [values_check, source_check, *kernel_checks]


def _compare_files(model: Model, source: Model, findings: Findings) -> str:
    """Returns what was compared, in words."""
    ours, theirs = model.checkpoint, source.checkpoint
    if ours.layout != theirs.layout:
        return f"{ours.layout.config} and {theirs.layout.config} could not be compared, nor could the side files"
    compare_settings(ours.config, theirs.config, ours.layout.config, findings)
    compare_side_files(model, source, findings)
    return "the settings and the side files were compared"


def _values_coverage(model: Model) -> str:
    coverage = f"every value of {len(model.checkpoint.tensors):,} tensors"
    if unbounded := count_unbounded_mlps(model):
        coverage += f"; no known norm feeds {unbounded:,} MLPs, so the size of their input scales was not judged"
    return coverage


def _is_rotated(model: Model) -> bool:
    return model.quantization is not None and model.quantization.is_rotated
