"""One layer's packed experts, ready to run."""

import importlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.errors import MoeconvError, install_hint
from moeconv.kernels.flashinfer.failures import KernelUnavailable, calling
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.packing import Packed, Packing


class Caller(Protocol):
    """The module that calls one of FlashInfer's back ends."""

    def missing(self, device: torch.device) -> str | None:
        """What has to be installed besides FlashInfer."""

    def first_call(self, kernel: Kernel, arch: int) -> str | None:
        """A warning, if the first call may take long."""

    def entry_points(self, layer: "PackedLayer") -> list[str]:
        """The functions in `flashinfer.fused_moe` that take these weights."""

    def arguments(self, layer: "PackedLayer") -> dict[str, Any]: ...

    def run(self, layer: "PackedLayer", function: str, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor: ...


def caller(kernel: Kernel) -> Caller:
    return cast(Caller, importlib.import_module(f"{__package__}.flashinfer.{kernel.backend}"))


def unavailable(kernel: Kernel, device: torch.device) -> str | None:
    """Why the kernel cannot run on this device, and how to get it."""
    if device.type != "cuda":
        return f"the device is the CPU. Use an NVIDIA GPU, and {install_hint('gpu')}"
    arch = "{}{}".format(*torch.cuda.get_device_capability(device))
    if int(arch) not in kernel.archs:
        return f"this GPU is sm{arch}, and it needs {' or '.join(f'sm{each}' for each in kernel.archs)}"
    try:
        importlib.import_module("flashinfer.fused_moe")
    except Exception as error:  # a broken CUDA installation raises anything
        return f"FlashInfer does not import ({error}): {install_hint('gpu')}"
    try:
        with calling(kernel):
            return caller(kernel).missing(device)
    except KernelUnavailable as cause:
        return str(cause)


def first_call_warning(kernel: Kernel, arch: int) -> str | None:
    """A warning, if the kernel's first call may take long."""
    with calling(kernel):
        return caller(kernel).first_call(kernel, arch)


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """Call it, or pass `arguments` to the FlashInfer function named `function`, beside the inputs and routing."""

    kernel: Kernel
    packing: Packing
    tensors: Packed
    top_k: int = 1
    runners: dict[Any, Any] = field(default_factory=dict)  # FlashInfer's own objects, which layers may share

    @property
    def count(self) -> int:
        return len(self.tensors["fc1_weight"])

    @property
    def function(self) -> str:
        return caller(self.kernel).entry_points(self)[0]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        if self.kernel.static_inputs and "fc1_input_scale" not in self.tensors:
            raise MoeconvError(
                f"The kernel {self.kernel.id} needs input scales, and the checkpoint has none. "
                "Pass input_scales=(of FC1, of FC2)."
            )
        return caller(self.kernel).arguments(self)

    def __call__(self, tokens: Tensor, ids: Tensor, weights: Tensor, function: str | None = None) -> Tensor:
        """BF16 `[T, H]`, from tokens `[T, H]` and each token's experts and their weights, `[T, k]`."""
        sizes = self.packing.sizes
        tokens = tokens.bfloat16().contiguous()
        if sizes.padded_hidden > sizes.hidden:
            tokens = pad(tokens, (0, sizes.padded_hidden - sizes.hidden))
        with calling(self.kernel), torch.cuda.device_of(tokens):
            output = caller(self.kernel).run(self, function or self.function, tokens, ids.int(), weights.float())
        return output[:, : sizes.hidden]

    def refresh(self) -> None:
        """After `tensors` changed in place: recompute the derived scalars, in place too, so CUDA graphs stay valid."""
        fresh = caller(self.kernel).arguments(self)
        for name, value in self.arguments.items():
            pairs = zip(value, fresh[name], strict=True) if isinstance(value, list) else [(value, fresh[name])]
            for old, new in pairs:
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def per_expert(self, value: float) -> Tensor:
        return torch.full((self.count,), value, dtype=torch.float32, device=self.tensors["fc1_weight"].device)

    def scalars(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """FC1's input scale, which is one for the layer; then by expert its weight scale, and FC2's two."""
        names = ("fc1_global_scale", "fc2_input_scale", "fc2_global_scale")
        first_weight, second_input, second_weight = (self.tensors[name] for name in names)
        return self.tensors["fc1_input_scale"].max(), first_weight, second_input, second_weight
