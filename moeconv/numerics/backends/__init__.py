"""The back ends. `torch`, `cpu` and `triton` give identical bytes; `torch` defines them."""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

from moeconv.errors import MoeconvError, install_hint
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding

if TYPE_CHECKING:
    from torch import Tensor

    from moeconv.numerics.deviation import Deviation
    from moeconv.numerics.tensor import QuantizedTensor


class Backend(Protocol):
    """A module that works on `[E, out, in]` stacks of BF16, FP16 or FP32, with any strides."""

    DEVICES: tuple[str, ...]
    CAN_SEARCH: bool

    def amax(self, weights: "Tensor") -> "Tensor":
        """Each matrix's largest magnitude, as float32."""

    def encode(
        self, weights: "Tensor", coding: Coding, rounding: Rounding, global_scale: "Tensor | None"
    ) -> "tuple[Tensor, Tensor | None]":
        """Codes and block scales."""

    def measure(self, weights: "Tensor", quantized: "QuantizedTensor") -> "Deviation":
        """Decode by table and compare."""


# Each back end, and how to get what it imports.
BACKENDS = {
    "cpu": "run `pip install numba`",
    "triton": "run `pip install triton`",
    "torch": "run `pip install torch`",
    "modelopt": install_hint("modelopt"),
}
FASTEST = {"cpu": "cpu", "cuda": "triton"}


def load_backend(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}_backend"))
    except ImportError as error:
        raise MoeconvError(f"The {name} back end cannot start ({error}): {BACKENDS[name]}.") from error
