"""Lets the engines' code for NVIDIA GPUs build a model on the CPU. Nothing here touches how weights are loaded."""

import importlib.abc
import importlib.machinery
import json
import sys
from functools import reduce
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, PreTrainedConfig

CAPABILITY = (9, 0)
DEVICE_NAME = "NVIDIA H100"
MEMORY = 80 << 30


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers imports of packages that an engine names but does not need for loading."""

    def __init__(self, *packages):
        # transformers must find out first that they are not really there.
        for module in ("image_utils", "modeling_utils", "processing_utils"):
            importlib.import_module(f"transformers.{module}")
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class OnTheCpu(TorchFunctionMode):
    """Puts on the CPU whatever is meant for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.to:
            args = ["cpu" if is_gpu(value) or type(value) is int else value for value in args]
        if is_gpu(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


class Idle:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        pass


class NoKernels:
    """Each kernel exists, and each question whether one is supported gets a no."""

    def __getattr__(self, name):
        return mock.Mock(name=f"kernel {name}", return_value=0)


def pose_as_a_gpu():
    major, minor = CAPABILITY
    properties = SimpleNamespace(
        name=DEVICE_NAME, major=major, minor=minor, multi_processor_count=132, total_memory=MEMORY
    )
    torch.cuda.get_device_capability = lambda *a, **k: CAPABILITY
    torch.cuda.get_device_properties = lambda *a, **k: properties
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = Idle
    torch.cuda.synchronize = torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *a, **k: None


def replace_where_imported(results):
    """Makes functions return a fixed result. `results` is by module, and then by the function's dotted name in it."""
    for module in results.keys() & sys.modules.keys():
        for name, result in results[module].items():
            *owners, function = name.split(".")
            setattr(reduce(getattr, owners, sys.modules[module]), function, mock.Mock(return_value=result))


def assign(costs):
    """The cheapest way to give each row of a small matrix a column of its own, as SciPy returns it."""
    rows = range(len(costs))
    choices = permutations(range(len(costs[0])), len(costs))
    return list(rows), list(min(choices, key=lambda columns: costs[rows, columns].sum()))


class PlainConfig(PreTrainedConfig):
    """Stands for the config class that a release brings as remote code, which mostly just holds its keys."""

    def __init__(self, **keys):
        for name in ("text_config", "vision_config", "llm_config"):
            if isinstance(keys.get(name), dict):
                keys[name] = PlainConfig(**keys[name])
        super().__init__(**keys)


def stand_in_for_remote_configs():
    from_pretrained = AutoConfig.from_pretrained

    def read(folder, **options):
        file = Path(folder, "config.json")
        keys = json.loads(file.read_text()) if file.exists() else {}
        if "auto_map" in keys:
            return PlainConfig(**keys, name_or_path=folder)
        return from_pretrained(folder, **options)

    AutoConfig.from_pretrained = read
