"""Chooses the device to compute on, and explains what the machine refuses. Importing this does not import torch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from moeconv.errors import MoeconvError
from moeconv.numerics.backends import DeviceType, find_backend

if TYPE_CHECKING:
    import torch

# The device files of NVIDIA's driver, of AMD's, and of Windows' under WSL.
_GPU_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of the disk, or a GPU that is out of memory, into a `MoeconvError` with a remedy."""
    try:
        yield
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        raise MoeconvError(
            f"{subject}{error.strerror or error}. Check the path, its permissions and the disk."
        ) from error
    except RuntimeError as error:
        loaded_torch = sys.modules.get("torch")
        if loaded_torch is None or not isinstance(error, loaded_torch.OutOfMemoryError):
            raise
        raise MoeconvError("The GPU is out of memory. Free some, lower --max-memory, or pass --device cpu.") from error


def choose_device(
    name: str | torch.device | None, backend: str | None = None, local_rank: int | None = None
) -> torch.device:
    """Return the device that `name` means: cpu, cuda, cuda:N, or auto.

    None means auto, which is a GPU if there is one and `backend` runs on it. Where the name gives no GPU's number,
    ranks take the GPUs in turn by `local_rank`.
    """
    import torch

    device_type, index = _parse(name, backend)
    if device_type is None:
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cpu":
        return torch.device("cpu")

    gpu_count = torch.cuda.device_count()
    if (index or 0) >= gpu_count:
        raise _absent_gpu(index, gpu_count)
    if index is not None:
        return torch.device("cuda", index)
    if local_rank is not None:
        return torch.device("cuda", local_rank % gpu_count)
    return torch.device("cuda", torch.cuda.current_device())


def device_type_for_planning(name: str | torch.device | None, backend: str | None = None) -> DeviceType:
    """Return `choose_device(name, backend).type`, importing torch only if the answer may be a GPU."""
    device_type, index = _parse(name, backend)
    if device_type == "cpu":
        return "cpu"
    if any(path.exists() for path in _GPU_DRIVER_FILES):
        return "cuda" if choose_device(name, backend).type == "cuda" else "cpu"
    if device_type == "cuda":
        raise _absent_gpu(index, gpu_count=0)
    return "cpu"


def _parse(name: str | torch.device | None, backend: str | None) -> tuple[DeviceType | None, int | None]:
    """Return the type of device, or None if that depends on the machine, and the GPU's number if it is given."""
    text = str(name or "auto").strip().lower()
    if text == "auto":
        if backend and "cuda" not in find_backend(backend).devices:
            return "cpu", None
        return None, None

    device_type, _, index = text.partition(":")
    if device_type not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise MoeconvError(f"The device {name!r} is unknown. Choose cpu, cuda or cuda:N.")
    if device_type == "cpu":
        return "cpu", None
    return "cuda", int(index) if index else None


def _absent_gpu(index: int | None, gpu_count: int) -> MoeconvError:
    device = "cuda" if index is None else f"cuda:{index}"
    return MoeconvError(f"The device {device} is not here: torch sees {gpu_count} GPUs. Use --device cpu.")
