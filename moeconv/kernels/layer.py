"""One layer's packed experts, ready to run."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.errors import MoeconvError
from moeconv.kernels.failures import calling
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.packing import Packed, Packing
from moeconv.models.experts import ExpertWeights
from moeconv.numerics.tensor import Matrices


class Batch(NamedTuple):
    """Tokens and their routing."""

    tokens: Tensor  # BF16 [T, H]
    ids: Tensor  # int32 [T, k]: each token's experts
    weights: Tensor  # float32 [T, k]: their routing weights


class StaticScales(NamedTuple):
    """The float32 scales of a layer with static inputs. A real value is a stored one times its scale."""

    fc1_input: Tensor  # a scalar, since all experts take the same quantized tokens
    fc1_weight: Tensor  # [E]
    fc2_input: Tensor  # [E]
    fc2_weight: Tensor  # [E]


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """One layer's routed experts in a kernel's layout.

    Call it, or pass `arguments` to the function named `function` yourself, beside the inputs and the routing.

    Attributes:
        kernel: The kernel that it is packed for.
        packing: The kernel's layout, bound to this layer's format and sizes.
        tensors: The packed tensors, under names such as `fc1_weight` and `fc2_scale`.
        top_k: How many experts each token goes to.
        runners: Objects that the kernel's caller keeps between calls. Layers may share this dict.
    """

    kernel: Kernel
    packing: Packing
    tensors: Packed
    top_k: int = 1
    runners: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, kernel: Kernel, experts: ExpertWeights[Matrices], top_k: int) -> Self:
        """Pack experts that are in memory.

        Args:
            kernel: The kernel to pack for.
            experts: The experts, in a format that the kernel takes.
            top_k: How many experts each token goes to.

        Returns:
            The layer, on the experts' device.
        """
        packing = Packing.of(kernel.layout, experts)
        return cls(kernel, packing, packing.pack(experts), top_k)

    @property
    def count(self) -> int:
        """The number of experts."""
        return len(self.tensors["fc1_weight"])

    @property
    def function(self) -> str:
        """The name of the function that takes `arguments`. FlashInfer's are in `flashinfer.fused_moe`."""
        return self.kernel.caller.entry_points(self)[0]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The weights and the scalars derived from them, as keyword arguments of `function`.

        Raises:
            MoeconvError: The kernel needs input scales, and the layer has none.
        """
        if self.kernel.static_inputs and "fc1_input_scale" not in self.tensors:
            raise MoeconvError(
                f"The kernel {self.kernel.name} needs input scales, and the checkpoint has none. "
                "Pass input_scales=(fc1_scale, fc2_scale)."
            )
        return self.kernel.caller.arguments(self)

    def __call__(self, tokens: Tensor, ids: Tensor, weights: Tensor, function: str | None = None) -> Tensor:
        """Run the experts. The tokens are padded and quantized as the kernel needs.

        Args:
            tokens: The hidden states `[T, H]`.
            ids: Each token's experts, `[T, k]`.
            weights: Their routing weights, `[T, k]`.
            function: Another of the kernel's entry points, in place of `self.function`.

        Returns:
            Each token's weighted sum of its experts' outputs, as BF16 `[T, H]`.

        Raises:
            MoeconvError: The kernel cannot run here, or it failed. Such an error is a `RuntimeError` too.
        """
        sizes = self.packing.sizes
        tokens = tokens.bfloat16().contiguous()
        if sizes.padded_hidden > sizes.hidden:
            tokens = pad(tokens, (0, sizes.padded_hidden - sizes.hidden))
        with calling(self.kernel), torch.cuda.device_of(tokens):
            batch = Batch(tokens, ids.int(), weights.float())
            output = self.kernel.caller.run(self, function or self.function, batch)
        return output[:, : sizes.hidden]

    def refresh(self) -> None:
        """Recompute the derived scalars after `tensors` changed in place.

        They are updated in place too, so that captured CUDA graphs stay valid.
        """
        fresh = self.kernel.caller.arguments(self)
        for name, argument in self.arguments.items():
            _update_in_place(argument, fresh[name])

    def per_expert(self, value: float) -> Tensor:
        """Return `value` for each expert, as float32 `[E]` on the layer's device."""
        return torch.full((self.count,), value, dtype=torch.float32, device=self.tensors["fc1_weight"].device)

    def scalars(self) -> StaticScales:
        """Return the input scales and the global scales. Only a layer with static inputs has them all."""
        return StaticScales(
            fc1_input=self.tensors["fc1_input_scale"].max(),
            fc1_weight=self.tensors["fc1_global_scale"],
            fc2_input=self.tensors["fc2_input_scale"],
            fc2_weight=self.tensors["fc2_global_scale"],
        )


def _update_in_place(old: Any, new: Any) -> None:
    if isinstance(old, list):
        for old_item, new_item in zip(old, new, strict=True):
            _update_in_place(old_item, new_item)
    elif isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
        old.copy_(new)
