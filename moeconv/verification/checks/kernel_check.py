"""Finds a kernel that runs here for each kind of layer, and keeps the record of what ran."""

from collections import Counter
from typing import Any

import torch

from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice, KernelLimit, arch_of
from moeconv.kernels.flashinfer.failures import KernelFailure, KernelUnavailable, failures_explained
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import first_call_warning, unavailable
from moeconv.kernels.table import KERNELS
from moeconv.models.activation import Activation
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.formats import Format
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.progress import Progress
from moeconv.verification.checks.kernel import check_kernel

VALIDATIONS = ("auto", "kernel", "weights")
LayerKind = tuple[Format | None, Activation, bool]  # the last says whether there are biases


class KernelCheck:
    def __init__(self, validate: str, device: torch.device | str, choice: KernelChoice, progress: Progress) -> None:
        self._validate, self._device, self._progress = validate, torch.device(device), progress
        self._choice = KernelChoice(choice.kernel, choice.arch or arch_of(device))
        self._candidates: dict[LayerKind, list[Kernel]] = {}
        self._runners: dict[Any, Any] = {}
        self._working: set[Kernel] = set()
        self._checked: Counter[Kernel] = Counter()
        self._worst: dict[Kernel, float] = {}
        self._reasons: list[str] = []

    def prepare(self, kind: LayerKind) -> None:
        """Before any work, so that `--validate kernel` refuses at once."""
        if kind in self._candidates:
            return
        self._candidates[kind] = []
        if self._validate == "weights":
            return self._go_without("--validate weights was given")
        try:
            fitting = self._choice.fitting(*kind)
        except KernelLimit as limit:
            return self._go_without(str(limit))
        self._candidates[kind] = [kernel for kernel in fitting if not unavailable(kernel, self._device)]
        if not self._candidates[kind]:
            asked = self._choice.kernel and self._choice.arch
            which = f"layout checked, kernel not run: for {fitting[0].label}, " if asked else ""
            self._go_without(f"{which}{unavailable(fitting[0], self._device)}")

    def check(self, experts: ExpertWeights[Matrices], module: str, first: int) -> tuple[str, float] | None:
        """The kernel's id and the worst expert's error, or None if none ran."""
        fmt = experts.up.format if isinstance(experts.up, QuantizedTensor) else None
        self.prepare(kind := (fmt, experts.activation, experts.down_bias is not None))
        candidates = self._candidates[kind]
        while candidates:
            kernel = candidates[0]
            try:
                worst = self._worst_error(kernel, experts, module, first)
            except KernelFailure as failure:
                raise KernelFailure(
                    f"{module} could not be checked. {failure} To go without the kernel check, "
                    "convert with --validate weights, or verify with --device cpu."
                ) from failure
            except KernelUnavailable as cause:
                if kernel in self._working:
                    raise MoeconvError(
                        f"{module}: {cause}, though it had before. Check the GPU, then retry."
                    ) from cause
                candidates.pop(0)
                if candidates:
                    self._progress.notice(f"{cause}. Trying {candidates[0].id}.")
                else:
                    self._go_without(f"{cause}. `moeconv kernels` shows what it needs")
            else:
                self._working.add(kernel)
                return kernel.id, worst
        return None

    def count(self, kernel_id: str, experts: int, worst: float) -> None:
        """Enter a check in the record. It may have been another rank's, or an interrupted run's."""
        kernel = KERNELS[kernel_id]
        self._checked[kernel] += experts
        self._worst[kernel] = max(worst, self._worst.get(kernel, 0.0))

    @property
    def identity(self) -> tuple[object, ...]:
        return self._validate, self._choice

    def outcomes(self) -> list[tuple[bool, str]]:
        """Whether a kernel ran, and the particulars."""
        ran = [
            f"{kernel.label} on {torch.cuda.get_device_name(self._device) if self._device.type == 'cuda' else 'CPU'}: "
            f"{self._checked[kernel]:,} experts, worst error {worst:.4f}, limit {kernel.tolerance}"
            for kernel, worst in self._worst.items()
        ]
        return [(True, detail) for detail in ran] + [(False, reason) for reason in self._reasons]

    def _worst_error(self, kernel: Kernel, experts: ExpertWeights[Matrices], module: str, first: int) -> float:
        if kernel not in self._working and (warning := first_call_warning(kernel, self._choice.arch or 0)):
            self._progress.notice(warning)
        with failures_explained(kernel):
            return float(check_kernel(kernel, experts, module, first, self._runners).max())

    def _go_without(self, reason: str) -> None:
        reason = reason.strip().rstrip(".")
        if self._validate == "kernel":
            raise MoeconvError(f"--validate kernel needs a fused kernel, and none can run: {reason}.")
        if reason not in self._reasons:
            self._reasons.append(reason)
            if self._validate == "auto":
                self._progress.notice(f"No fused kernel will check these weights: {reason}.")
