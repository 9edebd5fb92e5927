"""What is known of a kernel before it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from moeconv.kernels.caller import Caller
from moeconv.kernels.failures import KernelUnavailable, calling
from moeconv.kernels.layout import Layout
from moeconv.models.activation import Activation, ActivationKind
from moeconv.numerics.formats import Format, all_formats

if TYPE_CHECKING:
    import torch

InputType = Literal["bf16", "fp8", "fp8-token", "fp8-block", "mxfp8", "nvfp4", "mxfp4"]

# The largest relative L2 error of one expert in the kernel check. Most of it comes from rounding FC2's input, so it
# follows the input type. docs/validation.md gives the measured errors.
_TOLERANCES = {
    "bf16": 0.02,
    "fp8": 0.06,
    "fp8-token": 0.06,
    "fp8-block": 0.06,
    "mxfp8": 0.06,
    "nvfp4": 0.2,
    "mxfp4": 0.25,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """One row of the table of kernels.

    Attributes:
        id: The short key that packed checkpoints and journals store. It never changes.
        name: What users read, such as `cutlass-nvfp4`.
        caller: The code that calls it.
        weights: A format whose coding it takes, or None for BF16.
        inputs: The type that its GEMMs multiply the weights with.
        archs: The GPU architectures that it runs on.
        layout: How it wants the weights arranged.
        activations: The activation functions that it computes.
        biases: Whether it takes biases.
        static_inputs: Whether it needs input scales.
        shares_fc2_scale: Whether all experts take the largest of FC2's input scales, as they always do of FC1's.
        experts_multiple: The number of experts must be a multiple of this.
        own_tolerance: Replaces the tolerance that follows from the input type.
        tested_on: The GPU on which it has run, if any.
        options: Settings that only its caller reads.
    """

    id: str
    name: str
    caller: Caller
    weights: str | None
    inputs: InputType
    archs: tuple[int, ...]
    layout: Layout
    activations: tuple[ActivationKind, ...] = (
        "swiglu",
        "clamped-swiglu",
        "relu2",
        "geglu",
        "late-clamp-swiglu",
        "situ",
    )
    biases: bool = False
    static_inputs: bool = False
    shares_fc2_scale: bool = False
    experts_multiple: int = 1
    own_tolerance: float | None = None
    tested_on: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def provider(self) -> str:
        """The group of kernels that it belongs to, such as `cutlass`."""
        return self.caller.provider

    @property
    def backend(self) -> str:
        """The provider, under the name that earlier releases gave it."""
        return self.provider

    @property
    def tolerance(self) -> float:
        """The largest relative L2 error that the kernel check allows one expert."""
        if self.own_tolerance is not None:
            return self.own_tolerance
        return _TOLERANCES[self.inputs]

    @property
    def label(self) -> str:
        """The id and the types, such as `T5 (trtllm, nvfp4 x nvfp4)`. Programs look for this text in reports."""
        return f"{self.id} ({self.provider}, {self.weights or 'bf16'} x {self.inputs})"

    @property
    def name_and_label(self) -> str:
        """The text for a message that users read and that a report may store too."""
        return f"{self.name} / {self.label}"

    def takes(self, fmt: Format | None) -> bool:
        """Return whether it takes weights in this format. None is BF16."""
        if fmt is None or self.weights is None:
            return fmt is None and self.weights is None
        return fmt.coding == all_formats()[self.weights].coding

    def limit(self, activation: Activation, biases: bool) -> str | None:
        """Say why it cannot compute such experts, or return None. Sizes are no limit, since packing pads them."""
        if activation.kind not in self.activations:
            return f"{self.name} has no {activation.kind} activation"
        if activation.kind == "situ" and activation.up_limit is None:
            return f"{self.name} has no situ activation that leaves up unbounded"
        if biases and not self.biases:
            return f"{self.name} takes no biases"
        return None

    def unavailable(self, device: torch.device | str) -> str | None:
        """Say why it cannot run on this device and how to get it, or return None if it can run."""
        try:
            with calling(self):
                return self.caller.unavailable(self, device)
        except KernelUnavailable as cause:
            return str(cause)

    def first_call_warning(self, arch: int | None) -> str | None:
        """Return a warning for the user if its first call on this architecture may take long."""
        with calling(self):
            return self.caller.first_call_warning(self, arch)
