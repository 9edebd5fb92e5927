"""Granite with its experts rounded by another tool, saved decoded for `tests.benchmarks.accuracy`.

python -m tests.benchmarks.peers_accuracy SOURCE TEXT OUTPUT SETTING [GROUP_SIZE]

SETTING is a key of LLM_COMPRESSOR or MODELOPT. The format is NVFP4, or with GROUP_SIZE llm-compressor's W4A16.
"""

import copy
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GraniteMoeForCausalLM

from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer, token_rows
from moeconv.numerics.elements import E2M1

LLM_COMPRESSOR = {
    "llm-compressor": ("QuantizationModifier", "memoryless_minmax"),
    "llm-compressor-mse": ("QuantizationModifier", "memoryless_mse"),
    "llm-compressor-gptq": ("GPTQModifier", "memoryless_minmax"),
    "llm-compressor-imatrix-gptq": ("GPTQModifier", "imatrix_mse"),
    "llm-compressor-imatrix": ("QuantizationModifier", "imatrix_mse"),
}
MODELOPT = {
    "modelopt-local-hessian": "NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG",
    "modelopt-four-over-six": "NVFP4_FOUR_OVER_SIX_CFG",
}
PROJECTIONS = ("gate", "up", "down")


class LinearExperts(torch.nn.ModuleList):
    """One Linear for each projection, which both tools quantize as they do any other."""

    def __init__(self, stacked):
        super().__init__(torch.nn.Module() for _ in stacked.down_proj)
        for expert, gate_up, down in zip(self, stacked.gate_up_proj, stacked.down_proj, strict=True):
            for name, weight in zip(PROJECTIONS, (*gate_up.chunk(2), down), strict=True):
                rows, columns = weight.shape
                linear = torch.nn.Linear(columns, rows, bias=False)
                linear.weight.data = weight.data.clone()
                expert.add_module(f"{name}_proj", linear)

    def forward(self, tokens, ids, weights):
        output = torch.zeros_like(tokens)
        for index, expert in enumerate(self):
            rows, slots = torch.where(ids == index)
            if len(rows):
                hidden = torch.nn.functional.silu(expert.gate_proj(tokens[rows])) * expert.up_proj(tokens[rows])
                output.index_add_(0, rows, expert.down_proj(hidden) * weights[rows, slots, None])
        return output


class Headless(GraniteMoeForCausalLM):
    """Calibration needs no logits, and llm-compressor cannot trace the code that makes them."""

    def forward(self, input_ids, **_):
        return self.model(input_ids=input_ids, use_cache=False).last_hidden_state


def round_to_fp4(_, values, amax, global_amax=None, quantize_scales=True, largest_scale=448.0, *__):
    """Stands in for the one GPU kernel that ModelOpt's searches call."""
    scales = amax.float().reshape(-1, 1) / 6
    if quantize_scales:
        global_scale = (amax.max() if global_amax is None else global_amax).float() / (6 * largest_scale)
        scales = (scales / global_scale).clamp(2**-9, 448).to(torch.float8_e4m3fn).float() * global_scale
    return E2M1.round(values.reshape(len(scales), -1) / scales).mul_(scales).view_as(values)


def by_modelopt(model, rows, setting):
    import modelopt.torch.quantization as mtq

    mtq.tensor_quant.StaticBlockwiseFP4FakeQuantFunction.forward = staticmethod(round_to_fp4)

    config = copy.deepcopy(getattr(mtq, MODELOPT[setting]))
    config["quant_cfg"] += [{"quantizer_name": name, "enable": False} for name in ("*input_quantizer", "*self_attn*")]
    mtq.quantize(model, config, lambda model: [model(batch) for batch in rows.split(8)])
    return lambda linear: linear.weight_quantizer(linear.weight)


def by_llm_compressor(model, rows, setting, group_size):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    modifier, observer = LLM_COMPRESSOR[setting]
    scheme = preset_name_to_scheme("W4A16" if group_size else "NVFP4A16", ["re:.*experts.*_proj$"])
    scheme.weights.observer = observer
    if group_size:
        scheme.weights.group_size = int(group_size)
    recipe = getattr(quantization, modifier)(config_groups={"experts": scheme})
    if modifier == "GPTQModifier" or observer == "imatrix_mse":
        batches = torch.utils.data.DataLoader([{"input_ids": row} for row in rows], batch_size=8)
        layers = ["GraniteMoeDecoderLayer"]
        oneshot(model=model, dataset=batches, recipe=recipe, pipeline="sequential", sequential_targets=layers)
    else:
        oneshot(model=model, recipe=recipe)

    def decode(linear):
        global_scale = getattr(linear, "weight_global_scale", None)
        return fake_quantize(linear.weight, linear.weight_scale, None, scheme.weights, global_scale=global_scale)

    return decode


@torch.no_grad()
def main(source, text, output, setting, group_size=None):
    source = open_model(source)
    output = Path(output)
    model = Headless.from_pretrained(source.folder, dtype=torch.float32)
    model.lm_head = torch.nn.Identity()
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    for block in blocks:
        block.experts = LinearExperts(block.experts)
    rows = token_rows(text, load_tokenizer(source), 32, 512)
    # Either tool gives a function from a Linear to its rounded weight.
    if setting in MODELOPT:
        decode = by_modelopt(model, rows, setting)
    else:
        decode = by_llm_compressor(model, rows, setting, group_size)

    tensors = load_file(source.folder / "model.safetensors")
    for (_, mlp), block in zip(source.routed, blocks, strict=True):
        gate, up, down = (
            torch.stack([decode(getattr(expert, f"{name}_proj")).bfloat16() for expert in block.experts])
            for name in PROJECTIONS
        )
        tensors |= {mlp.stacked[0]: torch.cat([gate, up], 1), mlp.stacked[1]: down}
        del block.experts
    output.mkdir()
    save_file(tensors, output / "model.safetensors")
    shutil.copy(source.folder / "config.json", output)


if __name__ == "__main__":
    main(*sys.argv[1:])
