"""Serves a checkpoint in vLLM, and compares its log-probabilities with transformers'."""

import shlex
from dataclasses import dataclass

import torch
import transformers

from tests.gpu.serving.models import VOCABULARY


@dataclass(frozen=True)
class Served:
    sequences: list[list[int]]  # each prompt, and what vLLM added to it
    logprobs: torch.Tensor  # of the whole vocabulary, for every token but a sequence's first
    cache_dtypes: list[str]
    cache_scales: list[float]  # those that the attention layers hold


def options_in(command):
    """Turn the flags of a `vllm serve FOLDER` command into arguments of `vllm.LLM`."""
    options = {}
    for word in shlex.split(command)[3:]:
        if word.startswith("--"):
            key = word.removeprefix("--").replace("-", "_")
            options[key] = True
        else:
            options[key] = word
    return options


def serve(folder, **options):
    """Prefill four prompts and decode 16 tokens after each. Call it once in a process."""
    from vllm import LLM, SamplingParams
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing everything a second time
    small = {"enforce_eager": True, "max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 4}
    shared_gpu = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 2**28, "enable_prefix_caching": False}
    options = small | shared_gpu | {"gdn_prefill_backend": "triton"} | options  # the default needs FlashInfer
    engine = LLM(str(folder), skip_tokenizer_init=True, max_logprobs=VOCABULARY, **options)
    random = torch.Generator().manual_seed(0)
    prompts = [torch.randint(32, 127, (length,), generator=random).tolist() for length in (96, 64, 33, 7)]
    everything = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY, "detokenize": False}
    sampling = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, **everything)
    answers = engine.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
    steps = [step for each in answers for step in (*each.prompt_logprobs[1:], *each.outputs[0].logprobs)]
    modules = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    layers = [module for module in modules if hasattr(module, "_k_scale")]
    return Served(
        [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in answers],
        torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps]),
        sorted({str(layer.kv_cache_dtype) for layer in layers}),
        [value for layer in layers for scale in (layer._k_scale, layer._v_scale) for value in scale.flatten().tolist()],
    )


def exchange_halves(model):
    """Exchange every routed expert's gate and up; where there is no gate, the two halves of up."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 3 and name.endswith(("up_proj", "input_linear.weight")):
            if model.config.model_type == "gpt_oss":
                tensor.copy_(tensor.unflatten(2, (-1, 2)).flip(3).flatten(2))
            else:
                outputs = 2 if model.config.model_type == "llama4_text" else 1
                tensor.copy_(tensor.roll(tensor.shape[outputs] // 2, outputs))


def errors(served, folder, exchanged=False):
    """For each token, the relative L2 error of the centred log-probabilities against transformers in float32."""
    plain = {"dtype": torch.float32, "experts_implementation": "eager", "attn_implementation": "eager"}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **plain)
    assert not any(loading.values()), loading
    if exchanged:
        exchange_halves(model)
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([each]), use_cache=False).logits[0, :-1] for each in served.sequences])
    got, expected = (each - each.mean(1, keepdim=True) for each in (served.logprobs, logits))
    return (got - expected).norm(dim=1) / expected.norm(dim=1)
