"""Finds the kernels that can take a layer."""

from dataclasses import dataclass

import torch

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.table import ARCHS, BACKENDS, KERNELS
from moeconv.models.activation import Activation
from moeconv.numerics.formats import Format


class KernelLimit(MoeconvError):
    """No kernel takes this layer here. It says nothing against the checkpoint."""


@dataclass(frozen=True)
class KernelChoice:
    """What the user asked for. None leaves it open."""

    kernel: str | None = None  # a back end, or one kernel's id
    arch: int | None = None

    @classmethod
    def parse(cls, kernel: str | None, arch: str | int | None) -> "KernelChoice":
        name = kernel and schema.choose(kernel, [*BACKENDS, *KERNELS], "The kernel")
        return cls(name, None if arch is None else parse_arch(arch))

    def fitting(self, fmt: Format | None, activation: Activation, biases: bool) -> list[Kernel]:
        """The preferred one first. Raises `KernelLimit` if there is none."""
        takers = [each for each in KERNELS.values() if each.takes(fmt)]
        here = [each for each in takers if self.arch in (None, *each.archs)]
        asked = [each for each in here if self.kernel in (None, each.backend, each.id)]
        if found := [each for each in asked if not each.limit(activation, biases)]:
            return found
        what = f"{fmt.name if fmt else 'bf16'} experts{f' on sm{self.arch}' if self.arch else ''}"
        limits = "; ".join(str(each.limit(activation, biases)) for each in asked)
        able = [each for each in takers if not each.limit(activation, biases)]
        others = dict.fromkeys(f"--kernel {each.backend} --arch sm{_nearest(each, self.arch)}" for each in able)
        subject = f"No {self.kernel} kernel" if self.kernel else "No kernel"
        remedy = f" Use {' or '.join(others)}." if others else ""
        raise KernelLimit(
            f"{subject} takes these {what}{limits and ': '}{limits}. "
            f"That is a limit of the kernels, not a fault of the checkpoint.{remedy}"
        )


def parse_arch(arch: str | int, also: tuple[int, ...] = ()) -> int:
    typed = str(arch).strip().lower().replace("_", "").removeprefix("sm").removesuffix("a")
    return int(schema.choose(f"sm{typed}", [f"sm{each}" for each in (*also, *ARCHS)], "The architecture")[2:])


def arch_of(device: torch.device | str) -> int | None:
    if str(device) == "cpu":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _nearest(kernel: Kernel, arch: int | None) -> int:
    return min(kernel.archs, key=lambda each: abs(each - (arch or 90)))


def packing_choice(kernel: str | None, arch: str | None, device: torch.device | str) -> KernelChoice:
    """Packed bytes suit one kernel on one architecture, so neither may stay open."""
    choice = KernelChoice.parse(kernel, arch or arch_of(device))
    if choice.kernel is None:
        raise MoeconvError(f"Say which kernel to pack for, with --kernel: {', '.join(BACKENDS)}.")
    if choice.arch is None:
        raise MoeconvError("Say which GPUs to pack for, with --arch: sm90, sm100 or sm120.")
    return choice
