"""A tiny random checkpoint for each MoE model in transformers.

    python -m tests.support.zoo FOLDER [MODEL_TYPE ...]

writes them to FOLDER/<model_type>. All of them take about three minutes and 2 GB. They are as `save_pretrained`
writes them, which is not always how a release is published.
"""

import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

# With these sizes neither stack of experts is square, so a transposition shows.
HIDDEN = 512
WIDTH = 128
EXPERTS = 4
LAYERS = 4

# The models that most people serve.
FIRST_TIER = ("deepseek_v4", "glm_moe_dsa", "glm5_next", "qwen3_5_moe", "qwen4_exp", "kimi_k25", "minimax_m3_vl")
# The engines take these only with stacked experts, and only MXFP4 has such a form.
ONLY_MXFP4 = ("gpt_oss", "openai_privacy_filter")
# These have stacks of their own, which are NVFP4.
ONLY_NVFP4 = ("inkling_mm_model", "muse_spark")
# Neither vLLM nor SGLang loads the experts that moeconv writes for these, and `verify` says so.
UNSERVED = ("dbrx", "inkling2", "inkling2_loop", "zaya")
# MoE models in transformers that get no table, by their folders there, and why.
LEFT_OUT = {
    "doge": "its experts are rows of an embedding",
    "nllb_moe": "it is an encoder-decoder that no engine serves",
    "switch_transformers": "it is an encoder-decoder that no engine serves",
    "vitpose_backbone": "it is no language model",
}

_PLAIN = """
    afmoe aria axk1 axk2 beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ergo ernie4_5_moe
    exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss granitemoe
    granitemoe_swa hy_v3 hy_v4 hy_v4_vl inkling_mm_model inkling2 jetmoe kimi_k25 kolibri1
    laguna lara_mini llama4 mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl mistral4
    mistral_large4 mixtral muse_spark olmoe openai_privacy_filter param2moe phimoe qwen2_moe qwen3_5_moe qwen3_moe
    qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_moe sarvam_mla sarvam_moe solar_open unlimited_ocr
"""
_HYBRID = ["linear_attention", "full_attention"] * 2
_GEMMA = {
    "num_experts": EXPERTS,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "mamba_num_heads": 16,
    "ssm_state_size": 16,
}
# Each model's outermost model_type, with the settings that `shrink` cannot work out.
FAMILIES = {name: {} for name in _PLAIN.split()} | {
    "bailing_hybrid": {
        "expert_swiglu_limit_list": [0, 0, 4, 3],
        "share_expert_swiglu_limit_list": [0, 0, 0, 5],
        "layer_types": _HYBRID,
    },
    "dbrx": {
        "d_model": HIDDEN,
        "n_heads": 4,
        "n_layers": 2,
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": WIDTH, "moe_num_experts": EXPERTS, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "diffusion_gemma": _GEMMA,
    "dots3_note": {"per_layer_config": {layer: {"qk_nope_head_dim": 192} for layer in (2, 3)}},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [2 * WIDTH, WIDTH]},
    "gemma4": _GEMMA | {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "granitemoehybrid": {"mamba_n_heads": 16, "mamba_d_state": 16, "layer_types": _HYBRID},
    "granitemoeshared": {"shared_intermediate_size": WIDTH},
    "hunyuan_v1_moe": {"head_dim": 128},
    "inkling2_loop": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"layer_types": _HYBRID},
    "kolibri1_1": {
        "index_layers": [3],
        "index_num_heads": 1,
        "layer_types": ["sliding_attention"] * 3 + ["indexed_attention"],
        "kv_source_layers": None,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2},
    "nemo_speechlm": _NEMOTRON,
    "nemotron_h": _NEMOTRON,
    "nemotron_h_omni": _NEMOTRON,
    "qwen4_exp": {
        "ple_layer_ids": [2],
        "number_of_conv_states": 3,
        "ple_embed_dim": HIDDEN,
        "ngram_vocab_size_base": 64,
        "split_ngram_parts": 2,
        "eos_token_id": 2,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "step3p7": {
        "sliding_window": 128,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "swiglu_limits": [0, 0, 7, 7],
        "swiglu_limits_shared": [0, 0, 0, 5],
    },
    "zaya": {"num_experts_per_tok": 1},
}

_KEYS_BY_SIZE = {
    HIDDEN: """hidden_size out_hidden_size adapter_in_dim adapter_input_size adapter_out_dim output_dim
        text_hidden_size thinker_hidden_size d_model""",
    WIDTH: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        moe_shared_expert_intermediate_size share_expert_dim expert_ffn_hidden_size q_lora_rank kv_lora_rank
        o_lora_rank""",
    2 * WIDTH: """vocab_size unpadded_vocab_size dense_intermediate_size intermediate_size_mlp ffn_hidden_size
        first_dense_intermediate_size mlp_only_intermediate_size moe_hidden_size encoder_ffn_dim decoder_dim
        projector_hidden_size projection_intermediate_size max_position_embeddings""",
    1: "n_group topk_group num_expert_group",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k",
    4: """num_attention_heads num_heads encoder_attention_heads swa_num_attention_heads swa_num_key_value_heads
        num_sliding_attention_heads linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads
        o_groups""",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS)
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# On saving, transformers 5.27 reverses a renaming too widely. The releases and the engines have the names on the right.
_HY_V4_GATE = (r"(mlp|shared_experts)\.linear_gate", r"\1.gate_proj")
_MISNAMED = {
    "kimi_k25": (r"^(language_model\.model)\.blocks", r"\1.layers"),
    "hy_v4": _HY_V4_GATE,
    "hy_v4_vl": _HY_V4_GATE,
}


def shrink(config, is_text=True):
    """Returns a config's dictionary with small sizes, and with the first entries of its lists by layer."""
    old_depth = config.get("num_hidden_layers", config.get("depth"))
    tower_depth = old_depth if "depths" in config else 1
    depth = LAYERS if is_text else tower_depth
    dropped = ("per_layer_config", "transformers_version", "num_attention_heads_per_layer")
    return {key: _shrunk(config, key, old_depth, depth) for key in config if key not in dropped}


def _shrunk(config, key, old_depth, depth):
    value = config[key]
    is_list = isinstance(value, list | tuple)
    if isinstance(value, dict) and key.endswith("_config"):
        return shrink(value, key in ("text_config", "thinker_config", "talker_config"))
    if key in ("num_hidden_layers", "depth", "encoder_layers", "n_layers"):
        return depth
    if is_list and old_depth and len(value) == old_depth > LAYERS:
        return list(value[:depth])
    if key in ("deepstack_visual_indexes", "global_attn_indexes"):
        return []
    if key in ("n_shared_experts", "num_shared_experts"):
        return value or 1
    if key == "tie_word_embeddings":
        return (config.get("text_config") or {}).get(key, value)
    if key == "hidden_sizes":
        return [32] * len(value)
    if key == "blank_token_id":
        return 2 * WIDTH - 1
    if key == "shared_intermediate_size":
        return value and WIDTH
    if key == "num_key_value_heads":
        return 4 if value == config.get("num_attention_heads") else min(value or 2, 2)
    if key == "num_nextn_predict_layers":
        return 0  # transformers saves no MTP layer
    if key in _TOKEN_IDS:
        return value and _TOKEN_IDS[key]
    if key in _SIZES and not is_list and (value is not None or "expert" in key or "group" in key):
        return _SIZES[key]
    return value


def build_zoo_model(name):
    """Returns the tiny model in BF16."""
    import transformers

    from moeconv.models.families.introspection.building import model_class

    config_class = transformers.CONFIG_MAPPING[name]
    small = shrink(config_class().to_dict())
    small.get("text_config", small).update(FAMILIES[name])
    if "talker_config" in small:
        small["talker_config"]["text_config"]["shared_expert_intermediate_size"] = WIDTH
        small["talker_config"]["spatial_merge_size"] = 2
    config = config_class.from_dict(small)
    transformers.logging.disable_progress_bar()

    def create():
        return model_class(name)._from_config(config, dtype=torch.bfloat16, experts_implementation="eager").eval()

    with torch.device("meta"):
        sizes = {key: parameter.numel() for key, parameter in create().named_parameters()}
    assert sum(sizes.values()) < 100e6, f"{name} is not tiny. Its largest tensor is {max(sizes, key=sizes.get)}."
    torch.manual_seed(0)
    model = create()
    for key, parameter in model.named_parameters():
        is_norm = parameter.shape == (HIDDEN,) and "norm" in key and "bias" not in key
        is_stack = parameter.ndim == 3 and "expert" in key
        is_zero_router = parameter.ndim == 2 and "router" in key and not parameter.any()  # it would count as lost
        if is_stack or is_zero_router:
            parameter.data.normal_(0, 0.02)
        elif is_norm and "post_attention_layernorm" not in key:
            parameter.data.fill_(32)  # shows a bound from the wrong norm
    return model


def save_zoo_model(model, name, folder):
    model.save_pretrained(folder)
    if getattr(model.config, "vision_config", None):  # the engines need this file, whatever it holds
        (Path(folder) / "preprocessor_config.json").write_text("{}")
    if name in _MISNAMED:
        file = Path(folder) / "model.safetensors"
        tensors = {re.sub(*_MISNAMED[name], key): weight.clone() for key, weight in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})


def zoo_in(root):
    """Returns a function from a model_type to its checkpoint under `root`, which is made if it is not there."""

    def checkpoint(model_type):
        if not (root / model_type / "config.json").exists():
            save_zoo_model(build_zoo_model(model_type), model_type, root / model_type)
        return root / model_type

    return checkpoint


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for model_type in sys.argv[2:] or sorted(FAMILIES):
        save_zoo_model(build_zoo_model(model_type), model_type, Path(sys.argv[1]) / model_type)
