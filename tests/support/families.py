"""A tiny model of every family, built and saved by transformers."""

import torch

from tests.support.checkpoints import load, read_json, save

_BASE = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 128, "norm_topk_prob": True}
_SHARED = {**_QWEN, "shared_expert_intermediate_size": 256}
_HYBRID = {
    **_SHARED,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_GROUPED = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
_DEEPSEEK = {
    **_GROUPED,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 256}
_QWEN_VISION |= {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
_LLAMA_VISION = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1}
_LLAMA_VISION |= {"image_size": 28, "projector_input_dim": 64, "projector_output_dim": 64, "vision_output_dim": 64}
_NEMOTRON = {
    **_GROUPED,
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "*E-",
    "moe_shared_expert_intermediate_size": 256,
    "mamba_num_heads": 8,
    "n_groups": 1,
}

# A key is a family, then any variant after a dash.
SETTINGS = {
    "qwen2_moe": _SHARED | {"norm_topk_prob": False},
    "qwen3_moe": _QWEN,
    "qwen3_next": _HYBRID,
    "qwen3_5_moe": _HYBRID | {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.25}},
    "qwen3_vl_moe": _QWEN | {"rope_parameters": _MROPE | {"mrope_section": [16, 8, 8]}},
    "olmoe": {"num_experts": 4, "num_key_value_heads": 4},
    "mixtral": {"num_local_experts": 4},
    "minimax_m2": {
        "num_local_experts": 4,
        "use_qk_norm": True,
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        "rotary_dim": 64,
    },
    "deepseek_v2": _DEEPSEEK
    | {"topk_method": "group_limited_greedy", "scoring_func": "softmax", "norm_topk_prob": False},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 64},
    "kimi_k2": _DEEPSEEK | {"n_group": 1, "topk_group": 1},
    "glm4_moe": _GROUPED,
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "llama4": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 128},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 256, "swiglu_limit": 7.0},
    "nemotron_h": _NEMOTRON,
    "nemotron_h-latent": _NEMOTRON | {"moe_latent_size": 128},
}
_VISION = {"qwen3_5_moe": _QWEN_VISION, "qwen3_vl_moe": _QWEN_VISION, "llama4": _LLAMA_VISION}
# Kimi-K2 ships DeepSeek-V3's code under its own name.
_BUILT_AS = {"kimi_k2": "deepseek_v3"}


def auto_class(name):
    import transformers

    return transformers.AutoModelForImageTextToText if name in _VISION else transformers.AutoModelForCausalLM


def make_family(name, folder):
    """Returns the model in float32. Its values are those saved, in BF16."""
    import transformers

    family = name.partition("-")[0]
    settings = _BASE | SETTINGS[name]
    arguments = {"text_config": settings, "vision_config": _VISION[name]} if name in _VISION else settings
    config = transformers.AutoConfig.for_model(_BUILT_AS.get(family, family), **arguments)
    torch.manual_seed(0)
    model = auto_class(name).from_config(config, experts_implementation="eager").eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.ndim > 1 or "bias" in key:
                tensor.normal_(std=0.05)
            if "e_score" not in key:  # releases keep the routing bias in F32
                tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)

    saved = read_json(folder) | {"model_type": family, "dtype": "bfloat16"}
    text = saved.get("text_config", saved)
    text |= {key: value for key, value in settings.items() if key not in text}  # the engines want the releases' keys
    tensors = {key: value if "e_score" in key else value.bfloat16() for key, value in load(folder).items()}
    save(folder, tensors, saved)
    return model


def moe_blocks(model):
    return [module for module in model.modules() if hasattr(module, "experts")]
