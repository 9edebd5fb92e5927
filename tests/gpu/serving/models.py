"""Tiny random models that vLLM can build, in which a mistake in the experts shows in the predictions."""

import json

import torch
import transformers

VOCABULARY = 320
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 384, "norm_topk_prob": True}
HYBRID = QWEN | {
    "shared_expert_intermediate_size": 384,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GROUPED = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 384,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
LATENT = GROUPED | {
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "v_head_dim": 128,
    "moe_layer_freq": 1,
}
FAMILIES = {
    "qwen3_moe": QWEN,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 256},
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "llama4_text": {"num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 384},
    "olmoe": {"num_experts": 8, "norm_topk_prob": False},
    "mixtral": {"num_local_experts": 8},
    "minimax_m2": {
        "num_local_experts": 8,
        "use_qk_norm": True,
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        "rotary_dim": 128,
    },
    "granitemoe": {"num_local_experts": 8, "attention_multiplier": 128**-0.5},
    "glm4_moe": GROUPED,
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy", "scoring_func": "softmax", "norm_topk_prob": False},
    "deepseek_v3": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64, "swiglu_limit": 7.0, "max_position_embeddings": 131072},
    "nemotron_h": GROUPED
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*E",
        "mamba_num_heads": 16,
        "n_groups": 1,
        "moe_shared_expert_intermediate_size": 256,
    },
}


def randomize(name, tensor, transposed):
    """Each layer adds about as much as it is given. Experts, their rows and their column blocks differ in size."""
    noise = torch.randn(tensor.shape)

    def spread(*shape):
        return (torch.rand(shape) * 1.5 - 0.75).exp2()

    if "bias" in name and "dt_" not in name:
        return noise * 0.1
    if "norm" in name:
        return spread(*tensor.shape)
    if tensor.ndim == 2:
        return noise if "embed" in name else noise / tensor.shape[1] ** 0.5
    if tensor.ndim == 3 and "conv" not in name:
        experts, rows, columns = (noise := noise.mT if transposed else noise).shape
        blocks = spread(experts, 1, columns)[..., torch.arange(columns) // 16]
        weights = noise * spread(experts, 1, 1) * spread(experts, rows, 1) * blocks / (1.5 * columns) ** 0.5
        return weights.mT if transposed else weights
    return tensor


def tiny(family, folder, **changes):
    settings = BASE | FAMILIES[family] | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        tensor.copy_(randomize(name, tensor, transposed=family in ("gpt_oss", "llama4_text")))
    model.save_pretrained(folder)
    # vLLM reads some keys of the released configs that transformers does not save.
    saved = folder / "config.json"
    saved.write_text(json.dumps(settings | json.loads(saved.read_text())))
    return folder


def add_tokenizer(folder):
    """A token for each byte, in which printable ASCII keeps its codes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: (at + 33) % 256 for at, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)
