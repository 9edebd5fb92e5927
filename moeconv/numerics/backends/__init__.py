"""The back ends, which encode weights and measure the result.

`torch` defines the bytes of every coding. `cpu` and `triton` give the same bytes faster for the codings that they
have kernels for, and hand the others to `torch`. This module holds their facts, and imports none of them.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, cast

from moeconv import schema
from moeconv.errors import MoeconvError, install_hint
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding

if TYPE_CHECKING:
    from torch import Tensor

    from moeconv.numerics.deviation import Deviation
    from moeconv.numerics.tensor import QuantizedTensor

DeviceType = Literal["cpu", "cuda"]
BackendName = Literal["cpu", "triton", "torch", "modelopt"]


class Backend(Protocol):
    """A module that works on `[E, out, in]` stacks of BF16, FP16 or FP32 weights, with any strides."""

    def amax(self, weights: Tensor) -> Tensor:
        """Return each matrix's largest magnitude, as float32 `[E]`."""

    def encode(
        self, weights: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the packed codes, and the block scales if the coding has them. `global_scale` is `[E]`."""

    def measure(self, weights: Tensor, quantized: QuantizedTensor) -> Deviation:
        """Decode `quantized` by table, and return how far it lies from `weights`."""


@dataclass(frozen=True)
class BackendFacts:
    """What a back end can do. Planning asks this, so that it need not import the back end."""

    name: BackendName
    package: str  # what the back end imports
    remedy: str  # how to get that package
    native_devices: tuple[DeviceType, ...]
    codings: frozenset[Coding] | None = None  # those that it encodes itself; None means all
    searched_codings: frozenset[Coding] | None = None  # those that it searches scales for itself; None means all
    can_search: bool = True
    has_power_of_two_scales: bool = True
    falls_back: bool = True  # whether torch stands in for it where it has no code of its own
    sets_flags: bool = False  # whether its `amax` and `encode` can flag a NaN or an infinity on the device
    interpreter_variable: str | None = None  # an environment variable that makes it run on the CPU instead

    @property
    def devices(self) -> tuple[DeviceType, ...]:
        """The types of device that it runs on."""
        if self.interpreter_variable is not None:
            setting = os.environ.get(self.interpreter_variable, "")
            if setting.lower() in ("1", "true", "on", "yes", "y"):
                return ("cpu",)
        return self.native_devices

    def supports(self, coding: Coding, rounding: Rounding | None = None) -> bool:
        """Return whether it has its own code for this coding, and for the rounding if one is given."""
        codings = self.searched_codings if rounding and rounding.search else self.codings
        return codings is None or coding in codings

    def check(self, coding: Coding, rounding: Rounding, format_name: str = "this format") -> None:
        """Raise if it can neither encode this coding so, nor leave that to torch."""
        if not self.falls_back and not self.supports(coding):
            raise MoeconvError(f"The {self.name} back end cannot write {format_name}. Leave out --backend {self.name}.")
        if rounding.power_of_two and not self.has_power_of_two_scales:
            raise MoeconvError(
                f"The {self.name} back end has no power-of-two FP8 block scales. Leave out --backend {self.name}."
            )

    def cannot_start(self, cause: object) -> MoeconvError:
        return MoeconvError(f"The {self.name} back end cannot start ({cause}): {self.remedy}.")


_FP4_CODINGS = frozenset(
    {
        Coding("e2m1", block=(1, 16), scale_type="e4m3", global_scale=True),
        Coding("e2m1", block=(1, 32), scale_type="e8m0"),
    }
)
_FP8_CODINGS = frozenset(
    {
        Coding("e4m3", global_scale=True),
        Coding("e4m3", block=(1, 0), scale_type="f32"),
        Coding("e4m3", block=(128, 128), scale_type="f32"),
        Coding("e4m3", block=(1, 32), scale_type="e8m0"),
    }
)
_INT4_CODINGS = frozenset(Coding("int4", block=(1, width), scale_type="bf16") for width in (32, 64, 128))
_INT8_CODINGS = frozenset({Coding("int8", block=(1, 0), scale_type="f32")})
_COMPILED_CODINGS = _FP4_CODINGS | _FP8_CODINGS | _INT4_CODINGS | _INT8_CODINGS

BACKENDS: dict[str, BackendFacts] = {
    "cpu": BackendFacts(
        name="cpu",
        package="numba",
        remedy="run `pip install numba`",
        native_devices=("cpu",),
        codings=_COMPILED_CODINGS,
        searched_codings=_FP4_CODINGS | _INT4_CODINGS,
    ),
    "triton": BackendFacts(
        name="triton",
        package="triton",
        remedy="run `pip install triton`",
        native_devices=("cuda",),
        codings=_COMPILED_CODINGS,
        searched_codings=_FP4_CODINGS | _INT4_CODINGS,
        sets_flags=True,
        interpreter_variable="TRITON_INTERPRET",
    ),
    "torch": BackendFacts(
        name="torch",
        package="torch",
        remedy="run `pip install torch`",
        native_devices=("cpu", "cuda"),
    ),
    "modelopt": BackendFacts(
        name="modelopt",
        package="modelopt",
        remedy=install_hint("modelopt"),
        native_devices=("cpu", "cuda"),
        codings=_FP4_CODINGS | _FP8_CODINGS,
        searched_codings=frozenset(),
        can_search=False,
        has_power_of_two_scales=False,
        falls_back=False,  # People choose it to get ModelOpt's own bytes.
    ),
}

# The default back end for each type of device.
FASTEST = {"cpu": "cpu", "cuda": "triton"}


def find_backend(name: str) -> BackendFacts:
    """Return the facts of the back end that a user named. Raise if it is unknown, or its package is not installed."""
    facts = BACKENDS[schema.choose(name, BACKENDS, "The back end")]
    if importlib.util.find_spec(facts.package) is None:
        raise facts.cannot_start(f"No module named {facts.package!r}")
    return facts


def load_backend(name: str) -> Backend:
    """Import the back end with this key in `BACKENDS`."""
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}_backend"))
    except ImportError as error:
        raise BACKENDS[name].cannot_start(error) from error
