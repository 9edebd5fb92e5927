"""Finds a kernel that runs here for each kind of layer, and keeps the record of what ran.

A dry run prepares the check but never runs it, so only running it imports torch.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from moeconv.errors import MoeconvError
from moeconv.kernels.archs import arch_of
from moeconv.kernels.choice import KernelChoice, KernelLimit
from moeconv.kernels.failures import KernelFailure, KernelUnavailable, failures_explained
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.table import KERNELS
from moeconv.models.activation import Activation
from moeconv.numerics.formats import Format
from moeconv.progress import Progress

if TYPE_CHECKING:
    import torch

    from moeconv.models.experts import ExpertWeights
    from moeconv.numerics.tensor import Matrices

Validation = Literal["auto", "kernel", "weights"]
VALIDATIONS: tuple[Validation, ...] = get_args(Validation)


class LayerKind(NamedTuple):
    """All that decides which kernels can take a layer."""

    format: Format | None  # None is BF16
    activation: Activation
    has_biases: bool


class CheckedGroup(NamedTuple):
    """A group of experts that passed on a kernel."""

    kernel_id: str
    worst_error: float


@dataclass(frozen=True, repr=False)
class _HashedText:
    """A fingerprint hashes the `repr` of its parts. This part's is exactly `text`."""

    text: str

    def __repr__(self) -> str:
        return self.text


class KernelCheck:
    """Checks groups of experts on the best kernel that runs on the device.

    `validate` is one of `VALIDATIONS`. Where no kernel can run, `auto` says so and goes on, and `kernel` raises.
    `weights` tries none.
    """

    def __init__(self, validate: str, device: torch.device | str, choice: KernelChoice, progress: Progress) -> None:
        self._validate = validate
        self._device = device
        self._progress = progress
        self._choice = KernelChoice(choice.kernel, choice.arch or arch_of(device))
        self._candidates: dict[LayerKind, list[Kernel]] = {}  # the preferred one first
        self._runners: dict[Any, Any] = {}
        self._ran_here: set[Kernel] = set()
        self._expert_counts: Counter[Kernel] = Counter()
        self._worst_errors: dict[Kernel, float] = {}
        self._reasons_unchecked: list[str] = []

    @property
    def identity(self) -> object:
        """This check's part of the fingerprint by which a run is resumed.

        Unfinished conversions have stored the hash of this very text, so it must not follow renamings.
        """
        choice = f"KernelChoice(kernel={self._choice.kernel!r}, arch={self._choice.arch!r})"
        return _HashedText(f"({self._validate!r}, {choice})")

    def prepare(self, kind: LayerKind) -> None:
        """Find the kernels for a kind of layer. Call this before any work, so that `kernel` refuses at once."""
        if kind not in self._candidates:
            self._candidates[kind] = self._find_candidates(kind)

    def check(self, experts: ExpertWeights[Matrices], module: str, first_expert: int) -> CheckedGroup | None:
        """Check a group of the module's experts, which starts at `first_expert`. Return None if no kernel can run.

        A wrong output raises `GateError`. The result enters the record only when it is passed to `count`.
        """
        from moeconv.numerics.tensor import QuantizedTensor

        fmt = experts.up.format if isinstance(experts.up, QuantizedTensor) else None
        kind = LayerKind(fmt, experts.activation, has_biases=experts.down_bias is not None)
        self.prepare(kind)
        candidates = self._candidates[kind]
        while candidates:
            kernel = candidates[0]
            try:
                worst_error = self._run(kernel, experts, module, first_expert)
            except KernelFailure as failure:
                raise KernelFailure(
                    f"{module} could not be checked. {failure} To go without the kernel check, "
                    "convert with --validate weights, or verify with --device cpu."
                ) from failure
            except KernelUnavailable as cause:
                if kernel in self._ran_here:
                    raise MoeconvError(
                        f"{module}: {cause}, though it had before. Check the GPU, then retry."
                    ) from cause
                candidates.pop(0)
                if candidates:
                    self._progress.notice(f"{cause}. Trying {candidates[0].name}.")
                else:
                    self._go_without(f"{cause}. `moeconv kernels` shows what it needs")
            else:
                self._ran_here.add(kernel)
                return CheckedGroup(kernel.id, worst_error)
        return None

    def count(self, kernel_id: str, expert_count: int, worst_error: float) -> None:
        """Enter a checked group in the record. Another rank or an interrupted run may have checked it."""
        kernel = KERNELS[kernel_id]
        self._expert_counts[kernel] += expert_count
        self._worst_errors[kernel] = max(worst_error, self._worst_errors.get(kernel, 0.0))

    def outcomes(self) -> list[tuple[bool, str]]:
        """Return `(True, detail)` for each kernel that ran, then `(False, reason)` for layers that went unchecked."""
        outcomes = []
        for kernel, worst_error in self._worst_errors.items():
            # Programs read the kernel's label from the start of this text.
            detail = (
                f"{kernel.label} on {self._device_name()}: {self._expert_counts[kernel]:,} experts, "
                f"worst error {worst_error:.4f}, limit {kernel.tolerance} (kernel {kernel.name})"
            )
            outcomes.append((True, detail))
        return outcomes + [(False, reason) for reason in self._reasons_unchecked]

    def _find_candidates(self, kind: LayerKind) -> list[Kernel]:
        if self._validate == "weights":
            self._go_without("--validate weights was given")
            return []
        try:
            fitting = self._choice.fitting(kind.format, kind.activation, kind.has_biases)
        except KernelLimit as limit:
            self._go_without(str(limit))
            return []
        runnable = [kernel for kernel in fitting if kernel.unavailable(self._device) is None]
        if not runnable:
            preferred = fitting[0]
            reason = str(preferred.unavailable(self._device))
            if self._choice.kernel and self._choice.arch:
                reason = f"layout checked, kernel not run: for {preferred.name_and_label}, {reason}"
            self._go_without(reason)
        return runnable

    def _run(self, kernel: Kernel, experts: ExpertWeights[Matrices], module: str, first_expert: int) -> float:
        from moeconv.verification.checks.kernel import check_kernel

        if kernel not in self._ran_here:
            warning = kernel.first_call_warning(self._choice.arch)
            if warning:
                self._progress.notice(warning)
        with failures_explained(kernel):
            return float(check_kernel(kernel, experts, module, first_expert, self._runners).max())

    def _go_without(self, reason: str) -> None:
        reason = reason.strip().rstrip(".")
        if self._validate == "kernel":
            raise MoeconvError(f"--validate kernel needs a fused kernel, and none can run: {reason}.")
        if reason in self._reasons_unchecked:
            return
        self._reasons_unchecked.append(reason)
        if self._validate == "auto":
            self._progress.notice(f"No fused kernel will check these weights: {reason}.")

    def _device_name(self) -> str:
        if str(self._device) == "cpu":
            return "CPU"
        import torch

        return torch.cuda.get_device_name(self._device)
