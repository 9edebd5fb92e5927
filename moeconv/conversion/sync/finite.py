"""Finds the NaNs and infinities in an update, without a second pass over the weights that are quantized."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import MoeconvError, listing
from moeconv.numerics.backends import BACKENDS, FASTEST, load_backend
from moeconv.numerics.formats import Coding
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.scales import E8M0_BIAS, MIN_FLOAT_SCALE

_FLAGS_AT_ONCE = 4096
# A block with a NaN or an infinity gets a scale above 2^100, a NaN, or a float32 scale at its floor.
_SUSPECT_EXPONENT = 100


class HostCheck:
    """A CPU back end that raises at once. It reads the scales, and looks at the weights only if one is suspect."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def amax(self, name: str, stack: Tensor) -> Tensor:
        peaks: Tensor = self._backend.amax(stack)
        _require_finite(name, peaks)
        return peaks

    def encode(
        self, name: str, stack: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        codes, scales = self._backend.encode(stack, coding, rounding, global_scale)
        if global_scale is None and _is_suspect(scales, coding):
            _require_finite(name, stack)
        return codes, scales

    def scan(self, name: str, tensor: Tensor) -> None:
        if not tensor.sum().isfinite():  # far quicker than testing each value, but a sum may also overflow
            _require_finite(name, tensor)

    def flagged_names(self) -> list[str]:
        return []


@dataclass
class _Flags:
    values: Tensor  # on the device; a kernel sets value i if it meets a NaN or an infinity in names[i]
    names: list[str] = field(default_factory=list)


class DeviceCheck:
    """A GPU back end whose kernels set flags as they work. Reading those waits for the GPU, so it happens once."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._flags: list[_Flags] = []
        # The name and the largest magnitude of each scanned tensor. Stacking them is quick only within one dtype.
        self._peaks: dict[torch.dtype, list[tuple[str, Tensor]]] = defaultdict(list)

    def amax(self, name: str, stack: Tensor) -> Tensor:
        peaks: Tensor = self._backend.amax(stack, *self._new_flag(name))
        return peaks

    def encode(
        self, name: str, stack: Tensor, coding: Coding, rounding: Rounding, global_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        flag = self._new_flag(name) if global_scale is None else ()  # otherwise `amax` has checked the stack
        codes, scales = self._backend.encode(stack, coding, rounding, global_scale, *flag)
        return codes, scales

    def scan(self, name: str, tensor: Tensor) -> None:
        # A model has hundreds of small tensors, and torch launches a kernel several times faster than Triton does.
        self._peaks[tensor.dtype].append((name, torch.linalg.vector_norm(tensor, torch.inf)))

    def flagged_names(self) -> list[str]:
        names = []
        are_bad = []
        for flags in self._flags:
            names += flags.names
            are_bad.append(flags.values[: len(flags.names)] != 0)
        for scanned in self._peaks.values():
            names += [name for name, _ in scanned]
            are_bad.append(~torch.stack([peak for _, peak in scanned]).isfinite())
        if not names:
            return []
        return [name for name, is_bad in zip(names, torch.cat(are_bad).tolist(), strict=True) if is_bad]

    def _new_flag(self, name: str) -> tuple[Tensor, int]:
        """Return a tensor of flags, and the index in it that now stands for `name`."""
        if not self._flags or len(self._flags[-1].names) == _FLAGS_AT_ONCE:
            self._flags.append(_Flags(torch.zeros(_FLAGS_AT_ONCE, dtype=torch.int32, device=self._device)))
        flags = self._flags[-1]
        flags.names.append(name)
        return flags.values, len(flags.names) - 1


class FiniteCheck:
    """Serves one update. It gives each device its fastest back end, wrapped so that bad values are noticed."""

    def __init__(self) -> None:
        self._checks: dict[torch.device, HostCheck | DeviceCheck] = {}

    def backend_for(self, device: torch.device) -> HostCheck | DeviceCheck:
        if device not in self._checks:
            backend = load_backend(FASTEST[device.type])
            if BACKENDS[FASTEST[device.type]].sets_flags:
                self._checks[device] = DeviceCheck(backend, device)
            else:
                self._checks[device] = HostCheck(backend)
        return self._checks[device]

    def scan(self, name: str, tensor: Tensor) -> None:
        """Check a tensor that no encoder reads."""
        if is_wide_float(tensor) and tensor.numel() > 0:
            self.backend_for(tensor.device).scan(name, tensor)

    def finish(self, update: str = "this update") -> None:
        """Wait for the GPUs, and raise if a kernel has set a flag."""
        names = [name for check in self._checks.values() for name in check.flagged_names()]
        if names:
            raise _not_finite(list(dict.fromkeys(names)), update)


def is_wide_float(tensor: Tensor) -> bool:
    """Whether it holds floats of 16 bits or more."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def _is_suspect(scales: Tensor, coding: Coding) -> bool:
    if coding.scale_type == "e8m0":
        return bool(scales.numpy().max() > E8M0_BIAS + _SUSPECT_EXPONENT)
    values = scales.float().numpy()
    return not (values.min() > MIN_FLOAT_SCALE and values.max() <= 2.0**_SUSPECT_EXPONENT)


def _require_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise _not_finite([name], "this update")


def _not_finite(names: list[str], update: str) -> MoeconvError:
    return MoeconvError(
        f"There is a NaN or an infinity in {listing(names)}. Do not serve what {update} has sent: "
        "restore the trainer's last finite weights, and send them all again."
    )
