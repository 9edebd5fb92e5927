"""Broken checkpoints, and valid ones that look odd. `tests/engines/loaders` gives the same ones to the real loaders."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from moeconv.kernels.steps import SWIZZLE, apply_steps
from tests.support.checkpoints import EXPERT, edited
from tests.support.edits import (
    add,
    add_third_layer,
    change_all,
    change_in_place,
    configure,
    declare,
    drop,
    encode,
    exchange,
    rename,
    scale,
    set_byte,
    skip_also,
    skip_only,
    stack_experts,
    unquantize,
    unskip,
    zero_bytes,
)

GATE = f"{EXPERT}.gate_proj"
UP = f"{EXPERT}.up_proj"
DOWN = f"{EXPERT}.down_proj"
COMPRESSED_TENSORS = {"dialect": "compressed-tensors"}
ANY_SCALES = {"power_of_two_scales": False}
BOTH_ENGINES = ("vllm", "sglang")


@dataclass
class Case:
    """A tiny model that is quantized and then edited."""

    code: str | None  # The fault that `verify` must find, or None if the result is valid.
    fmt: str
    tensors: Callable | None = None
    config: Callable | None = None
    family: str | None = None
    options: dict = field(default_factory=dict)  # For `quantize`.
    silent: tuple = ()  # The engines whose loaders take the checkpoint, though their answers change.
    also: tuple = ()  # Other faults that the same damage brings.

    def build(self, converted, folder):
        edited(converted(self.fmt, self.family, **self.options), folder, self.tensors, self.config)
        for name in ("tokenizer.json", "preprocessor_config.json"):
            (folder / name).write_text("{}")
        return folder


def interleave_gate_and_up(tensors):
    """Alternates one expert's gate and up rows, and stores the halves of that as gate and up."""
    gate = tensors[f"{GATE}.weight"].view(torch.uint8)
    up = tensors[f"{UP}.weight"].view(torch.uint8)
    first_half, second_half = torch.stack([gate, up], 1).flatten(0, 1).chunk(2)
    gate.copy_(first_half)
    up.copy_(second_half)


def add_bf16_mtp(tensors):
    add_third_layer(tensors)
    unquantize("layers.2.mlp.experts")(tensors)


def target_only_experts(config):
    skip_only()(config)
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:.*experts.*"]


def declare_modelopt_fp8(config):
    skip_list = config["quantization_config"]["ignored_layers"]
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": skip_list}


def also_quantized(code, fmt, modules, family=None, **others):
    """A case in which the modules that a regular expression matches are quantized too, and so not skipped."""
    return Case(code, fmt, encode(modules, fmt), unskip(f"({modules})$"), family, **others)


swizzle_scales = change_all("weight_scale", lambda scales: apply_steps(SWIZZLE, scales[None])[0])

# These show in the config and the headers.
STRUCTURE = {
    "router not skipped": Case("not-skipped", "fp8-block", config=unskip("gate$")),
    "router not skipped, modelopt": Case("not-skipped", "nvfp4", config=unskip("gate$")),
    "router not skipped, where no engine quantizes it": Case(
        None, "fp8-block", config=unskip("gate$"), family="deepseek_v3"
    ),
    "head not skipped": Case("not-skipped", "nvfp4", config=unskip("lm_head")),
    "head not skipped, fp8": Case(None, "fp8-block", config=unskip("lm_head")),
    "attention not skipped": Case("not-skipped", "nvfp4", config=unskip("o_proj"), options=COMPRESSED_TENSORS),
    "one of q, k and v not skipped": Case("not-skipped", "fp8-block", config=unskip("k_proj")),
    "vision not skipped": Case("not-skipped", "fp8-block", config=unskip("visual"), family="qwen3_vl_moe"),
    "no pattern for SGLang's prefix": Case("not-skipped", "nvfp4", config=unskip(r"\*"), family="qwen3_vl_moe"),
    "globs under fp8": Case("not-skipped", "fp8-block", config=skip_only("lm_head", "*.self_attn.*", "*.mlp.gate")),
    "parents under fp8": Case("not-skipped", "fp8", config=skip_only("lm_head", "self_attn", "mlp.gate")),
    "globs under modelopt": Case(None, "nvfp4", config=skip_only("lm_head", "*.self_attn.*", "*.mlp.gate")),
    "patterns under compressed-tensors": Case(
        None, "nvfp4", config=skip_only("re:.*self_attn.*", "re:.*mlp.gate$"), options=COMPRESSED_TENSORS
    ),
    "targets instead of a skip list": Case(
        "not-targeted",
        "nvfp4",
        options=COMPRESSED_TENSORS,
        config=target_only_experts,
    ),
    "mxfp8 with the other key only": Case(
        "not-skipped", "mxfp8", config=lambda config: config["quantization_config"].pop("ignored_layers")
    ),
    "an entry that matches experts": Case("wrongly-skipped", "mxfp8", config=skip_also("model.layers.1")),
    "one expert skipped": Case("wrongly-skipped", "fp8-block", config=skip_also(UP)),
    "bf16 experts": Case("experts-not-quantized", "fp8-block", unquantize(".experts.")),
    "one bf16 layer": Case("experts-not-quantized", "mxfp8", unquantize("layers.1.mlp.experts")),
    "every up in bf16": Case("fused-unlike", "fp8-block", unquantize("up_proj"), also=("experts-not-quantized",)),
    "in_proj_z in bf16": also_quantized("fused-unlike", "nvfp4", "in_proj_qkv", "qwen3_5_moe"),
    "in_proj_z like in_proj_qkv": also_quantized(None, "fp8-block", "in_proj_qkv|in_proj_z", "qwen3_5_moe"),
    "in_proj_a in bf16": also_quantized("fused-unlike", "fp8", "in_proj_b", "qwen3_5_moe"),
    "fp8 embeddings": also_quantized("cannot-be-quantized", "fp8-block", "embed_tokens"),
    "nvfp4 embeddings": also_quantized("cannot-be-quantized", "nvfp4", "embed_tokens"),
    "an fp8 head": also_quantized("cannot-be-quantized", "fp8-block", "lm_head"),
    "an nvfp4 head": also_quantized(None, "nvfp4", "lm_head"),
    "an fp8 convolution": also_quantized("cannot-be-quantized", "fp8", "conv1d", "qwen3_5_moe"),
    "an fp8 router where no engine quantizes it": also_quantized("wrongly-skipped", "fp8", "mlp.gate", "deepseek_v3"),
    "an fp8 norm": Case("tensor-incomplete", "fp8", encode("model.norm", "fp8")),
    "one bf16 expert": Case("experts-unlike", "fp8-block", unquantize(EXPERT)),
    "bf16 mtp": Case(
        "mtp-undeclared",
        "fp8-block",
        add_bf16_mtp,
        configure(num_nextn_predict_layers=1),
        family="deepseek_v3",
        silent=BOTH_ENGINES,
    ),
    "mtp dropped": Case(None, "mxfp8", config=configure(num_nextn_predict_layers=1)),
    "stacked experts": Case("expert-names", "fp8-block", stack_experts),
    "stacked experts that both engines map": Case(None, "fp8-block", stack_experts, family="qwen3_5_moe"),
    "w1 for gate": Case("expert-missing", "fp8-block", rename("gate_proj", "w1")),
    "an absent expert": Case("expert-missing", "mxfp8", drop(EXPERT)),
    "an absent scale": Case("tensor-incomplete", "nvfp4", drop(UP, "scale_2")),
    "a misshapen scale": Case(
        "tensor-incomplete",
        "mxfp8",
        change_all(f"{UP}.weight_scale", lambda scales: scales.repeat(1, 2)),
    ),
    "one input scale absent": Case("input-scale-missing", "nvfp4", drop(DOWN, "input_scale")),
    "no input scales": Case("input-scale-missing", "nvfp4", drop("input_scale"), silent=("sglang",)),
    "no input scales, weight-only": Case(None, "nvfp4a16", drop("input_scale")),
    "modelopt fp8 without input scales": Case(
        "input-scale-missing",
        "fp8",
        config=declare_modelopt_fp8,
    ),
    "mxfp8 scales named _inv": Case("tensor-name", "mxfp8", rename("weight_scale", "weight_scale_inv")),
    "fp8 block scales without _inv": Case("tensor-name", "fp8-block", rename("weight_scale_inv", "weight_scale")),
    "e8m0-typed scales": Case(
        "scale-dtype",
        "mxfp8",
        change_all("weight_scale", lambda scales: scales.view(torch.float8_e8m0fnu)),
        silent=BOTH_ENGINES,
    ),
    "bf16 block scales": Case(
        None, "fp8-block", change_all("weight_scale", torch.Tensor.bfloat16), options=COMPRESSED_TENSORS
    ),
    "another format declared": Case(
        "config-mismatch", "mxfp8", config=declare(quant_method="fp8", weight_block_size=[128, 128])
    ),
    "nothing declared": Case("config-mismatch", "fp8-block", config=lambda config: config.pop("quantization_config")),
    "a wrong width": Case("config-mismatch", "mxfp8", config=configure(moe_intermediate_size=256)),
    "too few experts declared": Case("expert-names", "mxfp8", config=configure(num_experts=2)),
    "an absent projection": Case("tensor-missing", "mxfp8", drop("layers.1.self_attn.o_proj")),
    "an absent norm": Case("tensor-missing", "mxfp8", drop("layers.0.input_layernorm")),
    "an absent router": Case("tensor-missing", "mxfp8", drop("mlp.gate.")),
    "absent embeddings": Case("tensor-missing", "mxfp8", drop("embed_tokens")),
    "an absent head": Case("tensor-missing", "mxfp8", drop("lm_head"), configure(tie_word_embeddings=False)),
    "an absent routing bias": Case("tensor-missing", "mxfp8", drop("correction_bias"), family="deepseek_v3"),
    "an absent shared expert": Case("tensor-missing", "mxfp8", drop("shared_experts"), family="deepseek_v3"),
    "an absent layer": Case("tensor-missing", "mxfp8", drop("layers.1.")),
    "a bf16 shared expert in GLM": Case(
        "shared-expert-fusion", "mxfp8", family="glm4_moe", options={"engine": "vllm"}, silent=("sglang",)
    ),
    "a narrowed routing bias": Case(
        "routing-bias-narrowed",
        "mxfp8",
        change_all("correction_bias", torch.Tensor.bfloat16),
        family="deepseek_v3",
        silent=BOTH_ENGINES,
    ),
}

# These show only in the values.
VALUES = {
    "unequal nvfp4 global scales": Case("global-scales-differ", "nvfp4", scale(f"{UP}.weight_scale_2", 1.1)),
    "one nan block scale": Case("not-finite", "nvfp4", set_byte(f"{DOWN}.weight_scale", 0x7F)),
    "one nan e8m0 scale": Case("not-finite", "mxfp4", set_byte(f"{DOWN}.weight_scale", 0xFF)),
    "one nan code": Case("not-finite", "fp8", set_byte(f"{UP}.weight", 0xFF)),
    "a nan in attention": Case(
        "not-finite",
        "fp8",
        change_in_place("model.layers.0.self_attn.v_proj.weight", lambda tensor: tensor[3, 3].fill_(torch.inf)),
    ),
    "a negative block scale": Case("scale-invalid", "nvfp4", set_byte(f"{UP}.weight_scale", 0xF0)),
    "a zero scale": Case("scale-invalid", "fp8-block", scale(f"{UP}.weight_scale_inv", 0)),
    "scales cast to bytes": Case(
        "scale-invalid", "mxfp8", change_all("weight_scale", torch.zeros_like), also=("weights-implausible",)
    ),
    "a broken promise of powers of two": Case(
        "scale-invalid", "fp8-block", config=declare(scale_fmt="ue8m0"), options=ANY_SCALES
    ),
    "a global scale not inverted": Case(
        "global-scale-inverted",
        "nvfp4",
        change_all("weight_global_scale", torch.reciprocal),
        options=COMPRESSED_TENSORS,
    ),
    "an input scale not inverted": Case("input-scale-invalid", "nvfp4", change_all("input_scale", torch.reciprocal)),
    "a placeholder input scale": Case(
        "input-scale-invalid", "nvfp4", change_all(f"{DOWN}.input_scale", torch.ones_like)
    ),
    "a zero input scale": Case("input-scale-invalid", "nvfp4", scale(f"{DOWN}.input_scale", 0)),
    "down's input scales inverted": Case(
        "input-scale-invalid", "nvfp4", change_all("down_proj.input_scale", torch.reciprocal)
    ),
    "down's input scales far too small": Case(
        "input-scale-invalid", "nvfp4", change_all("down_proj.input_scale", lambda scale: scale / 10_000)
    ),
    "a router of zeros": Case("tensor-dead", "fp8", zero_bytes("layers.1.mlp.gate.weight")),
    "a norm of negative zeros": Case("tensor-dead", "fp8", scale("model.norm.weight", -0.0)),
    "an expert far too large": Case("weights-implausible", "fp8", scale(f"{DOWN}.weight_scale", 448)),
    "one block far too large": Case("weights-implausible", "mxfp8", set_byte(f"{UP}.weight_scale", 135)),
    "one scale's byte zeroed": Case("scale-invalid", "mxfp4", set_byte(f"{UP}.weight_scale", 0)),
    "one matrix's scales zeroed": Case("scale-invalid", "mxfp4", change_all(f"{UP}.weight_scale", torch.zeros_like)),
    "an expert far too small": Case("weights-implausible", "nvfp4", scale(f"{DOWN}.weight_scale_2", 0.01)),
    "a layer of zeros": Case(
        "weights-implausible",
        "fp8",
        zero_bytes(r"1.mlp.*up_proj.weight$"),
    ),
    "every scale inverted": Case("weights-implausible", "fp8-block", change_all("weight_scale_inv", torch.reciprocal)),
    **{f"swizzled {fmt}": Case("scales-swizzled", fmt, swizzle_scales) for fmt in ("nvfp4", "mxfp8", "mxfp4")},
}

# These look valid until they are compared with the source.
AGAINST_SOURCE = {
    **{
        f"halves {fmt}": Case("halves-exchanged", fmt, exchange("gate_proj", "up_proj"))
        for fmt in ("fp8-block", "nvfp4")
    },
    "one expert's halves": Case("halves-exchanged", "mxfp8", exchange(GATE, UP), family="qwen3_moe"),
    "nibbles": Case("nibbles-exchanged", "mxfp4", change_all("weight_packed", lambda codes: codes << 4 | codes >> 4)),
    "two experts": Case("weights-differ", "fp8", exchange("experts.1.", "experts.2.")),
    "one block's scale doubled": Case(
        "weights-differ", "mxfp4", change_in_place(f"{UP}.weight_scale", lambda tensor: tensor[7, 3].add_(1))
    ),
    "one block's scale halved": Case(
        "weights-differ", "mxfp8", change_in_place(f"{UP}.weight_scale", lambda tensor: tensor[7, 3].sub_(1))
    ),
    "one block zeroed": Case(
        "weights-differ", "nvfp4", change_in_place(f"{UP}.weight", lambda tensor: tensor[7, 8:16].zero_())
    ),
    "one tile a tenth off": Case(
        "weights-differ",
        "fp8-block",
        change_in_place(f"{UP}.weight_scale_inv", lambda tensor: tensor[0, 1].mul_(1.1)),
        options=ANY_SCALES,
    ),
    "shuffled rows": Case(
        "weights-differ",
        "fp8",
        change_all(f"{DOWN}.weight", lambda codes: codes.view(torch.uint8).flip(0).view(codes.dtype)),
    ),
    "a transposed matrix": Case(
        "weights-differ", "fp8", change_all(f"{DOWN}.weight", lambda codes: codes.T.reshape(codes.shape))
    ),
    "halves that alternate": Case("weights-differ", "fp8", interleave_gate_and_up),
    "a lost tensor": Case("tensor-missing", "fp8", drop("visual.merger.norm.bias"), family="qwen3_vl_moe"),
    "a stray tensor": Case("tensor-changed", "fp8", add("model.layers.0.self_attn.o_proj.bias", torch.ones(256))),
    "a norm widened and changed": Case(
        "tensor-changed", "fp8", change_all("model.norm.weight", lambda gain: gain.float() * 2)
    ),
    "a norm made integers": Case("tensor-changed", "fp8", change_all("model.norm.weight", torch.Tensor.int)),
    "a changed norm": Case("tensor-changed", "fp8", scale("model.norm.weight", 1.01)),
    "a lost setting": Case("config-changed", "fp8", config=lambda config: config.pop("norm_topk_prob")),
    "a changed setting": Case("config-changed", "fp8", config=configure(norm_topk_prob=False)),
}
