"""Builds and loads a model the way SGLang does, posing as a Hopper GPU where it asks for one."""

import importlib.util
import os
import re
import sys
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from unittest import mock

import judge
import posing

sys.meta_path.append(posing.Absent("sgl_kernel", "torchvision", "torchaudio"))
sys.modules["scipy.optimize"] = mock.Mock(linear_sum_assignment=posing.assign)  # Inkling sizes its tower with it
sys.modules["vllm._custom_ops"] = mock.MagicMock()  # SGLang's source of kernels off the GPU

# SGLang imports all its model files at start and hides their import errors. Turn that off.
MODEL_FILES = sorted(Path(importlib.util.find_spec("sglang").origin).parent.glob("srt/models/*.py"))
MODEL_TEXTS = {file: file.read_text("utf-8") for file in MODEL_FILES}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(file.stem for file in MODEL_FILES)

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, modelopt_quant, mxfp4
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.rotary_embedding import factory as rotary
from sglang.srt.model_loader.loader import DefaultModelLoader, resolve_model_shared_experts
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.server_args import ServerArgs

# By module, the functions that would compile a kernel or read a tokenizer, with the results that stand in for theirs.
NOT_WITHOUT_A_GPU = {
    "sglang.srt.models.deepseek_v4": {"DeepseekV4ForCausalLM._prewarm_mhc_kernels": None},
    "sglang.srt.models.beam": {"get_beam_supported_moe_runners": ("auto",)},  # its launcher would choose one
    "sglang.srt.layers.engram": {"get_tokenizer": None, "build_compressed_token_map": (list(range(256)), 256)},
}
FIRST_MAPPINGS = {}


def start():
    args = ServerArgs(
        model_path="dummy", device="cpu", mamba_radix_cache_strategy="extra_buffer", enable_multimodal=True
    )
    runtime_context.publish(args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    rendezvous = "file://" + str(Path("rendezvous").resolve())
    parallel_state.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
    parallel_state.initialize_model_parallel()

    posing.pose_as_a_gpu()
    posing.stand_in_for_remote_configs()
    for reader in (compressed_tensors.CompressedTensorsConfig, QUANTIZATION_METHODS["quark"]):
        reader._check_scheme_supported = lambda self, min_capability, error=True: min_capability <= 90
    QUANTIZATION_METHODS["mxfp4"] = mxfp4.Mxfp4Config  # listed only when there is a device
    modelopt_quant.get_moe_runner_backend = lambda: MoeRunnerBackend.MARLIN
    rotary.get_rope_cpu = lambda *a, **k: torch.nn.Identity()  # has no weights


def register(architecture):
    """Import the files that give this class or its Quant... variant (Mixtral has one)."""
    name = re.escape(architecture)
    for file, text in MODEL_TEXTS.items():
        if name in text and re.search(rf"^class (Quant)?{name}\b|^EntryClass = .*\b{name}\b", text, re.M):
            entry = getattr(importlib.import_module(f"sglang.srt.models.{file.stem}"), "EntryClass", [])
            for cls in entry if isinstance(entry, list) else [entry]:
                ModelRegistry.models[cls.__name__] = cls
                # Some classes add to theirs while they are built, which must not help the next checkpoint.
                mapping = FIRST_MAPPINGS.setdefault(cls, copy(getattr(cls, "packed_modules_mapping", None)))
                if mapping is not None:
                    cls.packed_modules_mapping = copy(mapping)
    if architecture not in ModelRegistry.models:
        raise ImportError(f"SGLang has no class of its own for {architecture}")


def shared_experts_on_a_gpu(flags):
    """SGLang's own decision whether to load the shared expert into a routed slot, which it never does on a CPU."""
    if "--disable-shared-experts-fusion" in flags:
        return SharedExpertsConfig(fusion_disabled=True)
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.srt.models."):
                patches.enter_context(mock.patch.multiple(module, create=True, _is_cuda=True, _device_sm=90))
        return resolve_model_shared_experts(config, LoadConfig())


def build(folder, flags):
    global config, shared_experts
    method = flags[flags.index("--quantization") + 1] if "--quantization" in flags else None
    config = ModelConfig(model_path=folder, dtype="bfloat16", trust_remote_code=False, quantization=method)
    register(config.hf_config.architectures[0])
    posing.replace_where_imported(NOT_WITHOUT_A_GPU)
    shared_experts = shared_experts_on_a_gpu(flags)
    with runtime_context.get_model().override(shared_experts=shared_experts, model_path=folder):
        return DefaultModelLoader(LoadConfig()).construct_model(model_config=config, device_config=DeviceConfig("cpu"))


def load(model, watch):
    """Go through the loader, not model.load_weights alone: it renames tensors on the way."""
    loader = DefaultModelLoader(LoadConfig())
    stream = loader._get_all_weights
    loader._get_all_weights = lambda *args: watch(stream(*args))
    with (
        mock.patch.object(DefaultModelLoader, "postprocess_weights"),
        runtime_context.get_model().override(shared_experts=shared_experts),
    ):
        loader.load_weights(model=model, model_config=config, device_config=DeviceConfig("cpu"))


def optional(module, name):
    """NVFP4 activation scales default to 1; MXFP4 gives zero biases to experts that have none.

    INT4 experts get room for an order of columns, which SGLang empties after the load unless the config has one.
    """
    if name.endswith(("_weight_g_idx", "_g_idx_sort_indices")):
        return getattr(getattr(module, "scheme", None), "actorder", "group") != "group"
    if isinstance(getattr(module, "quant_method", None), modelopt_quant.ModelOptNvFp4FusedMoEMethod):
        return name.endswith("input_scale")
    return name.endswith("_weight_bias") and not getattr(module, "with_bias", True)


def remark(model):
    for module in model.modules():
        if hasattr(module, "pack_params") and config.quantization:
            return f"FAIL {type(module).__name__} computes with its experts' codes, and ignores their scales"
    return None


def sizes(experts):
    """A method that pads keeps the padded sizes under the same names as the layer."""
    return [
        (getattr(experts, size), getattr(experts.quant_method, size, getattr(experts, size)))
        for size in ("hidden_size", "intermediate_size_per_partition")
    ]


start()
if __name__ == "__main__":
    judge.serve(sys.modules[__name__])
