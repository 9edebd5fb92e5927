"""Tiny unquantized models under the names and config keys of their makers' releases.

Each is one of the zoo's models, changed as the engines' loaders demand. `zoo` leads from a model_type to its folder.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import load, read_json
from tests.support.zoo import EXPERTS, HIDDEN, LAYERS, WIDTH

# MiMo's fused attention is stored for this many training ranks.
MIMO_CHUNKS = 2


@dataclass
class Release:
    config: dict
    tensors: dict
    # What each quantized weight stands for, in float32, by the name that it would have unquantized.
    values: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # more JSON files, by name
    config_file: str = "config.json"
    shard: str = "model.safetensors"

    @property
    def text_config(self):
        return self.config.get("text_config", self.config)

    def matching(self, pattern):
        return [name for name in self.tensors if re.search(pattern, name)]

    def unquantized(self):
        """The tensors that are no part of a quantized weight."""
        modules = {name.removesuffix(".weight") for name in self.values}
        modules |= {module.rpartition(".")[0] for module in modules if ".shard_" in module}
        modules |= {name.removesuffix(".input_scale") for name in self.matching(r"\.input_scale$")}
        return {name: tensor for name, tensor in self.tensors.items() if name.rpartition(".")[0] not in modules}

    def rename(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()}

    def drop(self, pattern):
        for name in self.matching(pattern):
            del self.tensors[name]

    def add(self, name, *shape):
        """A vector is a norm's gain, and anything else is random."""
        generator = torch.Generator().manual_seed(len(self.tensors))
        values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape, generator=generator) * 0.02
        self.tensors[name] = values.bfloat16()

    def copy_layer(self, source, target):
        """The copy's matrices have their rows reversed, so that it is no duplicate."""
        for name in self.matching(f"^{re.escape(source)}\\."):
            tensor = self.tensors[name]
            self.tensors[target + name.removeprefix(source)] = tensor.flip(-2) if tensor.ndim > 1 else tensor

    def save(self, folder):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / self.shard, {"format": "pt"})
        for name, content in {self.config_file: self.config, **self.files}.items():
            (folder / name).write_text(json.dumps(content))
        return folder


def from_zoo(zoo, model_type):
    folder = zoo(model_type)
    files = {file.name: {} for file in folder.glob("preprocessor_config.json")}
    return Release(read_json(folder), load(folder), files=files)


def fuse_experts(release, pattern=""):
    """Stack the experts of the layers whose names match, with gate above up."""
    for first in release.matching(rf"{pattern}.*\.experts\.0\.gate_proj\.weight"):
        module = first.removesuffix(".0.gate_proj.weight")
        gate, up, down = (
            torch.stack([release.tensors.pop(f"{module}.{expert}.{name}_proj.weight") for expert in range(EXPERTS)])
            for name in ("gate", "up", "down")
        )
        release.tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
    return release


def split_experts(release):
    for name in release.matching(r"\.experts\.gate_up_proj$"):
        module = name.removesuffix(".gate_up_proj")
        gate, up = release.tensors.pop(name).chunk(2, 1)
        for projection, stack in (("gate", gate), ("up", up), ("down", release.tensors.pop(f"{module}.down_proj"))):
            release.tensors |= {f"{module}.{e}.{projection}_proj.weight": matrix for e, matrix in enumerate(stack)}
    return release


def deepseek_v4(zoo):
    release = from_zoo(zoo, "deepseek_v4")
    release.rename(r"^model\.", "")
    release.rename(r"^embed_tokens\.", "embed.")
    release.rename(r"^hc_head\.hc_", "hc_head_")
    release.rename(r"\.attn\.norm\.", ".attn.kv_norm.")
    release.copy_layer(f"layers.{LAYERS - 1}", "mtp.0")
    release.drop(r"^mtp\.0\.attn\.(compressor|indexer)\.")
    for name in ("e_proj", "h_proj"):
        release.add(f"mtp.0.{name}.weight", HIDDEN, HIDDEN)
    for name in ("enorm", "hnorm", "norm"):
        release.add(f"mtp.0.{name}.weight", HIDDEN)
    release.tensors |= {f"mtp.0.{name}": release.tensors[name] for name in release.matching("^hc_head_")}
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"):
        del release.config[key]
    yarn = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
    release.config |= {
        "compress_ratios": [128, 128, 128, 4, 0],
        "num_hash_layers": 3,
        "num_nextn_predict_layers": 1,
        "rope_scaling": yarn,
        "topk_method": "noaux_tc",
    }
    return release


def deepseek_v41(zoo):
    """It has no hash routing and no `hc_head`. Layer 2 compresses for the later ones, and layer 1 has an engram."""
    release = deepseek_v4(zoo)
    release.drop(r"hc_head_|\.tid2eid$|\.attn\.(compressor|indexer)\.|^mtp\.")
    for layer in range(LAYERS):
        release.tensors[f"layers.{layer}.ffn.gate.bias"] = torch.linspace(-0.1, 0.1, EXPERTS)
    shapes = {
        "2.attn.compressor.wkv.weight": (512, HIDDEN),
        "2.attn.compressor.wgate.weight": (512, HIDDEN),
        "2.attn.compressor.norm.weight": (512,),
        "2.attn.indexer.wq_b.weight": (4 * 128, WIDTH),
        "2.attn.indexer.weights_proj.weight": (4, HIDDEN),
        "2.attn.indexer.wk.weight": (128, 512),
        "2.attn.indexer.k_norm.weight": (128,),
        "1.engram.embed.weight": (67 + 71 + 73 + 79, 64),  # a prime number of rows for each size of n-gram and head
        "1.engram.wkv.weight": (5 * HIDDEN, 4 * 64),
        "1.engram.q_weight": (4, HIDDEN),
        "1.engram.k_weight": (4, HIDDEN),
    }
    for name, shape in shapes.items():
        release.add(f"layers.{name}", *shape)
    text = {key: value for key, value in release.config.items() if key not in ("architectures", "num_hash_layers")}
    text |= {
        "model_type": "deepseek_v41_text",
        "num_nextn_predict_layers": 0,
        "compress_ratios": [0, 0, 2, 2],
        "kv_source_layer_ids": [2],
        "index_source_layer_ids": [2],
        "engram_layer_ids": [1],
        "engram_num_embeddings": [290],
        "engram_max_ngram_size": 3,
        "engram_n_heads": 2,
        "engram_head_dim": 64,
        "engram_vocab_size": 64,
        "engram_compressed_vocab_size": 256,
        "engram_pad_token_id": 0,
    }
    release.config = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "text_config": text}
    return release


def glm5(zoo):
    release = from_zoo(zoo, "glm_moe_dsa")
    mtp = f"model.layers.{LAYERS}"
    release.copy_layer(f"model.layers.{LAYERS - 1}", mtp)
    release.add(f"{mtp}.eh_proj.weight", HIDDEN, 2 * HIDDEN)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        release.add(f"{mtp}.{name}.weight", HIDDEN)
    release.config |= {"num_nextn_predict_layers": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
    release.config |= {"scoring_func": "sigmoid"}
    return release


def _qwen_with_mtp(zoo, model_type):
    release = from_zoo(zoo, model_type)
    release.copy_layer(f"model.language_model.layers.{LAYERS - 1}", "mtp.layers.0")
    release.add("mtp.pre_fc_norm_embedding.weight", HIDDEN)
    release.text_config["mtp_num_hidden_layers"] = 1
    return release


def qwen3_5(zoo):
    """Its experts are apart, as in the quantized releases."""
    release = _qwen_with_mtp(zoo, "qwen3_5_moe")
    release.add("mtp.fc.weight", HIDDEN, 2 * HIDDEN)
    for name in ("norm", "pre_fc_norm_hidden"):
        release.add(f"mtp.{name}.weight", HIDDEN)
    return release


def qwen4(zoo):
    """Its experts are apart, as in the quantized releases."""
    release = _qwen_with_mtp(zoo, "qwen4_exp")
    release.copy_layer("model.language_model.hyper_connection_mixer", "mtp.hyper_connection_mixer")
    release.add("mtp.pre_fc_norm_hidden.weight", 4 * HIDDEN)
    for name in ("fc_embedding", "fc_hidden"):
        release.add(f"mtp.{name}.weight", HIDDEN, HIDDEN)
    return release


def kimi_k3(zoo):
    """The language model alone, without the vision tower. Its experts compute SiTU on half the hidden width."""
    release = from_zoo(zoo, "kimi_linear")
    latent = HIDDEN // 2
    release.rename(r"\.0\.block_sparse_moe\.", ".0.mlp.")
    release.drop(r"\.g_[ab]_proj\.")
    for name in release.matching(r"\.experts\.\d+\.w[13]\."):
        release.tensors[name] = release.tensors[name][:, :latent]
    for name in release.matching(r"\.experts\.\d+\.w2\."):
        release.tensors[name] = release.tensors[name][:latent]
    for layer in range(LAYERS):
        release.add(f"model.layers.{layer}.self_attn.g_proj.weight", 4 * 128, HIDDEN)
    for layer in range(1, LAYERS):
        block = f"model.layers.{layer}.block_sparse_moe"
        release.add(f"{block}.routed_expert_down_proj.weight", latent, HIDDEN)
        release.add(f"{block}.routed_expert_up_proj.weight", HIDDEN, latent)
        release.add(f"{block}.routed_expert_norm.weight", latent)
    release.rename("^", "language_model.")
    text = {key: value for key, value in release.config.items() if not key.startswith("linear_")}
    del text["layer_types"], text["mlp_layer_types"]
    text |= {
        "first_k_dense_replace": 1,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "routed_expert_hidden_size": latent,
        "latent_moe_use_norm": True,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2, 4],
            "head_dim": 128,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
            "use_full_rank_gate": True,
        },
    }
    release.config = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "text_config": text}
    return release


def minimax_m3(zoo):
    release = from_zoo(zoo, "minimax_m3_vl")
    for name in release.matching("e_score_correction_bias$"):
        release.tensors[name] = release.tensors[name].float()
    release.text_config.update(
        hidden_act="swigluoai",
        moe_layer_freq=[1] * LAYERS,
        n_shared_experts=1,
        qk_norm_type="per_head",
        scoring_func="sigmoid",
        use_gemma_norm=True,
        use_qk_norm=True,
        use_routing_bias=True,
    )
    return release


def mimo_v2(zoo):
    """`qkv_proj` holds the query, key and value rows of one training rank, and then those of the next."""
    release = from_zoo(zoo, "mimo_v2_flash")
    for layer in range(LAYERS):
        attention = f"model.layers.{layer}.self_attn"
        parts = [release.tensors.pop(f"{attention}.{name}_proj.weight").chunk(MIMO_CHUNKS) for name in "qkv"]
        release.tensors[f"{attention}.qkv_proj.weight"] = torch.cat(
            [torch.cat(rows) for rows in zip(*parts, strict=True)]
        )
    for key in ("layer_types", "mlp_layer_types", "rope_parameters"):
        del release.config[key]
    release.config |= {
        "architectures": ["MiMoV2ForCausalLM"],
        "model_type": "mimo_v2",
        "attention_projection_layout": "fused_qkv",
        "add_swa_attention_sink_bias": True,
        "hybrid_layer_pattern": [0, 1, 1, 1],
        "layernorm_epsilon": 1e-5,
        "moe_layer_freq": [0, 1, 1, 1],
        "partial_rotary_factor": 0.334,
        "rope_theta": 5e6,
        "scoring_func": "sigmoid",
        "sliding_window_size": 128,
        "swa_head_dim": 192,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_v_head_dim": 128,
        "topk_method": "noaux_tc",
    }
    return release


def ling3(zoo):
    release = from_zoo(zoo, "bailing_hybrid")
    release.rename(r"(\.[02]\.attention)\.dense\.", r"\1.o_proj.")
    release.config |= {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "gated_attention_proj_granularity_type": "head_wise",
        "head_dim": 128,
        "layer_group_size": 2,
        "moe_router_enable_expert_bias": True,
        "moe_shared_expert_intermediate_size": WIDTH,
        "n_group": 1,
        "no_kda_lora": True,
        "norm_topk_prob": True,
        "num_experts_per_tok": 2,
        "score_function": "sigmoid",
        "use_bias": False,
        "use_qkv_bias": False,
    }
    return release


def step5(zoo):
    """The language model alone, with dense attention. Gate, up and down are three stacks."""
    release = from_zoo(zoo, "step3p7")
    release.drop(r"^(vision_model|vit_large_projector)\.")
    kept = """hidden_size intermediate_size num_attention_heads num_hidden_layers vocab_size rms_norm_eps head_dim dtype
        moe_intermediate_size share_expert_dim layer_types swiglu_limits swiglu_limits_shared sliding_window
        max_position_embeddings tie_word_embeddings"""
    release.files = {}
    release.config = {key: release.text_config[key] for key in kept.split()} | {
        "architectures": ["Step5ForCausalLM"],
        "model_type": "step5",
        "moe_layers_enum": "1,2,3",
        "moe_num_experts": EXPERTS,
        "moe_top_k": 2,
        "need_fp32_gate": True,
        "num_attention_groups": 2,
        "rope_theta": 1e4,
        "use_head_wise_attn_gate": True,
        "use_moe": True,
        "use_moe_router_bias": True,
    }
    return release


def gemma4(zoo):
    return from_zoo(zoo, "gemma4")


def mistral_large3(zoo):
    """Mistral's own layout: `params.json` and consolidated weights, with DeepSeek's attention."""
    release = from_zoo(zoo, "mistral_large4")
    release.drop(r"^(vision|patch_merger|pre_mm|lerope)|\.attention\.")
    for name in release.matching(r"\.gate\.weight$"):
        release.tensors[name] = release.tensors[name].bfloat16()
    shapes = {
        "wq_a": (WIDTH, HIDDEN),
        "q_a_norm": (WIDTH,),
        "wq_b": (4 * 192, WIDTH),
        "wkv_a_with_mqa": (WIDTH + 64, HIDDEN),
        "kv_a_norm": (WIDTH,),
        "wkv_b": (4 * 256, WIDTH),
        "wo": (HIDDEN, 4 * 128),
    }
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            release.add(f"layers.{layer}.attention.{name}.weight", *shape)
    moe = {
        "expert_hidden_dim": WIDTH,
        "first_k_dense_replace": 1,
        "num_expert_groups": 1,
        "num_expert_groups_per_tok": 1,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "num_shared_experts": 1,
        "route_every_n": 1,
        "routed_scale": 1.0,
    }
    config = {
        "dim": HIDDEN,
        "head_dim": 192,
        "hidden_dim": WIDTH,
        "kv_lora_rank": WIDTH,
        "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 128},
        "max_position_embeddings": 256,
        "moe": moe,
        "n_heads": 4,
        "n_kv_heads": 4,
        "n_layers": LAYERS,
        "norm_eps": 1e-6,
        "q_lora_rank": WIDTH,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rope_theta": 1e4,
        "tied_embeddings": False,
        "v_head_dim": 128,
        "vocab_size": 2 * WIDTH,
        "yarn": {"alpha": 1, "apply_scale": False, "beta": 32, "factor": 2, "original_max_position_embeddings": 128},
    }
    return Release(config, release.tensors, config_file="params.json", shard="consolidated.safetensors")
