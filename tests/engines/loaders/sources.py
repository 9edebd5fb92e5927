"""A tiny unquantized checkpoint of each family, in the form that the engines were written for.

That is the release's form. It has class names, config keys and tensor names that transformers does not write.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tests.support import releases
from tests.support.zoo import EXPERTS, FAMILIES, HIDDEN, LAYERS, WIDTH


@dataclass(frozen=True)
class Changes:
    """How a family's release differs from the zoo's checkpoint, or from what `build` returns."""

    architecture: str | None = None
    engines: tuple[str, ...] = ()  # those for which it is made, if it does not suit both
    loads_more: bool = False  # than the family's rules say, because they also hold for another class or flag
    build: Callable | None = None  # takes the zoo
    top: dict = field(default_factory=dict)  # keys of the config; `ABSENT` removes one
    text: dict = field(default_factory=dict)  # keys of `text_config`, if there is one
    vision: dict = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # patterns of tensors' names, and their replacements
    dropped: str | None = None  # a pattern of tensors' names
    added: dict[str, tuple[int, ...]] = field(default_factory=dict)  # shapes, by name


ABSENT = object()


def write_source(zoo, name, folder):
    release = source_release(zoo, name)
    # SGLang looks for Llama 4's tower in the index.
    release.files[f"{release.shard}.index.json"] = {"weight_map": dict.fromkeys(release.tensors, release.shard)}
    return release.save(folder)


def source_release(zoo, name):
    changes = CHANGES.get(name, Changes())
    release = changes.build(zoo) if changes.build else releases.from_zoo(zoo, name)
    if changes.architecture:
        release.config["architectures"] = [changes.architecture]
    _update(release.text_config, changes.text)
    _update(release.config.get("vision_config"), changes.vision)
    _update(release.config, changes.top)
    if changes.dropped:
        release.drop(changes.dropped)
    for pattern, replacement in changes.renamed.items():
        release.rename(pattern, replacement)
    for tensor, shape in changes.added.items():
        release.add(tensor, *shape)
    return release


def _update(config, changes):
    for key, value in changes.items():
        if value is ABSENT:
            del config[key]
        else:
            config[key] = value


def _qwen3_vl(zoo):
    release = releases.from_zoo(zoo, "qwen3_vl_moe")
    for name in release.matching(r"\.experts\."):
        release.tensors[name] = release.tensors[name].mT
    return release


def _qwen3_omni(zoo):
    release = releases.from_zoo(zoo, "qwen3_omni_moe")
    release.drop(r"^(talker|code2wav)\.")  # both engines serve only the thinker
    release.config["thinker_config"]["vision_config"] |= {"image_size": 768, "apply_vit_abs_pos_embed": True}
    return release


def _gemma4(zoo):
    """The zoo's has no tower, so it borrows DiffusionGemma's."""
    release, other = releases.gemma4(zoo), releases.from_zoo(zoo, "diffusion_gemma")
    for name in other.matching(r"^model\.encoder\.(vision_tower|embed_vision)\."):
        release.tensors[name.replace("encoder.", "", 1)] = other.tensors[name]
    release.config["vision_config"] = other.config["vision_config"]
    return release


def _dbrx(zoo):
    release = releases.from_zoo(zoo, "dbrx")
    for part in ("attn_config", "ffn_config"):  # SGLang refuses the keys that transformers gives every config
        keys = release.config[part].items()
        release.config[part] = {key: value for key, value in keys if key.startswith(_DBRX_KEYS)}
    return release


def _ernie_vl(zoo):
    """The release has one flat config, with a list where the experts for text and for images differ."""
    release = releases.from_zoo(zoo, "ernie4_5_vl_moe")
    text = release.config.pop("text_config")
    release.config = text | release.config | _REMOTE
    release.config |= {
        "model_type": "ernie4_5_moe_vl",
        "moe_num_experts": [EXPERTS, EXPERTS],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [LAYERS - 1, LAYERS - 1],
        "moe_layer_interval": 1,
        "use_moe": True,
        "use_temporal_conv": True,
        "spatial_conv_size": 2,
        "temporal_conv_size": 2,
        "pixel_hidden_size": HIDDEN,
        "im_patch_id": 3,
    }
    return release


def _inkling2(zoo):
    release = releases.from_zoo(zoo, "inkling2")
    for name in release.matching(r"sconv|gate\.weight"):
        release.tensors[name] = release.tensors[name].bfloat16()
    return release


def _step5(zoo, key_heads):
    """With the only sizes for which the engines have kernels. Sliding layers need no indexer."""
    release = releases.step5(zoo)
    indexer = {"enabled": True, "proxy_dim": 256, "num_provider_groups": 1, "region_block_size": 8, "topk": 512}
    indexer |= {"sparse_indexer_num_heads": 4, "sparse_indexer_rope_dim": 32, "sparse_indexer_num_k_heads": 1}
    release.config |= {
        "head_dim": 192,
        "num_attention_groups": key_heads,
        "sliding_window": 512,
        "sparse_config": indexer,
        "layer_types": ["sliding_attention"] * LAYERS,
        "rope_theta": [1e4] * LAYERS,
        "partial_rotary_factors": [1.0] * LAYERS,
    }
    keys = (key_heads * 192, HIDDEN)
    shapes = {"q_proj": (4 * 192, HIDDEN), "k_proj": keys, "v_proj": keys, "o_proj": (HIDDEN, 4 * 192)}
    for layer in range(LAYERS):
        for name, shape in (shapes | {"q_norm": (192,), "k_norm": (192,)}).items():
            release.add(f"model.layers.{layer}.self_attn.{name}.weight", *shape)
    return release


def _text_only(model_type, towers):
    """Some families are also published without towers, and the engines then use another class."""

    def build(zoo):
        release = releases.from_zoo(zoo, model_type)
        release.drop(towers)
        release.rename(r"^model\.language_model\.", "model.")
        return releases.Release(release.text_config, release.tensors)

    return build


_DBRX_KEYS = ("attn_", "clip_", "kv_", "rope_theta", "ffn_", "moe_")
_REMOTE = {"auto_map": {}}  # the release brings its config's class, for which the workers have a stand-in
_DEEPSEEK = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_GLM = {"head_dim": 128}
_QWEN_HYBRID = {"full_attention_interval": 4}
_NO_DEEPSTACK = {"deepstack_visual_indexes": []}
_QWEN4 = _QWEN_HYBRID | {"output_gate_type": "sigmoid"}
_HY4_NAMES = {r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"hc_pre\.hc_head": "hc_head"}
_INKLING2_VISION = {"native_patch_size": 20, "adapter_merge_size": 2, "mlp_ratio": 0.25, "temporal_patch_size": 2}
_INKLING2 = {"intermediate_size": WIDTH, "n_layers_per_attn_res_block": 2, "local_layer_ids": list(range(LAYERS))}
_MOONVIT = {
    "vt_hidden_size": HIDDEN,
    "vt_intermediate_size": WIDTH,
    "vt_num_attention_heads": 4,
    "vt_num_hidden_layers": 1,
    "mm_hidden_size": HIDDEN,
    "text_hidden_size": HIDDEN,
}
_MOONVIT_NAMES = {r"encoder\.patch_embed": "patch_embed"}
_MOONVIT_NORM = {f"mm_projector.pre_norm.{part}": (HIDDEN,) for part in ("weight", "bias")}
# The engines take the engram's table only in FP8, so there is none.
_V41 = {"engram_layer_ids": [], "engram_num_embeddings": [], "compress_ratios": [0, 0, 1, 1]}
_V41_TOWER = {
    "vision.patch_embed.proj.weight": (64, 3 * 14 * 14),
    "vision.patch_embed.proj.bias": (64,),
    "vision.norm.weight": (64,),
    "aligner.w1.weight": (HIDDEN, 9 * 64),
    "aligner.w2.weight": (HIDDEN, HIDDEN),
} | dict.fromkeys(["aligner.w1.bias", "aligner.w2.bias", "image_start", "image_end", "image_newline"], (HIDDEN,))
# SGLang fuses the shared expert only in layers where its limit is the routed experts'.
_LING = {"max_position_embeddings": 256, "share_expert_swiglu_limit_list": [0, 0, 4, 5]}
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4}
_K3_TOWER = {
    "vision_tower.patch_embed.proj.weight": (HIDDEN, 3, 14, 14),
    "vision_tower.patch_embed.pos_emb.weight": (64, 64, HIDDEN),
    "vision_tower.encoder.blocks.0.norm0.weight": (HIDDEN,),
    "vision_tower.encoder.blocks.0.norm1.weight": (HIDDEN,),
    "vision_tower.encoder.blocks.0.wqkv.weight": (3 * HIDDEN, HIDDEN),
    "vision_tower.encoder.blocks.0.wo.weight": (HIDDEN, HIDDEN),
    "vision_tower.encoder.blocks.0.mlp.fc0.weight": (WIDTH, HIDDEN),
    "vision_tower.encoder.blocks.0.mlp.fc1.weight": (HIDDEN, WIDTH),
    "vision_tower.encoder.final_layernorm.weight": (HIDDEN,),
    "mm_projector.proj.0.weight": (4 * HIDDEN, 4 * HIDDEN),
    "mm_projector.proj.2.weight": (HIDDEN, 4 * HIDDEN),
    "mm_projector.post_norm.weight": (HIDDEN,),
}
_BAILING = {
    "num_experts": EXPERTS,
    "num_shared_experts": 1,
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "embedding_dropout": 0.0,
    "use_bias": False,
    "use_qkv_bias": False,
    "rope_theta": 1e4,
}
_STEP = {
    "moe_layers_enum": "1,2,3",
    "moe_num_experts": EXPERTS,
    "moe_top_k": 2,
    "need_fp32_gate": True,
    "num_attention_groups": 2,
    "rope_theta": [1e4] * LAYERS,
    "partial_rotary_factors": [1.0] * LAYERS,
    "use_head_wise_attn_gate": True,
    "use_moe": True,
    "use_moe_router_bias": True,
    "norm_expert_weight": True,
}
_STEP_VISION = {
    "width": HIDDEN,
    "heads": 4,
    "layers": 1,
    "output_dim": None,
    "use_abs_posemb": True,
    "use_cls_token": False,
    "use_rope2d": True,
    "use_ln_pre": True,
    "use_ln_post": False,
    "ls_init_value": 0.1,
}
_INKLING = {
    "dense_intermediate_size": WIDTH,
    "local_layer_ids": list(range(LAYERS)),
    "use_embed_norm": True,
    "use_sconv": True,
    "sconv_kernel_size": 4,
    "use_global_scale": True,
    "use_gate_bias": True,
    "final_logit_softcapping": None,
    "gate_activation": "sigmoid",
    "norm_after_topk": True,
    "q_bias": False,
    "o_bias": False,
    "rel_extent": 512,
}

CHANGES = {
    "afmoe": Changes(text={"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}),
    "bailing_hybrid": Changes(build=releases.ling3, top=_REMOTE | _LING),
    "dbrx": Changes(build=_dbrx),
    "deepseek_ocr2": Changes("DeepseekOCR2ForCausalLM"),
    "deepseek_v2": Changes(text={"moe_layer_freq": 1, "scoring_func": "softmax"}),
    "deepseek_v3": Changes(text=_DEEPSEEK),
    "deepseek_v32": Changes(text=_DEEPSEEK),
    "deepseek_v4": Changes(build=releases.deepseek_v4),
    "deepseek_v41": Changes(
        engines=("sglang",),
        build=releases.deepseek_v41,
        text=_V41,
        dropped=r"\.engram\.|compressor\.wgate",
    ),
    # vLLM always builds the tower, and SGLang does so only if it has layers.
    "deepseek_v41-tower": Changes(
        engines=("vllm",),
        build=releases.deepseek_v41,
        top={"vision_config": {"num_hidden_layers": 0, "hidden_size": 64, "num_attention_heads": 1}},
        text=_V41,
        dropped=r"\.engram\.|compressor\.wgate",
        added=_V41_TOWER,
    ),
    "dots3_note": Changes("Dots3NoteForCausalLM"),
    "ernie4_5_vl_moe": Changes(
        build=_ernie_vl,
        vision={"in_chans": 3, "embed_dim": HIDDEN, "mlp_ratio": 0.25, "hidden_act": "quick_gelu"},
        renamed={r"^model\.vision_model": "vision_model"},
    ),
    "exaone_moe": Changes(text={"is_moe_layer": [False, True, True, True]}),
    "flint": Changes(added={f"model.layers.{layer}.mlp.gate.e_score_correction_bias": (EXPERTS,) for layer in (2, 3)}),
    "gemma4": Changes(build=_gemma4),
    "gemma4-text": Changes("Gemma4ForCausalLM", build=_text_only("gemma4", "vision")),
    # SGLang loads compressed-tensors NVFP4 only while it fuses the shared expert, which a flag turns off.
    "glm4_moe": Changes(text=_GLM, loads_more=True),
    "glm4_moe_lite": Changes(text=_DEEPSEEK | {"first_k_dense_replace": 1}),
    "glm4v_moe": Changes(text=_GLM | {"use_qk_norm": False}),
    "glm5_next": Changes(
        text=_DEEPSEEK
        | {
            "index_kpool_compress": True,
            "mhc": True,
            "indexer_rope_interleave": True,
            "mla_use_nope": True,
            "first_k_dense_replace": 3,
        }
    ),
    "glm_moe_dsa": Changes(build=releases.glm5),
    "hunyuan_v1_moe": Changes(
        text={"moe_intermediate_size": WIDTH, "use_mixed_mlp_moe": True, "num_shared_expert": 1, "use_qk_norm": True}
    ),
    "hy_v3": Changes(
        text={"first_k_dense_replace": 1, "route_norm": True, "expert_hidden_dim": WIDTH, "qk_norm": True}
    ),
    "hy_v4": Changes(renamed=_HY4_NAMES),
    "hy_v4_vl": Changes(renamed=_HY4_NAMES),
    "inkling2": Changes(build=_inkling2, text=_INKLING2, vision=_INKLING2_VISION),
    "inkling_mm_model": Changes(
        text=_INKLING,
        vision={"decoder_dmodel": HIDDEN, "n_channels": 3, "use_vision_norm": True, "vision_encoder_type": "hmlp"},
        top={
            "audio_config": {
                "decoder_dmodel": HIDDEN,
                "n_mel_bins": 80,
                "mel_vocab_size": 256,
                "use_audio_norm": True,
                "audio_mode": "dmel",
            }
        },
    ),
    "kimi_k2": Changes(
        build=lambda zoo: releases.from_zoo(zoo, "deepseek_v3"), text=_DEEPSEEK | {"model_type": "kimi_k2"}
    ),
    "kimi_k25": Changes(
        "KimiK25ForConditionalGeneration",
        text=_DEEPSEEK | {"architectures": ["DeepseekV3ForCausalLM"]},
        vision=_MOONVIT,
        dropped="pre_norm",
        renamed=_MOONVIT_NAMES,
        added=_MOONVIT_NORM,
    ),
    "kimi_k3": Changes(
        build=releases.kimi_k3,
        text={"linear_attn_config": _KDA | {"use_full_rank_gate": True}, "mla_use_output_gate": True},
        top={"vision_config": _MOONVIT | {"qkv_hidden_size": HIDDEN}},
        added=_K3_TOWER,
    ),
    "kimi_linear": Changes(
        text={
            "first_k_dense_replace": 1,
            "mla_use_nope": True,
            "linear_attn_config": _KDA,
        },
        renamed={r"block_sparse_moe\.(\w+_proj)": r"mlp.\1"},
    ),
    "llama4-text": Changes(
        "Llama4ForCausalLM",
        engines=("vllm",),
        build=_text_only("llama4", "^(vision|multi_modal)"),
        renamed={r"^language_model\.": ""},
    ),
    "longcat_flash": Changes(
        text={"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity", "rope_theta": 1e7},
        top={"rope_scaling": {"rope_type": "default", "rope_theta": 1e7}},
    ),
    "mimo_v2": Changes(build=releases.mimo_v2, top=_REMOTE),
    "mimo_v2_flash": Changes(
        build=lambda zoo: releases.Release(
            releases.mimo_v2(zoo).config, releases.from_zoo(zoo, "mimo_v2_flash").tensors
        ),
        architecture="MiMoV2FlashForCausalLM",
        top=_REMOTE | {"model_type": "mimo_v2_flash", "attention_projection_layout": ABSENT},
    ),
    "minicpm5_moe": Changes("MiniCPM5MoEForCausalLM"),
    "minimax_m2": Changes(
        text={"scoring_func": "sigmoid", "use_qk_norm": True, "use_routing_bias": True, "rotary_dim": 64}
    ),
    "minimax_m3_vl": Changes(
        build=releases.minimax_m3,
        vision={
            "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
            "position_embedding_type": "rope",
            "rope_mode": "3d",
            "vision_segment_max_frames": 4,
        },
    ),
    "mistral_large3": Changes(build=releases.mistral_large3),
    "muse_spark": Changes(
        text={"num_shared_experts": 0},
        top={"out_hidden_size": 4 * HIDDEN},
        added={"model.vision_adapter.fc1.weight": (2 * WIDTH, 4 * HIDDEN)},
    ),
    "param2moe": Changes("Param2MoEForCausalLM", top=_REMOTE | _BAILING | {"num_shared_experts": 2}),
    "phimoe": Changes(
        "PhiMoEForCausalLM",
        text={"attention_bias": True, "lm_head_bias": True},
        added={"lm_head.bias": (2 * WIDTH,)}
        | {
            f"model.layers.{layer}.self_attn.{name}_proj.bias": (HIDDEN if name in "qo" else HIDDEN // 2,)
            for layer in range(LAYERS)
            for name in "qkvo"
        },
    ),
    "qwen3_5_moe": Changes(
        build=lambda zoo: releases.fuse_experts(releases.qwen3_5(zoo), "^model"),
        text=_QWEN_HYBRID,
        vision=_NO_DEEPSTACK,
    ),
    "qwen3_5_moe-text": Changes("Qwen3_5MoeForCausalLM", build=_text_only("qwen3_5_moe", "visual"), text=_QWEN_HYBRID),
    "qwen3_next": Changes(text=_QWEN_HYBRID),
    "qwen3_omni_moe": Changes(build=_qwen3_omni),
    "qwen3_vl_moe": Changes(build=_qwen3_vl, text={"norm_topk_prob": True}),
    "qwen4_exp": Changes(
        build=lambda zoo: releases.fuse_experts(releases.qwen4(zoo)), text=_QWEN4, vision=_NO_DEEPSTACK
    ),
    "qwen4_moe": Changes(text=_QWEN4, vision=_NO_DEEPSTACK),
    "sarvam_mla": Changes("SarvamMLAForCausalLM", top=_REMOTE | _BAILING),
    "sarvam_moe": Changes("SarvamMoEForCausalLM", top=_REMOTE | _BAILING),
    "step3p7": Changes(top=_REMOTE, text=_STEP | {"architectures": ["Step3p5ForCausalLM"]}, vision=_STEP_VISION),
    "step3p7-text": Changes(
        "Step3p5ForCausalLM", build=_text_only("step3p7", "^(vision_model|vit_)"), text=_STEP, loads_more=True
    ),
    # vLLM wants several key heads, and SGLang a rank for each.
    "step5": Changes(engines=("vllm",), build=partial(_step5, key_heads=2)),
    "step5-one-key-head": Changes(engines=("sglang",), build=partial(_step5, key_heads=1)),
    "unlimited_ocr": Changes("UnlimitedOCRForCausalLM"),
}
# A name is a family's, and then any variant after a dash.
NAMES = sorted(FAMILIES.keys() | CHANGES.keys())
