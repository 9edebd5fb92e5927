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
    from moeconv.jobs.conversion import convert, dequantize
    from moeconv.jobs.evaluation import evaluate
    from moeconv.jobs.inspection import inspect
    from moeconv.jobs.packing import load_packed_layer, pack, unpack
    from moeconv.jobs.pushing import push
    from moeconv.jobs.quantization import quantize
    from moeconv.jobs.verification import verify
    from moeconv.jobs.weight_sync import WeightSync
    from moeconv.kernels.dense import pack_mxfp8_linear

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

# These import torch, so they load on first use.
_HOMES = {
    "WeightSync": "jobs.weight_sync",
    "convert": "jobs.conversion",
    "dequantize": "jobs.conversion",
    "evaluate": "jobs.evaluation",
    "inspect": "jobs.inspection",
    "load_packed_layer": "jobs.packing",
    "pack": "jobs.packing",
    "pack_mxfp8_linear": "kernels.dense",
    "push": "jobs.pushing",
    "quantize": "jobs.quantization",
    "unpack": "jobs.packing",
    "verify": "jobs.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moeconv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"moeconv.{_HOMES[name]}"), name)
