"""The table of kernels, with what can run on this machine."""

from typing import Any

from moeconv.kernels.layer import unavailable
from moeconv.kernels.table import DENSE_KERNELS, KERNELS, RUN_ON
from moeconv.numerics.devices import choose_device


def kernel_matrix(device: str | None = None) -> list[dict[str, Any]]:
    where = choose_device(device)
    return [
        {
            "id": kernel.id,
            "backend": kernel.backend if kernel.id in KERNELS else f"mm_mxfp8 {kernel.backend}",
            "weights": kernel.weights or "bf16",
            "inputs": kernel.inputs,
            "archs": kernel.archs,
            "activations": kernel.activations,
            "biases": kernel.biases,
            "hidden_multiple": kernel.layout.hidden_multiple,
            "intermediate_multiple": kernel.layout.intermediate_multiple,
            "steps": kernel.layout.describe(),
            "tested": "ran on an H100" if set(RUN_ON) & set(kernel.archs) else "layout checked, kernel not run",
            "unavailable": unavailable(kernel, where),
        }
        for _, kernel in sorted((KERNELS | DENSE_KERNELS).items())
    ]
