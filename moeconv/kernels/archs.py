"""GPU architectures, as numbers: sm90 is 90."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moeconv import schema

if TYPE_CHECKING:
    import torch

SM10X = (100, 103, 107)
SM12X = (120, 121)
BLACKWELL = (*SM10X, 110, *SM12X)
ARCHS = (89, 90, *BLACKWELL)


def parse_arch(arch: str | int, also: tuple[int, ...] = ()) -> int:
    """Read an architecture such as `sm90`, `SM_90a` or `90`. `also` admits some for which there is no kernel."""
    number = str(arch).strip().lower().replace("_", "").removeprefix("sm").removesuffix("a")
    known = [f"sm{known_arch}" for known_arch in (*also, *ARCHS)]
    return int(schema.choose(f"sm{number}", known, "The architecture").removeprefix("sm"))


def arch_of(device: torch.device | str) -> int | None:
    """Return a GPU's architecture. For the CPU, return None without importing torch."""
    if not str(device).startswith("cuda"):
        return None
    import torch

    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
