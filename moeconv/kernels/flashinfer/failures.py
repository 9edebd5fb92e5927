"""Tells a kernel that cannot run here from one that went wrong. Only the first may leave weights unchecked."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moeconv.errors import MoeconvError
from moeconv.kernels.kernel import Kernel

# What FlashInfer 0.7, its build tools and Triton say. They raise plain built-in errors, so only the text tells.
_MISSING_INSTALLATION = (
    r"No module named '(flashinfer|tvm_ffi|cuda|triton)\b",
    r"Could not find nvcc",
    r"nvcc not found",
    r"No such file or directory: '[^']*(ninja|nvcc)'",
    r"(nvcc|c\+\+|g\+\+|gcc): (command )?not found",
    r"(nvcc|c\+\+|g\+\+|gcc): No such file or directory",
    r"fatal error: (cuda|cublas|curand|nvrtc|nv/)[\w/.]*: No such file or directory",
    r"cannot find -l(cuda|cublas|nvrtc)",
    r"Unsupported gpu architecture",
    r"unsupported GNU version",
    r"Failed to find C compiler",
    r"requires CUDA (>= )?\d",
    r"requires cuda-tile",
    r"JIT compilation is disabled",
    r"Failed to get checksums\.txt",
    r"^\w+\.h not found$",
    r"Artifact not found locally",
    r"Failed to load cubin",
)
_KERNEL_LIMITS = (
    r"No supported CUDA architectures found",
    r"does not support SM\d+",
    r"No kernel found for the given options",
    r"No valid config found for the given problem shape",
    r"No valid tactics available",
    r"Please recompile with support for",
    r"not in the slim build",  # a build of CUTLASS that leaves tactics out
)
_KNOWN_CAUSE = re.compile("|".join((*_MISSING_INSTALLATION, *_KERNEL_LIMITS)))


# Both are also RuntimeErrors, which is what a caller of FlashInfer expects to catch.
class KernelUnavailable(MoeconvError, RuntimeError):
    """A known limit of the kernel, or something that is not installed. It says nothing against the weights."""


class KernelFailure(MoeconvError, RuntimeError):
    """An error with no known cause. It may be a fault of the weights, of moeconv or of the GPU."""


@contextmanager
def calling(kernel: Kernel) -> Iterator[None]:
    """Around a call into FlashInfer. Raises `KernelUnavailable` for a known cause, and `KernelFailure` for others."""
    with failures_explained(kernel):
        try:
            yield
        except (RuntimeError, AssertionError, ImportError, OSError) as error:
            for line in str(error).splitlines():
                if _KNOWN_CAUSE.search(line):
                    raise KernelUnavailable(f"The kernel {kernel.label} could not run ({line.strip()})") from error
            raise


@contextmanager
def failures_explained(kernel: Kernel) -> Iterator[None]:
    """Around moeconv's own work for a kernel. No error there is a limit of the kernel."""
    try:
        yield
    except (MoeconvError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise KernelFailure(
            f"The kernel {kernel.label} failed for no known reason ({type(error).__name__}: {first_line}). "
            "Check the GPU and FlashInfer's installation, and report this if it stays."
        ) from error
