"""A tiny checkpoint in each form in which a flagship model is published.

    python -m tests.support.published ZOO FOLDER [NAME ...]

writes them to FOLDER/<name>, from the models that `tests.support.zoo` wrote to ZOO. In a test, `FORMS[name](zoo)` gives
a `Release`, which has `save(folder)` and the `values` of its quantized weights. Names and config keys follow the
engines' loaders, and the numbers come from `tests.support.encoders`.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tests.support import encoders, integers, other_dialects, releases

ROUTED = r"\.experts\.\d+\.\w+\.weight$"
STEP_STACKS = r"\.moe\.(gate|up|down)_proj\.weight$"
MLPS = r"(gate_proj|up_proj|down_proj|\.w[123])\.weight$"
E8M0 = torch.float8_e8m0fnu
FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}

_DEEPSEEK_LINEARS = r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|shared_experts\.w.|[eh]_proj|engram\.wkv)\.weight$"
_GLM_LINEARS = rf"{MLPS}|(_[abo]_proj|o_proj|with_mqa|indexer\.wk|indexer\.wq_b)\.weight$"
_QWEN_LINEARS = r"layers\..*\.(gate_proj|up_proj|down_proj|[qkvo]_proj|in_proj_qkv|in_proj_z|out_proj)\.weight$"
# The gates that have one row for each head stay unquantized.
_LING_LINEARS = rf"{MLPS}|(\.[qkvfo]_proj|[02]\.attention\.g_proj|dense|with_mqa|kv_b_proj)\.weight$"
_MINIMAX_LINEARS = rf"^language_model.*({MLPS}|[qkvo]_proj\.weight$)"
_MISTRAL_LINEARS = r"\.(w[123]|wq_a|wq_b|wkv_a_with_mqa|wkv_b|wo)\.weight$"


def quantize(release, pattern, encode, parts):
    """Replace each unquantized weight that matches. `parts` gives the tensors of an `Encoded`, by their last names."""
    for name in release.matching(pattern):
        if name not in release.values:
            store(release, name, encode(release.tensors[name]), parts)


def store(release, name, encoded, parts):
    del release.tensors[name]
    release.values[name] = encoded.values
    release.tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts(encoded).items()}


def with_scales(suffix, codes_as=None, scales_as=None, codes="weight"):
    def parts(encoded):
        return {
            codes: encoded.codes.view(codes_as or encoded.codes.dtype),
            suffix: encoded.scales.view(scales_as or encoded.scales.dtype),
        }

    return parts


def quantize_fused(release, pattern, encode, parts):
    """As `quantize`, but gate and up are encoded under the largest magnitude in either, as are MLA's first two."""
    partners = {"gate_proj": "up_proj", "w1": "w3", "wq_a": "wkv_a_with_mqa"}
    partners |= {second: first for first, second in partners.items()}
    original = dict(release.tensors)
    for name in release.matching(pattern):
        parent, last, _ = name.rsplit(".", 2)
        pair = torch.cat([original[name], original[f"{parent}.{partners.get(last, last)}.weight"]], -2)
        store(release, name, encode(original[name], pair.float().abs().amax((-2, -1))), parts)


def modelopt_nvfp4_parts(encoded):
    """NVIDIA's recent releases set every input scale to exactly 1."""
    scalars = {"weight_scale_2": encoded.global_scale, "input_scale": torch.ones_like(encoded.global_scale)}
    return {"weight": encoded.codes, "weight_scale": encoded.scales, **scalars}


def packed_nvfp4_parts(encoded):
    scalars = {"weight_global_scale": 1 / encoded.global_scale.view(1), "input_global_scale": torch.tensor([16.0])}
    return {"weight_packed": encoded.codes, "weight_scale": encoded.scales, **scalars}


def unquantized_linears(release):
    matrices = (name for name in release.matching(r"\.weight$") if release.tensors[name].ndim == 2)
    return sorted({"lm_head", *(name.removesuffix(".weight") for name in matrices if name not in release.values)})


def declare(release, config):
    release.config["quantization_config"] = config
    return release


def compressed_tensors(fmt, weights, inputs, ignore):
    group = {"targets": ["Linear"], "format": fmt, "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": fmt, "quantization_status": "compressed"}
    return config | {"config_groups": {"group_0": group}, "ignore": ignore}


def arguments(bits, strategy, kind="float", dynamic=False, **more):
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, "dynamic": dynamic, **more}


def fp8_block(release, pattern):
    quantize(release, pattern, encoders.fp8_blocks, with_scales("weight_scale_inv"))
    return declare(release, FP8_BLOCK | {"modules_to_not_convert": unquantized_linears(release)})


def nvidia_nvfp4(release, pattern=ROUTED, also_ignored=()):
    """Only the main layers' routed experts are quantized. An FP8 cache is declared, and has no scales."""
    mtp = rf"^(mtp|model\.layers\.{releases.LAYERS})\."
    quantize_fused(release, rf"^(?!{mtp}).*{pattern}", encoders.nvfp4, modelopt_nvfp4_parts)
    layers = {re.match(mtp, name)[0].rstrip(".") + "*" for name in release.matching(mtp)}
    ignore = sorted(
        {*layers, *also_ignored, *(name for name in unquantized_linears(release) if not re.match(mtp, name))}
    )
    fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    producer = {"name": "modelopt", "version": "0.49.0"}
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ignore}
    release.files["hf_quant_config.json"] = {"producer": producer, "quantization": settings}
    groups = {"group_0": {"input_activations": fp4, "weights": fp4, "targets": ["Linear"]}}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": groups, "ignore": ignore}
    return declare(release, config | {"kv_cache_scheme": FP8_CACHE, "producer": producer})


def _deepseek_fp4(release, block):
    exponents = with_scales("scale", scales_as=E8M0)
    quantize(release, ROUTED, encoders.mxfp4, with_scales("scale", torch.int8, E8M0))
    quantize(release, _DEEPSEEK_LINEARS, partial(encoders.fp8_exponents, height=block, width=block), exponents)
    quantize(release, r"engram\.embed\.weight$", partial(encoders.fp8_exponents, height=1, width=32), exponents)
    return declare(release, FP8_BLOCK | {"scale_fmt": "ue8m0", "weight_block_size": [block, block]})


def deepseek_v4(release):
    _deepseek_fp4(release, 128)
    release.config["expert_dtype"] = "fp4"
    return release


def deepseek_v4_base(release):
    """Its scales are powers of two, stored as float32."""
    encode = partial(encoders.fp8_blocks, power_of_two=True)
    quantize(release, f"{ROUTED}|{_DEEPSEEK_LINEARS}", encode, with_scales("scale"))
    release.config["expert_dtype"] = "fp8"
    return declare(release, FP8_BLOCK | {"scale_fmt": "ue8m0"})


def deepseek_v41(release):
    _deepseek_fp4(release, 32)
    release.config["quantization_config"]["expert_dtype"] = "fp4"
    return release


def _deepseek_nvfp4(release, block):
    """The main layers' experts are NVFP4. All else stays as DeepSeek published it, the MTP layer's experts too."""
    quantize_fused(release, rf"^layers\..*{ROUTED}", encoders.nvfp4, modelopt_nvfp4_parts)
    _deepseek_fp4(release, block)
    algorithm = {"quant_algo": "NVFP4", "group_size": 16}
    layers = {f"layers.{layer}.ffn.experts": algorithm for layer in range(releases.LAYERS)}
    ignore = ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
    settings = {"quant_algo": "MIXED_PRECISION", "group_size": 16, "quantized_layers": layers}
    producer = {"name": "modelopt", "version": "0.49.0"}
    in_file = settings | {"kv_cache_quant_algo": None, "exclude_modules": ignore}
    release.files["hf_quant_config.json"] = {"producer": producer, "quantization": in_file}
    release.config["quantization_config"] |= settings | {"moe_quant_algo": "NVFP4", "ignore": ignore}
    release.config["quantization_config"]["producer"] = producer
    release.config["expert_dtype"] = "fp4"
    return release


def qwen4_fp8(release):
    """The shards of the n-gram table have one scale between them."""
    shards = release.matching(r"ngram_embedding\.shard_\d+\.weight$")
    amax = max(release.tensors[name].float().abs().max() for name in shards)
    for name in shards:
        encoded = encoders.fp8_tensor(release.tensors[name], amax, torch.bfloat16)
        store(release, name, encoded, lambda encoded: {"weight": encoded.codes})
        release.tensors[re.sub(r"shard_\d+\.weight", "weight_scale", name)] = encoded.scales.view(1)
    return fp8_block(release, ROUTED)


def qwen4_nvfp4_mixed(release):
    """NVIDIA's, made from the FP8 release. The n-gram table and the MTP layer's experts stay as they were there."""
    quantize_fused(release, rf"^model\..*{ROUTED}", encoders.nvfp4, modelopt_nvfp4_parts)
    qwen4_fp8(release)
    main = "model.language_model.layers"
    layers = {
        f"{main}.{layer}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in range(releases.LAYERS)
    }
    layers[f"{main}.1.ple.ple_embedding.ngram_embedding"] = {"quant_algo": "FP8"}
    layers["mtp.layers.0.mlp.experts"] = {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return declare(release, config | {"ignore": unquantized_linears(release)})


# The releases leave out the router.
_KIMI_IGNORE = [
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    "re:.*lm_head.*",
    "re:.*vision_tower.*",
    "re:.*mm_projector.*",
]


def kimi_k3(release):
    quantize(release, ROUTED, encoders.mxfp4, with_scales("weight_scale", codes="weight_packed"))
    weights = arguments(4, "group", group_size=32, scale_dtype="torch.uint8")
    release.text_config["quantization_config"] = compressed_tensors("mxfp4-pack-quantized", weights, None, _KIMI_IGNORE)
    return release


def _minimax_mxfp8(release):
    encode = partial(encoders.fp8_exponents, height=1, width=32)
    quantize(release, _MINIMAX_LINEARS, encode, with_scales("weight_scale_inv"))
    config = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    return declare(release, config | {"ignored_layers": unquantized_linears(release)})


def minimax_m31(release):
    """NVFP4 experts under compressed-tensors' names, beside MXFP8 linears."""
    quantize_fused(release, ROUTED, encoders.nvfp4, packed_nvfp4_parts)
    experts = {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}
    _minimax_mxfp8(release).config["quantization_config"] |= experts
    return release


def _mimo_fp8(release):
    """The blocks of `qkv_proj` begin anew in each training rank's rows."""
    for name in release.matching(r"qkv_proj\.weight$"):
        chunks = [encoders.fp8_blocks(rows) for rows in release.tensors[name].chunk(releases.MIMO_CHUNKS)]
        joined = {part: torch.cat([getattr(chunk, part) for chunk in chunks]) for part in ("values", "codes", "scales")}
        store(release, name, encoders.Encoded(**joined), with_scales("weight_scale_inv"))
    quantize(release, MLPS, encoders.fp8_blocks, with_scales("weight_scale_inv"))
    return declare(release, FP8_BLOCK | {"ignored_layers": unquantized_linears(release)})


def mimo_v2_mxfp4(release):
    quantize(release, ROUTED, encoders.mxfp4, with_scales("weight_scale"))
    _mimo_fp8(release).config["quantization_config"]["store_dtype"] = "mxfp4"
    return release


def ling3_mxfp4(release):
    quantize(release, ROUTED, encoders.mxfp4, with_scales("weight_scale_inv", torch.int8, E8M0))
    fp8_block(release, _LING_LINEARS).config["quantization_config"]["routed_experts_quant_method"] = "mxfp4"
    return release


def mistral_fp8(release):
    def parts(encoded):
        return {"weight": encoded.codes, "qscale_weight": encoded.scales, "qscale_act": torch.tensor(0.25).bfloat16()}

    quantize(release, _MISTRAL_LINEARS, partial(encoders.fp8_tensor, scale_dtype=torch.bfloat16), parts)
    release.config["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    return release


def mistral_nvfp4(release):
    """The ignore list has the engines' names for the modules, not those on disk."""
    quantize_fused(release, r"\.w[123]\.weight$", encoders.nvfp4, packed_nvfp4_parts)
    weights = arguments(4, "tensor_group", group_size=16)
    ignore = ["model.embed_tokens", "re:.*self_attn.*", "re:.*gate$", "lm_head"]
    return declare(release, compressed_tensors("nvfp4-pack-quantized", weights, weights | {"dynamic": "local"}, ignore))


def gemma4_fp8_channel(release):
    releases.split_experts(release)

    def encode(weight):
        return encoders.fp8_blocks(weight, 1, weight.shape[1])

    quantize(release, ROUTED, encode, with_scales("weight_scale"))
    weights, inputs = arguments(8, "channel"), arguments(8, "token", dynamic=True)
    return declare(release, compressed_tensors("float-quantized", weights, inputs, unquantized_linears(release)))


def gemma4_nvfp4(release):
    return nvidia_nvfp4(releases.split_experts(release), also_ignored=["model.vision_tower*"])


def unchanged(release):
    return release


def kimi_k25_int4(release):
    def parts(encoded):
        shape = torch.tensor(encoded.values.shape, dtype=torch.int32)
        return {"weight_packed": encoded.codes, "weight_scale": encoded.scales, "weight_shape": shape}

    quantize(release, ROUTED, encoders.int4, parts)
    weights = arguments(4, "group", "int", group_size=32)
    config = compressed_tensors("pack-quantized", weights, None, _KIMI_IGNORE)
    release.text_config["quantization_config"] = config
    return release


def qwen_gptq(release):
    quantize(release, ROUTED, integers.rounded, integers.gptq)
    rules = {f"-:.*{word}.*": {} for word in ("attn", "shared_expert", "visual")}
    return declare(release, integers.gptq_config(dynamic=rules))


def qwen_awq(release):
    quantize(release, ROUTED, partial(integers.rounded, symmetric=False), integers.awq)
    return declare(release, integers.awq_config(modules_to_not_convert=unquantized_linears(release)))


def quark_mxfp4(release, pattern=ROUTED):
    quantize(release, pattern, encoders.mxfp4, with_scales("weight_scale"))
    layer = other_dialects.quark_layer(other_dialects.MXFP4, other_dialects.MXFP4)
    return declare(release, other_dialects.quark_config(layer, unquantized_linears(release)))


def quark_int4(release):
    """Only the names, dtypes and shapes are true to Quark."""

    def parts(encoded):
        rows, columns = encoded.values.shape
        zeros = torch.zeros(columns // 32, rows // 8, dtype=torch.int32)
        codes = encoded.codes.view(columns, rows // 8)
        return {"weight": codes, "weight_scale": encoded.scales.T, "weight_zero_point": zeros}

    quantize(release, ROUTED, encoders.int4, parts)
    layer = other_dialects.quark_layer({"dtype": "int4", "qscheme": "per_group", "group_size": 32}, None)
    return declare(release, other_dialects.quark_config(layer, unquantized_linears(release)))


def w4afp8(release, linears=_GLM_LINEARS):
    quantize(release, ROUTED, other_dialects.signed_int4, with_scales("weight_scale_inv"))
    other_dialects.add_input_scales(release, {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"})
    return declare(fp8_block(release, linears), {"quant_method": "w4afp8"})


@dataclass(frozen=True)
class Form:
    family: str
    model: Callable  # from the zoo to the unquantized `Release`
    publish: Callable  # puts that in this form

    def __call__(self, zoo):
        return self.publish(self.model(zoo))


_deepseek_v4 = partial(Form, "deepseek_v4", releases.deepseek_v4)
_deepseek_v41 = partial(Form, "deepseek_v41", releases.deepseek_v41)
_gemma4 = partial(Form, "gemma4", releases.gemma4)
_glm5 = partial(Form, "glm_moe_dsa", releases.glm5)
_kimi_k3 = partial(Form, "kimi_k3", releases.kimi_k3)
_mimo = partial(Form, "mimo_v2", releases.mimo_v2)
_minimax = partial(Form, "minimax_m3_vl", releases.minimax_m3)
_mistral = partial(Form, "mistral_large3", releases.mistral_large3)
_qwen3_5 = partial(Form, "qwen3_5_moe", releases.qwen3_5)
_qwen4 = partial(Form, "qwen4_exp", releases.qwen4)
_step5 = partial(Form, "step5", releases.step5)

FORMS = {
    "deepseek-v4": _deepseek_v4(deepseek_v4),
    "deepseek-v4-base": _deepseek_v4(deepseek_v4_base),
    "deepseek-v4-nvfp4": _deepseek_v4(partial(_deepseek_nvfp4, block=128)),
    "deepseek-v4.1": _deepseek_v41(deepseek_v41),
    "deepseek-v4.1-nvfp4": _deepseek_v41(partial(_deepseek_nvfp4, block=32)),
    "gemma4-fp8-channel": _gemma4(gemma4_fp8_channel),
    "gemma4-nvfp4": _gemma4(gemma4_nvfp4),
    "glm-5-fp8": _glm5(partial(fp8_block, pattern=_GLM_LINEARS)),
    "glm-5-nvfp4": _glm5(nvidia_nvfp4),
    "glm-5-quark": _glm5(quark_mxfp4),
    "glm-5-w4afp8": _glm5(w4afp8),
    "kimi-k2.5-int4": Form("kimi_k25", partial(releases.from_zoo, model_type="kimi_k25"), kimi_k25_int4),
    "kimi-k3": _kimi_k3(kimi_k3),
    "kimi-k3-nvfp4": _kimi_k3(nvidia_nvfp4),
    "ling-3-mxfp4": Form("bailing_hybrid", releases.ling3, ling3_mxfp4),
    "mimo-v2.5-fp8": _mimo(_mimo_fp8),
    "mimo-v2.5-mxfp4": _mimo(mimo_v2_mxfp4),
    "minimax-m3-mxfp8": _minimax(_minimax_mxfp8),
    "minimax-m3-nvfp4": _minimax(nvidia_nvfp4),
    "minimax-m3.1": _minimax(minimax_m31),
    "mistral-large-3": _mistral(unchanged),
    "mistral-large-3-fp8": _mistral(mistral_fp8),
    "mistral-large-3-nvfp4": _mistral(mistral_nvfp4),
    "qwen3.5": _qwen3_5(partial(releases.fuse_experts, pattern="^model")),
    "qwen3.5-awq": _qwen3_5(qwen_awq),
    "qwen3.5-gptq": _qwen3_5(qwen_gptq),
    "qwen3.5-fp8": _qwen3_5(partial(fp8_block, pattern=_QWEN_LINEARS)),
    "qwen3.5-nvfp4": _qwen3_5(nvidia_nvfp4),
    "qwen4": _qwen4(releases.fuse_experts),
    "qwen4-fp8": _qwen4(qwen4_fp8),
    "qwen4-nvfp4": _qwen4(nvidia_nvfp4),
    "qwen4-nvfp4-mixed": _qwen4(qwen4_nvfp4_mixed),
    "step-5": _step5(unchanged),
    "step-5-fp8": _step5(partial(fp8_block, pattern=STEP_STACKS)),
    "step-5-nvfp4": _step5(partial(nvidia_nvfp4, pattern=STEP_STACKS)),
}


def inkling_nvfp4(release):
    """The experts stay stacked, under names of Inkling's own. Only ModelOpt's file declares them."""
    for name in release.matching(r"\.experts\.w(13|2)_weight$"):
        encoded = encoders.nvfp4(release.tensors[name])
        release.tensors |= {
            name: encoded.codes,
            f"{name}.scale": encoded.scales,
            f"{name}.scale2": encoded.global_scale,
            f"{name}.input_amax": torch.tensor([8.0]),
            f"{name}.original_shape": torch.tensor(encoded.values.shape),
        }
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": unquantized_linears(release)}
    quantizer = {"num_bits": [2, 1], "block_sizes": {"-1": 16, "type": "dynamic", "scale_bits": [4, 3]}}
    settings["modelopt_quant_config"] = {"quant_cfg": {"*weight_quantizer": quantizer}, "algorithm": "max"}
    release.files["hf_quant_config.json"] = {"quantization": settings}
    return release


# Sound releases in forms that moeconv does not read.
UNREAD_FORMS = {
    "glm-5-quark-int4": _glm5(quark_int4),
}

if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    every_form = FORMS | UNREAD_FORMS
    for form in sys.argv[3:] or every_form:
        every_form[form](Path(sys.argv[1]).joinpath).save(Path(sys.argv[2]) / form)
