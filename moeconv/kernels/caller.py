"""What moeconv needs from the code that calls a library's kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from moeconv.errors import install_hint
from moeconv.kernels.archs import arch_of

if TYPE_CHECKING:
    from collections.abc import Mapping
    from contextlib import AbstractContextManager
    from pathlib import Path

    import torch
    from torch import Tensor

    from moeconv.kernels.kernel import Kernel
    from moeconv.kernels.layer import Batch, PackedLayer


class Caller(ABC):
    """Calls the kernels of one provider. It alone knows that library's imports, errors and names for tensors.

    Planning reads the table of kernels, so a caller imports torch and its library only inside its methods.
    """

    provider: str  # the word with which `--kernel` chooses any of its kernels
    autotuner: Autotuner | None = None  # without one, `bench` times only the default tactic

    @abstractmethod
    def unavailable(self, kernel: Kernel, device: torch.device | str) -> str | None:
        """Say why the kernel cannot run on this device and how to get it, or return None if it can run."""

    @abstractmethod
    def entry_points(self, layer: PackedLayer) -> list[str]:
        """Name the library's functions that take this layer, the preferred one first. The kernel check runs all."""

    @abstractmethod
    def arguments(self, layer: PackedLayer) -> dict[str, Any]:
        """Return the layer's tensors and the scalars derived from them, under the library's names for them."""

    @abstractmethod
    def run(self, layer: PackedLayer, function: str, batch: Batch) -> Tensor:
        """Call one entry point, and return its BF16 output `[T, H]`, which may still be padded."""

    def first_call_warning(self, kernel: Kernel, arch: int | None) -> str | None:
        """Return a warning for the user if the first call may take long."""
        return None

    def known_cause(self, error: Exception) -> str | None:
        """Return the cause if this error means a limit of the kernel or a missing installation.

        A run goes on unchecked after such an error, so return None for any that you do not recognise.
        """
        return None


class Autotuner(ABC):
    """A library's search for the fastest tactic of a kernel."""

    cache_file: str  # the name under which `bench` saves the result

    @abstractmethod
    def reset(self) -> None:
        """Forget earlier results, so that the next calls take the default tactic."""

    @abstractmethod
    def tuned(self, layer: PackedLayer, batches: Mapping[int, Batch], cache: Path) -> AbstractContextManager[None]:
        """Tune the layer on a batch for each token count. Calls inside the context take the best tactics."""


def wrong_device(kernel: Kernel, device: torch.device | str) -> str | None:
    """Say why this device is not a GPU that the kernel runs on, or return None if it is one."""
    arch = arch_of(device)
    if arch is None:
        return f"the device is the CPU. Use an NVIDIA GPU, and {install_hint('gpu')}"
    if arch not in kernel.archs:
        needed = " or ".join(f"sm{supported}" for supported in kernel.archs)
        return f"this GPU is sm{arch}, and it needs {needed}"
    return None
