"""Finds the kernels that can take a layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.kernels.archs import arch_of, parse_arch
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.table import KERNELS, providers
from moeconv.models.activation import Activation
from moeconv.numerics.formats import Format

if TYPE_CHECKING:
    import torch

_USUAL_ARCH = 90


class KernelLimit(MoeconvError):
    """No kernel takes this layer here. It says nothing against the checkpoint."""


@dataclass(frozen=True)
class KernelChoice:
    """The kernel and the architecture that the user asked for. None leaves either open."""

    kernel: str | None = None  # a provider, or one kernel's id
    arch: int | None = None

    @classmethod
    def parse(cls, kernel: str | None, arch: str | int | None) -> KernelChoice:
        """Read `--kernel`, which is a provider or a kernel's name or id, and `--arch`."""
        return cls(
            kernel=_provider_or_id(kernel) if kernel else None,
            arch=None if arch is None else parse_arch(arch),
        )

    def fitting(self, fmt: Format | None, activation: Activation, biases: bool) -> list[Kernel]:
        """Return the allowed kernels that take such experts, the preferred one first.

        They need not be installed. If there is none, this raises `KernelLimit`, which names other choices that work.
        """
        for_format = [kernel for kernel in KERNELS.values() if kernel.takes(fmt)]
        capable = [kernel for kernel in for_format if kernel.limit(activation, biases) is None]
        fitting = [kernel for kernel in capable if self._allows(kernel)]
        if fitting:
            return fitting

        message = f"{self._subject()} takes these {fmt.name if fmt else 'bf16'} experts"
        if self.arch:
            message += f" on sm{self.arch}"
        limits = [str(kernel.limit(activation, biases)) for kernel in for_format if self._allows(kernel)]
        if limits:
            message += ": " + "; ".join(limits)
        message += ". That is a limit of the kernels, not a fault of the checkpoint."
        if capable:
            alternatives = dict.fromkeys(self._flags_for(kernel) for kernel in capable)
            message += f" Use {' or '.join(alternatives)}."
        raise KernelLimit(message)

    def _allows(self, kernel: Kernel) -> bool:
        if self.arch is not None and self.arch not in kernel.archs:
            return False
        return self.kernel is None or self.kernel in (kernel.provider, kernel.id)

    def _subject(self) -> str:
        if self.kernel is None:
            return "No kernel"
        if self.kernel in KERNELS:
            return f"No {KERNELS[self.kernel].name} kernel"
        return f"No {self.kernel} kernel"

    def _flags_for(self, kernel: Kernel) -> str:
        wanted = self.arch or _USUAL_ARCH
        nearest = min(kernel.archs, key=lambda arch: abs(arch - wanted))
        return f"--kernel {kernel.provider} --arch sm{nearest}"


def packing_choice(kernel: str | None, arch: str | None, device: torch.device | str) -> KernelChoice:
    """Read the choice for packed output. Its bytes suit one kernel on one architecture, so neither may stay open."""
    choice = KernelChoice.parse(kernel, arch or arch_of(device))
    if choice.kernel is None:
        raise MoeconvError(f"Say which kernel to pack for, with --kernel: {', '.join(providers())}.")
    if choice.arch is None:
        raise MoeconvError("Say which GPUs to pack for, with --arch: sm90, sm100 or sm120.")
    return choice


def _provider_or_id(text: str) -> str:
    # Ids are looked up first, so that the error for an unknown word lists only readable ones.
    normalized = text.strip().lower().replace("_", "-")
    for kernel_id in KERNELS:
        if kernel_id.lower() == normalized:
            return kernel_id
    ids_by_name = {kernel.name: kernel.id for kernel in KERNELS.values()}
    word = schema.choose(text, [*providers(), *ids_by_name], "The kernel")
    return ids_by_name.get(word, word)
