"""What FlashInfer's providers share: finding the library, reading its errors, and its autotuner."""

from __future__ import annotations

import importlib
import re
from contextlib import contextmanager
from typing import TYPE_CHECKING

from moeconv.errors import install_hint
from moeconv.kernels.caller import Autotuner, Caller, wrong_device
from moeconv.kernels.failures import KernelUnavailable

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from pathlib import Path

    import torch

    from moeconv.kernels.kernel import Kernel
    from moeconv.kernels.layer import Batch, PackedLayer

# The values of FlashInfer's `ActivationType`.
ACTIVATION_TYPES = {"swiglu": 3, "clamped-swiglu": 3, "relu2": 6, "late-clamp-swiglu": 7, "geglu": 8, "situ": 10}

# FlashInfer 0.7, its build tools and Triton raise plain built-in errors, so only the text tells the cause.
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


class FlashInferAutotuner(Autotuner):
    cache_file = "flashinfer-tuning.json"

    def reset(self) -> None:
        from flashinfer.autotuner import AutoTuner

        AutoTuner.get().clear_cache()

    @contextmanager
    def tuned(self, layer: PackedLayer, batches: Mapping[int, Batch], cache: Path) -> Iterator[None]:
        from flashinfer import autotune
        from flashinfer.autotuner import AutoTuner

        token_counts = tuple(batches)
        with autotune(True, cache=str(cache), tuning_buckets=token_counts):
            for batch in batches.values():
                layer(*batch)
        # FlashInfer only logs a tactic's failure, and goes on with the default one.
        if not AutoTuner.get().profiling_cache:
            raise KernelUnavailable("FlashInfer could time no tactic. FLASHINFER_LOGGING_LEVEL=debug shows why.")
        with autotune(False, tuning_buckets=token_counts):
            yield


class FlashInferCaller(Caller):
    """The base of the callers whose entry points are in `flashinfer.fused_moe`."""

    autotuner = FlashInferAutotuner()

    def unavailable(self, kernel: Kernel, device: torch.device | str) -> str | None:
        reason = wrong_device(kernel, device)
        if reason:
            return reason
        try:
            importlib.import_module("flashinfer.fused_moe")
        except Exception as error:  # a broken CUDA installation may raise anything
            return f"FlashInfer does not import ({error}): {install_hint('gpu')}"
        return self.missing_tool(device)

    def missing_tool(self, device: torch.device | str) -> str | None:
        """Say what has to be installed besides FlashInfer, or return None."""
        return None

    def known_cause(self, error: Exception) -> str | None:
        if not isinstance(error, RuntimeError | AssertionError | ImportError | OSError):
            return None
        for line in str(error).splitlines():
            if _KNOWN_CAUSE.search(line):
                return line.strip()
        return None
