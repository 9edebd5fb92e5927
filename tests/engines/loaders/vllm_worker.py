"""Builds and loads a model the way vLLM does, with the choice of GPU kernels stubbed out."""

import importlib
import sys
from pathlib import Path

import judge

sys.meta_path.append(judge.Absent("torchvision", "torchaudio"))

import torch
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.linear import LinearKernelOracle
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, nvfp4
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype

QUANTIZATION = "vllm.model_executor.layers.quantization"


def stub_kernel_choice():
    """No kernel is usable here, so name a backend without asking whether it could run."""
    importlib.import_module(QUANTIZATION).get_quantization_config("fp8")  # imports the methods
    for scheme in ("w8a8_fp8", "w8a8_mxfp8", "w4a4_mxfp4", "w4a4_nvfp4"):
        moe = "compressed_tensors_moe"
        importlib.import_module(f"{QUANTIZATION}.compressed_tensors.{moe}.{moe}_{scheme}")
    backends = {
        "nvfp4": nvfp4.NvFp4MoeBackend.MARLIN,
        "mxfp4": mxfp4.Mxfp4MoeBackend.MARLIN,
        "fp8": fp8.Fp8MoeBackend.TRITON,
    }
    for module in [m for name, m in sys.modules.items() if name.startswith(QUANTIZATION)]:
        for name in list(vars(module)):
            for word, backend in backends.items():
                if name.startswith("select_") and name.endswith(f"{word}_moe_backend"):
                    setattr(module, name, lambda *a, _backend=backend, **k: (_backend, MarlinExperts))
    # This makes quantized Linears take vLLM's own placeholder kernels.
    LinearKernelOracle.maybe_skip_for_requantization_source = staticmethod(lambda: True)


def build(folder):
    global config
    config = VllmConfig(
        model_config=ModelConfig(model=folder, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            rendezvous = "file://" + str(Path("rendezvous").resolve())
            distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        return initialize_model(config)


def load(model, watch):
    loader = get_model_loader(config.load_config)
    stream = loader.get_all_weights
    loader.get_all_weights = lambda *args: watch(stream(*args))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        loader.load_weights(model, config.model_config)


def optional(module, name):
    """Weight-only NVFP4 allocates activation scales and never uses them."""
    method = getattr(module, "quant_method", None)
    return name.endswith(("input_scale", "input_global_scale")) and getattr(method, "use_a16", False)


def sizes(experts):
    moe = experts.moe_config
    return (
        (moe.hidden_dim_unpadded, moe.hidden_dim),
        (moe.intermediate_size_per_partition_unpadded, moe.intermediate_size_per_partition),
    )


stub_kernel_choice()
CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)  # serving settings
registry._run_in_subprocess = lambda inspect: inspect()  # a child would lack the stubs
judge.serve(sys.modules[__name__])
