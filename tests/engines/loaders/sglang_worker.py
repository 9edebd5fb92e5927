"""Builds and loads a model the way SGLang does, posing as a Hopper GPU where it asks for one."""

import importlib.util
import os
import re
import sys
from pathlib import Path
from unittest import mock

import judge

sys.meta_path.append(judge.Absent("sgl_kernel", "torchvision", "torchaudio"))
sys.modules["vllm._custom_ops"] = mock.MagicMock()  # SGLang's source of kernels off the GPU

# SGLang imports all its model files at start and hides their import errors. Turn that off.
MODEL_FILES = sorted(Path(importlib.util.find_spec("sglang").origin).parent.glob("srt/models/*.py"))
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(file.stem for file in MODEL_FILES)

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, modelopt_quant, mxfp4
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.rotary_embedding import factory as rotary
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.server_args import ServerArgs


def start():
    args = ServerArgs(model_path="dummy", device="cpu", disable_shared_experts_fusion=True)
    runtime_context.publish(args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    rendezvous = "file://" + str(Path("rendezvous").resolve())
    parallel_state.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
    parallel_state.initialize_model_parallel()

    torch.cuda.get_device_capability = lambda *a, **k: (9, 0)
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda self, min_capability, error=True: (
        min_capability <= 90
    )
    QUANTIZATION_METHODS["mxfp4"] = mxfp4.Mxfp4Config  # listed only when there is a device
    modelopt_quant.get_moe_runner_backend = lambda: MoeRunnerBackend.MARLIN
    rotary.get_rope_cpu = lambda *a, **k: torch.nn.Identity()  # has no weights


def register(architecture):
    """Import the files that define this class or its Quant... variant (Mixtral has one)."""
    for file in MODEL_FILES:
        if re.search(rf"^class (Quant)?{re.escape(architecture)}\b", file.read_text("utf-8"), re.M):
            entry = getattr(importlib.import_module(f"sglang.srt.models.{file.stem}"), "EntryClass", [])
            for cls in entry if isinstance(entry, list) else [entry]:
                ModelRegistry.models[cls.__name__] = cls
    if architecture not in ModelRegistry.models:
        raise ImportError(f"SGLang has no class of its own for {architecture}")


def build(folder):
    global config
    config = ModelConfig(model_path=folder, dtype="bfloat16", trust_remote_code=False)
    register(config.hf_config.architectures[0])
    loader = DefaultModelLoader(LoadConfig())
    return loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))


def load(model, watch):
    """Go through the loader, not model.load_weights alone: it renames tensors on the way."""
    loader = DefaultModelLoader(LoadConfig())
    stream = loader._get_all_weights
    loader._get_all_weights = lambda *args: watch(stream(*args))
    with mock.patch.object(DefaultModelLoader, "postprocess_weights"):
        loader.load_weights(model=model, model_config=config, device_config=DeviceConfig("cpu"))


def optional(module, name):
    """NVFP4 activation scales default to 1; MXFP4 gives zero biases to experts that have none."""
    if isinstance(getattr(module, "quant_method", None), modelopt_quant.ModelOptNvFp4FusedMoEMethod):
        return name.endswith("input_scale")
    return name.endswith("_weight_bias") and not getattr(module, "with_bias", True)


def sizes(experts):
    """A method that pads keeps the padded sizes under the same names as the layer."""
    return [
        (getattr(experts, size), getattr(experts.quant_method, size, getattr(experts, size)))
        for size in ("hidden_size", "intermediate_size_per_partition")
    ]


start()
judge.serve(sys.modules[__name__])
