"""Chooses the device to compute on, and explains what the machine refuses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.numerics.backends import BACKENDS, FASTEST, load_backend


@contextmanager
def explained() -> Iterator[None]:
    """Around a job: what the machine refuses becomes an error with a remedy."""
    try:
        yield
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        raise MoeconvError(
            f"{subject}{error.strerror or error}. Check the path, its permissions and the disk."
        ) from error
    except torch.OutOfMemoryError as error:
        raise MoeconvError("The GPU is out of memory. Free some, lower --max-memory, or pass --device cpu.") from error


def choose_device(
    name: str | torch.device | None, backend: str | None = None, local_rank: int | None = None
) -> torch.device:
    """By default a GPU, if there is one and the back end runs on it."""
    text = str(name or "auto").strip().lower()
    if text == "auto":
        devices = load_backend(schema.choose(backend, BACKENDS, "The back end")).DEVICES if backend else FASTEST
        text = "cuda" if "cuda" in devices and torch.cuda.is_available() else "cpu"
    kind, _, index = text.partition(":")
    if kind not in FASTEST or not (index or "0").isdecimal():
        raise MoeconvError(f"The device {name!r} is unknown. Choose cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise MoeconvError(
            f"The device {text} is not here: torch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    if local_rank is not None and not index:
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
