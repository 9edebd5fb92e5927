"""Quantize Mixture-of-Experts checkpoints, and check them with the fused GPU kernel before writing.

The names in `__all__` are the public interface. Submodules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from moeconv.errors import GateError, MoeconvError
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.version import __version__

if TYPE_CHECKING:
    from moeconv.conversion.convert import convert, dequantize
    from moeconv.conversion.pack import pack, unpack
    from moeconv.conversion.quantize import quantize
    from moeconv.conversion.sync.api import WeightSync
    from moeconv.evaluation.api import evaluate
    from moeconv.kernels.flashinfer.dense import pack_mxfp8_linear
    from moeconv.kernels.loading import load_packed_layer
    from moeconv.publishing.api import push
    from moeconv.verification.api import verify
    from moeconv.verification.inspection import inspect

__all__ = [
    "GateError",
    "MoeconvError",
    "Progress",
    "Report",
    "WeightSync",
    "__version__",
    "convert",
    "dequantize",
    "evaluate",
    "inspect",
    "load_packed_layer",
    "pack",
    "pack_mxfp8_linear",
    "push",
    "quantize",
    "unpack",
    "verify",
]

# The module of each public name that is imported on first use, so that `import moeconv` stays quick.
_MODULES = {
    "WeightSync": "conversion.sync.api",
    "convert": "conversion.convert",
    "dequantize": "conversion.convert",
    "evaluate": "evaluation.api",
    "inspect": "verification.inspection",
    "load_packed_layer": "kernels.loading",
    "pack": "conversion.pack",
    "pack_mxfp8_linear": "kernels.flashinfer.dense",
    "push": "publishing.api",
    "quantize": "conversion.quantize",
    "unpack": "conversion.pack",
    "verify": "verification.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'moeconv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"moeconv.{_MODULES[name]}"), name)
