"""What is known of a kernel before it runs."""

from dataclasses import dataclass, field
from typing import Any, Literal

from moeconv.kernels.layout import Layout
from moeconv.models.activation import Activation
from moeconv.numerics.formats import Format, all_formats

Inputs = Literal["bf16", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4"]
# FlashInfer's `ActivationType`.
ACTIVATION_TYPES = {"swiglu": 3, "clamped-swiglu": 3, "relu2": 6, "geglu": 8}


@dataclass(frozen=True, eq=False)
class Kernel:
    id: str
    backend: str
    weights: str | None  # a format whose coding it takes; None is BF16
    inputs: Inputs  # what its GEMMs multiply the weights with
    archs: tuple[int, ...]
    layout: Layout
    tolerance: float  # of the gate: one expert's relative L2 error
    activations: tuple[str, ...] = ("swiglu", "clamped-swiglu", "relu2", "geglu")
    biases: bool = False
    static_inputs: bool = False  # it needs input scales
    experts_multiple: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # for its back end's call

    @property
    def provider(self) -> str:
        return self.backend

    @property
    def name(self) -> str:
        """The name that users read, such as `cutile-nvfp4-bf16`."""
        words = [self.provider, self.weights or "bf16"]
        if self.inputs != words[-1]:
            words.append(self.inputs)
        variant = self.id.partition("-")[2]
        if variant in ("sm120", "shuffled", "blocked"):
            words.append(variant)
        return "-".join(words)

    @property
    def label(self) -> str:
        return f"{self.id} ({self.backend}, {self.weights or 'bf16'} x {self.inputs})"

    def takes(self, fmt: Format | None) -> bool:
        return (fmt and fmt.coding) == (self.weights and all_formats()[self.weights].coding)

    def limit(self, activation: Activation, biases: bool) -> str | None:
        """Why it cannot compute such experts, if so. Any size is reached by padding."""
        if activation.kind not in self.activations:
            return f"{self.id} has no {activation.kind} activation"
        return f"{self.id} takes no biases" if biases and not self.biases else None
