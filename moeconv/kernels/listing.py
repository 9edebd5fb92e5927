"""Lists the kernels, with what can run on this machine."""

from dataclasses import dataclass
from typing import Any

import torch

from moeconv.kernels.kernel import Kernel
from moeconv.kernels.table import DENSE_KERNELS, KERNELS
from moeconv.numerics.devices import choose_device


@dataclass(frozen=True)
class ListedKernel:
    """One kernel. The fields are the keys of `moeconv kernels --json`."""

    id: str
    name: str
    backend: str  # the provider
    weights: str
    inputs: str
    archs: tuple[int, ...]
    activations: tuple[str, ...]
    biases: bool
    hidden_multiple: int
    intermediate_multiple: int
    steps: dict[str, Any]
    tested: str
    unavailable: str | None  # why it cannot run here


def list_kernels(device: str | None = None) -> list[ListedKernel]:
    """Return the MoE kernels and the dense ones, sorted by id."""
    torch_device = choose_device(device)
    kernels = KERNELS | DENSE_KERNELS
    return [_listed(kernels[kernel_id], torch_device) for kernel_id in sorted(kernels)]


def _listed(kernel: Kernel, device: torch.device) -> ListedKernel:
    provider = kernel.provider
    if kernel.id in DENSE_KERNELS:
        provider = f"{kernel.options['function']} {provider}"
    return ListedKernel(
        id=kernel.id,
        name=kernel.name,
        backend=provider,
        weights=kernel.weights or "bf16",
        inputs=kernel.inputs,
        archs=kernel.archs,
        activations=kernel.activations,
        biases=kernel.biases,
        hidden_multiple=kernel.layout.hidden_multiple,
        intermediate_multiple=kernel.layout.intermediate_multiple,
        steps=kernel.layout.describe(),
        tested=f"ran on {kernel.tested_on}" if kernel.tested_on else "layout checked, kernel not run",
        unavailable=kernel.unavailable(device),
    )
