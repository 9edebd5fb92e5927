"""Broken checkpoints, and sound ones that look odd. `tests/engines/loaders` gives the same ones to the real loaders."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from moeconv.kernels.steps import SWIZZLE, apply_steps
from tests.support.checkpoints import EXPERT, edited

GATE, UP, DOWN = (f"{EXPERT}.{name}_proj" for name in ("gate", "up", "down"))
CT = {"dialect": "compressed-tensors"}
BOTH = ("vllm", "sglang")
ANY_SCALES = {"power_of_two_scales": False}


@dataclass
class Case:
    code: str | None  # the fault to find; None if sound
    fmt: str
    tensors: Any = None
    config: Any = None
    family: str | None = None
    options: dict = field(default_factory=dict)
    silent: tuple = ()  # the engines whose loaders take it, and whose answers change
    also: tuple = ()  # other faults that the same damage brings

    def build(self, converted, folder):
        edited(converted(self.fmt, self.family, **self.options), folder, self.tensors, self.config)
        for name in ("tokenizer.json", "preprocessor_config.json"):
            (folder / name).write_text("{}")
        return folder


def each(ending, change):
    return lambda all: all.update({name: change(value) for name, value in all.items() if name.endswith(ending)})


def rename(old, new):
    return lambda all: all.update({name.replace(old, new): all.pop(name) for name in list(all) if old in name})


def drop(*words):
    return lambda all: [all.pop(name) for name in list(all) if all_in(words, name)]


def all_in(words, name):
    return all(word in name for word in words)


def exchange(first, second):
    def change(all):
        for name in [name for name in all if first in name]:
            other = name.replace(first, second)
            all[name], all[other] = all[other], all[name]

    return change


def declare(**settings):
    return lambda config: config["quantization_config"].update(settings)


def skip(change):
    def apply(config):
        declared = config["quantization_config"]
        declared |= {
            key: change(declared[key])
            for key in ("ignore", "ignored_layers", "modules_to_not_convert")
            if key in declared
        }

    return apply


def unskip(word):
    return skip(lambda names: [name for name in names if not re.search(word, name)])


def unquantize(word):
    def change(all):
        drop(word, "scale")(all)
        for name in [name for name in all if word in name]:
            all[name] = torch.full(all[name].shape, 0.02).bfloat16()

    return change


def fuse(all):
    for module in {name.partition(".experts.")[0] for name in all if ".experts." in name}:
        for suffix, fused in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            gate, up, down = (
                torch.stack([all.pop(f"{module}.experts.{at}.{name}_proj.{suffix}") for at in range(4)])
                for name in ("gate", "up", "down")
            )
            all |= {
                f"{module}.experts.gate_up_proj{fused}": torch.cat([gate, up], 1),
                f"{module}.experts.down_proj{fused}": down,
            }


def interleave(all):
    gate, up = (all[f"{name}.weight"].view(torch.uint8) for name in (GATE, UP))
    for half, rows in zip((gate, up), torch.stack([gate, up], 1).flatten(0, 1).chunk(2), strict=True):
        half.copy_(rows)


def add_bf16_mtp(all):
    all |= {name.replace("model.layers.1", "model.layers.2"): value for name, value in all.items()}
    unquantize("layers.2.mlp.experts")(all)


def uninvert(all):
    each("weight_global_scale", torch.reciprocal)(all)


def set_byte(name, value):
    return lambda all: all[name].view(torch.uint8).view(-1)[5:6].fill_(value)


def scale(name, factor):
    return lambda all: all[name].mul_(factor)


SWIZZLED = each("weight_scale", lambda scales: apply_steps(SWIZZLE, scales[None])[0])
STRUCTURE = {
    "router not skipped": Case("not-skipped", "fp8-block", config=unskip("gate$")),
    "router not skipped, modelopt": Case("not-skipped", "nvfp4", config=unskip("gate$")),
    "router not skipped, where no engine quantizes it": Case(
        None, "fp8-block", config=unskip("gate$"), family="deepseek_v3"
    ),
    "head not skipped": Case("not-skipped", "nvfp4", config=unskip("lm_head")),
    "head not skipped, fp8": Case(None, "fp8-block", config=unskip("lm_head")),
    "attention not skipped": Case("not-skipped", "nvfp4", config=unskip("o_proj"), options=CT),
    "one of q, k and v not skipped": Case("not-skipped", "fp8-block", config=unskip("k_proj")),
    "vision not skipped": Case("not-skipped", "fp8-block", config=unskip("visual"), family="qwen3_vl_moe"),
    "no pattern for SGLang's prefix": Case("not-skipped", "nvfp4", config=unskip(r"\*"), family="qwen3_vl_moe"),
    "globs under fp8": Case(
        "not-skipped", "fp8-block", config=skip(lambda _: ["lm_head", "*.self_attn.*", "*.mlp.gate"])
    ),
    "parents under fp8": Case("not-skipped", "fp8", config=skip(lambda _: ["lm_head", "self_attn", "mlp.gate"])),
    "globs under modelopt": Case(None, "nvfp4", config=skip(lambda _: ["lm_head", "*.self_attn.*", "*.mlp.gate"])),
    "patterns under compressed-tensors": Case(
        None, "nvfp4", config=skip(lambda _: ["re:.*self_attn.*", "re:.*mlp.gate$"]), options=CT
    ),
    "targets instead of a skip list": Case(
        "not-targeted",
        "nvfp4",
        options=CT,
        config=lambda config: (
            skip(lambda _: [])(config),
            config["quantization_config"]["config_groups"]["group_0"].update(targets=["re:.*experts.*"]),
        ),
    ),
    "mxfp8 with the other key only": Case(
        "not-skipped", "mxfp8", config=lambda config: config["quantization_config"].pop("ignored_layers")
    ),
    "an entry that matches experts": Case(
        "wrongly-skipped", "mxfp8", config=skip(lambda names: [*names, "model.layers.1"])
    ),
    "one expert skipped": Case("wrongly-skipped", "fp8-block", config=skip(lambda names: [*names, UP])),
    "bf16 experts": Case("experts-not-quantized", "fp8-block", unquantize(".experts.")),
    "one bf16 layer": Case("experts-not-quantized", "mxfp8", unquantize("layers.1.mlp.experts")),
    "every up in bf16": Case("fused-unlike", "fp8-block", unquantize("up_proj"), also=("experts-not-quantized",)),
    "one bf16 expert": Case("experts-unlike", "fp8-block", unquantize(EXPERT)),
    "bf16 mtp": Case(
        "mtp-undeclared",
        "fp8-block",
        add_bf16_mtp,
        lambda config: config.update(num_nextn_predict_layers=1),
        family="deepseek_v3",
        silent=BOTH,
    ),
    "mtp dropped": Case(None, "mxfp8", config=lambda config: config.update(num_nextn_predict_layers=1)),
    "fused experts": Case("expert-names", "fp8-block", fuse),
    "fused experts that both engines map": Case(None, "fp8-block", fuse, family="qwen3_5_moe"),
    "w1 for gate": Case("expert-missing", "fp8-block", rename("gate_proj", "w1")),
    "an absent expert": Case("expert-missing", "mxfp8", drop(EXPERT)),
    "an absent scale": Case("tensor-incomplete", "nvfp4", drop(UP, "scale_2")),
    "a misshapen scale": Case(
        "tensor-incomplete",
        "mxfp8",
        lambda all: all.update({f"{UP}.weight_scale": all[f"{UP}.weight_scale"].repeat(1, 2)}),
    ),
    "one input scale absent": Case("input-scale-missing", "nvfp4", drop(DOWN, "input_scale")),
    "no input scales": Case("input-scale-missing", "nvfp4", drop("input_scale"), silent=("sglang",)),
    "no input scales, weight-only": Case(None, "nvfp4a16", drop("input_scale")),
    "modelopt fp8 without input scales": Case(
        "input-scale-missing",
        "fp8",
        config=lambda config: config.update(
            quantization_config={
                "quant_method": "modelopt",
                "quant_algo": "FP8",
                "ignore": config["quantization_config"]["ignored_layers"],
            }
        ),
    ),
    "mxfp8 scales named _inv": Case("tensor-name", "mxfp8", rename("weight_scale", "weight_scale_inv")),
    "fp8 block scales without _inv": Case("tensor-name", "fp8-block", rename("weight_scale_inv", "weight_scale")),
    "e8m0-typed scales": Case(
        "scale-dtype", "mxfp8", each("weight_scale", lambda scales: scales.view(torch.float8_e8m0fnu)), silent=BOTH
    ),
    "bf16 block scales": Case(None, "fp8-block", each("weight_scale", torch.Tensor.bfloat16), options=CT),
    "another format declared": Case(
        "config-mismatch", "mxfp8", config=declare(quant_method="fp8", weight_block_size=[128, 128])
    ),
    "nothing declared": Case("config-mismatch", "fp8-block", config=lambda config: config.pop("quantization_config")),
    "a wrong width": Case("config-mismatch", "mxfp8", config=lambda config: config.update(moe_intermediate_size=256)),
    "too few experts declared": Case("expert-names", "mxfp8", config=lambda config: config.update(num_experts=2)),
    "an absent projection": Case("tensor-missing", "mxfp8", drop("layers.1.self_attn.o_proj")),
    "an absent norm": Case("tensor-missing", "mxfp8", drop("layers.0.input_layernorm")),
    "an absent router": Case("tensor-missing", "mxfp8", drop("mlp.gate.")),
    "absent embeddings": Case("tensor-missing", "mxfp8", drop("embed_tokens")),
    "an absent head": Case(
        "tensor-missing", "mxfp8", drop("lm_head"), lambda config: config.update(tie_word_embeddings=False)
    ),
    "an absent routing bias": Case("tensor-missing", "mxfp8", drop("correction_bias"), family="deepseek_v3"),
    "an absent shared expert": Case("tensor-missing", "mxfp8", drop("shared_experts"), family="deepseek_v3"),
    "an absent layer": Case("tensor-missing", "mxfp8", drop("layers.1.")),
    "a bf16 shared expert in GLM": Case(
        "shared-expert-fusion", "mxfp8", family="glm4_moe", options={"engine": "vllm"}, silent=("sglang",)
    ),
    "a narrowed routing bias": Case(
        "routing-bias-narrowed",
        "mxfp8",
        each("correction_bias", torch.Tensor.bfloat16),
        family="deepseek_v3",
        silent=BOTH,
    ),
}
VALUES = {
    "unequal nvfp4 global scales": Case("global-scales-differ", "nvfp4", scale(f"{UP}.weight_scale_2", 1.1)),
    "one nan block scale": Case("not-finite", "nvfp4", set_byte(f"{DOWN}.weight_scale", 0x7F)),
    "one nan e8m0 scale": Case("not-finite", "mxfp4", set_byte(f"{DOWN}.weight_scale", 0xFF)),
    "one nan code": Case("not-finite", "fp8", set_byte(f"{UP}.weight", 0xFF)),
    "a nan in attention": Case(
        "not-finite", "fp8", lambda all: all["model.layers.0.self_attn.v_proj.weight"][3, 3].fill_(torch.inf)
    ),
    "a negative block scale": Case("scale-invalid", "nvfp4", set_byte(f"{UP}.weight_scale", 0xF0)),
    "a zero scale": Case("scale-invalid", "fp8-block", scale(f"{UP}.weight_scale_inv", 0)),
    "scales cast to bytes": Case(
        "scale-invalid", "mxfp8", each("weight_scale", torch.zeros_like), also=("weights-implausible",)
    ),
    "a broken promise of powers of two": Case(
        "scale-invalid", "fp8-block", config=declare(scale_fmt="ue8m0"), options=ANY_SCALES
    ),
    "a global scale not inverted": Case("global-scale-inverted", "nvfp4", uninvert, options=CT),
    "an input scale not inverted": Case("input-scale-invalid", "nvfp4", each("input_scale", torch.reciprocal)),
    "a placeholder input scale": Case("input-scale-invalid", "nvfp4", lambda all: all[f"{DOWN}.input_scale"].fill_(1)),
    "a zero input scale": Case("input-scale-invalid", "nvfp4", scale(f"{DOWN}.input_scale", 0)),
    "an expert far too large": Case("weights-implausible", "fp8", scale(f"{DOWN}.weight_scale", 448)),
    "one block far too large": Case("weights-implausible", "mxfp8", set_byte(f"{UP}.weight_scale", 135)),
    "one scale's byte zeroed": Case("scale-invalid", "mxfp4", set_byte(f"{UP}.weight_scale", 0)),
    "one matrix's scales zeroed": Case("scale-invalid", "mxfp4", each(f"{UP}.weight_scale", torch.zeros_like)),
    "an expert far too small": Case("weights-implausible", "nvfp4", scale(f"{DOWN}.weight_scale_2", 0.01)),
    "a layer of zeros": Case(
        "weights-implausible",
        "fp8",
        lambda all: [all[name].view(torch.uint8).zero_() for name in all if re.search(r"1.mlp.*up_proj.weight$", name)],
    ),
    "every scale inverted": Case("weights-implausible", "fp8-block", each("weight_scale_inv", torch.reciprocal)),
    **{f"swizzled {fmt}": Case("scales-swizzled", fmt, SWIZZLED) for fmt in ("nvfp4", "mxfp8", "mxfp4")},
}
AGAINST_SOURCE = {
    **{
        f"halves {fmt}": Case("halves-exchanged", fmt, exchange("gate_proj", "up_proj"))
        for fmt in ("fp8-block", "nvfp4")
    },
    "one expert's halves": Case("halves-exchanged", "mxfp8", exchange(GATE, UP), family="qwen3_moe"),
    "nibbles": Case("nibbles-exchanged", "mxfp4", each("weight_packed", lambda codes: codes << 4 | codes >> 4)),
    "two experts": Case("weights-differ", "fp8", exchange("experts.1.", "experts.2.")),
    "one block's scale doubled": Case("weights-differ", "mxfp4", lambda all: all[f"{UP}.weight_scale"][7, 3].add_(1)),
    "one block's scale halved": Case("weights-differ", "mxfp8", lambda all: all[f"{UP}.weight_scale"][7, 3].sub_(1)),
    "one block zeroed": Case("weights-differ", "nvfp4", lambda all: all[f"{UP}.weight"][7, 8:16].zero_()),
    "one tile a tenth off": Case(
        "weights-differ", "fp8-block", lambda all: all[f"{UP}.weight_scale_inv"][0, 1].mul_(1.1), options=ANY_SCALES
    ),
    "shuffled rows": Case(
        "weights-differ", "fp8", each(f"{DOWN}.weight", lambda codes: codes.view(torch.uint8).flip(0).view(codes.dtype))
    ),
    "a transposed matrix": Case(
        "weights-differ", "fp8", each(f"{DOWN}.weight", lambda codes: codes.T.reshape(codes.shape))
    ),
    "halves that alternate": Case("weights-differ", "fp8", interleave),
    "a lost tensor": Case("tensor-missing", "fp8", drop("k_norm")),
    "a stray tensor": Case("tensor-changed", "fp8", lambda all: all.update(stray=torch.ones(2))),
    "a norm widened and changed": Case(
        "tensor-changed", "fp8", each("model.norm.weight", lambda gain: gain.float() * 2)
    ),
    "a norm made integers": Case("tensor-changed", "fp8", each("model.norm.weight", torch.Tensor.int)),
    "a changed norm": Case("tensor-changed", "fp8", scale("model.norm.weight", 1.01)),
    "a changed setting": Case("config-changed", "fp8", config=lambda config: config.update(norm_topk_prob=False)),
}
