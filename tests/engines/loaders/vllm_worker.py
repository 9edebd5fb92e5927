"""Builds and loads a model the way vLLM does, with the choice of GPU kernels stubbed out."""

import importlib
import sys
from pathlib import Path

import judge
import posing

LIBRARIES = ("torchvision", "torchaudio")
KERNELS = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashkda_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
)
sys.meta_path.insert(0, posing.Absent(*LIBRARIES, *KERNELS))

import torch
import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform


class PosingPlatform(NonNvmlCudaPlatform):
    """vLLM has other classes for some models on a CPU, and none for many."""

    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def device_count(cls):
        return 1

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Takes one that imports without a GPU. It holds no weights."""
        name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        return AttentionBackendEnum["FLASHMLA_SPARSE" if attn_selector_config.use_sparse else name].get_path()

    @classmethod
    def get_vit_attn_backend(cls, head_size, dtype, backend=None):
        return AttentionBackendEnum.TORCH_SDPA


posing.pose_as_a_gpu()
vllm.platforms._current_platform = vllm.platforms.current_platform = PosingPlatform()
torch.library.register_fake = lambda *a, **k: lambda function: function  # it demands that the kernel is real
torch.ops._C = torch.ops._flashkda_C = posing.NoKernels()

from vllm import distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.linear import LinearKernelOracle
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, nvfp4, w4a8
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model
from vllm.model_executor.models import registry
from vllm.utils.flashinfer import has_flashinfer
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.workspace import init_workspace_manager

QUANTIZATION = "vllm.model_executor.layers.quantization"
# By module, the functions that would compile or start a kernel while a model is built.
NOT_WITHOUT_A_GPU = {
    "vllm.model_executor.layers.sparse_attn_indexer": {"has_deep_gemm": True},
    "vllm.models.glm5next.nvidia.sparse_indexer": {"has_deep_gemm": True},
    "vllm.models.deepseek_v41.nvidia.model": {"prepare_ampere_mhc": None},
}


def stub_kernel_choice():
    """No kernel is usable here, so name a backend without asking whether it could run."""
    importlib.import_module(QUANTIZATION).get_quantization_config("fp8")  # imports the methods
    for scheme in ("w8a8_fp8", "w8a8_mxfp8", "w4a4_mxfp4", "w4a4_nvfp4", "w4a8_fp8"):
        moe = "compressed_tensors_moe"
        importlib.import_module(f"{QUANTIZATION}.compressed_tensors.{moe}.{moe}_{scheme}")
    backends = {
        "nvfp4": nvfp4.NvFp4MoeBackend.MARLIN,
        "mxfp4": mxfp4.Mxfp4MoeBackend.MARLIN,
        "fp8": fp8.Fp8MoeBackend.TRITON,
        "w4a8": w4a8.W4A8MoeBackend.CUTLASS,
    }
    for module in [m for name, m in sys.modules.items() if name.startswith(QUANTIZATION)]:
        for name in list(vars(module)):
            for word, backend in backends.items():
                if name.startswith("select_") and name.endswith(f"{word}_moe_backend"):
                    setattr(module, name, lambda *a, _backend=backend, **k: (_backend, MarlinExperts))
    # This makes quantized Linears take vLLM's own placeholder kernels.
    LinearKernelOracle.maybe_skip_for_requantization_source = staticmethod(lambda: True)


class AnyWidth(int):
    """A width that passes for a multiple of anything."""

    def __mod__(self, multiple):
        return 0


def allow_narrow_w4a8_experts():
    """Our tiny experts are narrower than vLLM allows in W4A8. The flag `--any-width` lets their names be judged."""
    moe = "compressed_tensors_moe"
    method = sys.modules[f"{QUANTIZATION}.compressed_tensors.{moe}.{moe}_w4a8_fp8"].CompressedTensorsW4A8Fp8MoEMethod
    create_weights = method.create_weights

    def create(self, **arguments):
        for size in ("hidden_size", "intermediate_size_per_partition") if takes_any_width else ():
            arguments[size] = AnyWidth(arguments[size])
        create_weights(self, **arguments)

    method.create_weights = create


def build(folder, flags):
    global config, takes_any_width
    takes_any_width = "--any-width" in flags
    config = VllmConfig(
        model_config=ModelConfig(model=folder, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            rendezvous = "file://" + str(Path("rendezvous").resolve())
            distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        get_model_cls(config.model_config)  # this imports the model's modules
        posing.replace_where_imported(NOT_WITHOUT_A_GPU)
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


def remark(model):
    if type(model).__name__.startswith("Transformers"):
        return "ok through transformers"
    return None


def sizes(experts):
    if not hasattr(experts, "moe_config"):  # Inkling's shared experts, which are never padded
        return (1, 1), (1, 1)
    moe = experts.moe_config
    return (
        (moe.hidden_dim_unpadded, moe.hidden_dim),
        (moe.intermediate_size_per_partition_unpadded, moe.intermediate_size_per_partition),
    )


stub_kernel_choice()
allow_narrow_w4a8_experts()
FlashAttnPrefillBackend.supports_mla_dimensions = classmethod(lambda cls, dimensions: True)
has_flashinfer()  # vLLM remembers the no, and so chooses none of its kernels
sys.meta_path.append(posing.Absent("flashinfer", "cutlass", "cuda", "quack"))
init_workspace_manager(torch.device("cpu"))
posing.stand_in_for_remote_configs()
registry._run_in_subprocess = lambda inspect: inspect()  # a child would lack the stubs
if __name__ == "__main__":
    judge.serve(sys.modules[__name__])
