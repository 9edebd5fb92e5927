"""Tells a kernel that cannot run here from one that went wrong. Only the first may leave weights unchecked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from moeconv.errors import MoeconvError

if TYPE_CHECKING:
    from moeconv.kernels.kernel import Kernel


# Both errors are also RuntimeErrors, which is what a program that calls a kernel expects to catch.
class KernelUnavailable(MoeconvError, RuntimeError):
    """A known limit of the kernel, or something that is not installed. It says nothing against the weights."""


class KernelFailure(MoeconvError, RuntimeError):
    """An error with no known cause. It may be a fault of the weights, of moeconv or of the GPU."""


@contextmanager
def calling(kernel: Kernel) -> Iterator[None]:
    """Wrap a call into the kernel's library.

    An error whose cause the kernel's caller knows becomes `KernelUnavailable`, and any other `KernelFailure`.
    """
    with failures_explained(kernel):
        try:
            yield
        except MoeconvError:
            raise
        except Exception as error:
            cause = kernel.caller.known_cause(error)
            if cause is None:
                raise
            raise KernelUnavailable(f"The kernel {kernel.name_and_label} could not run ({cause})") from error


@contextmanager
def failures_explained(kernel: Kernel) -> Iterator[None]:
    """Wrap moeconv's own work for a kernel. No error there is a limit, so an unexpected one is a `KernelFailure`."""
    try:
        yield
    except MoeconvError:
        raise
    except Exception as error:
        import torch

        if isinstance(error, torch.OutOfMemoryError):  # it gets a remedy of its own
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise KernelFailure(
            f"The kernel {kernel.name} failed for no known reason ({type(error).__name__}: {first_line}). "
            "Check the GPU and the installation of the kernel's library, and report this if it happens again."
        ) from error
