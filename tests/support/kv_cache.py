"""Checkpoints with a quantized KV cache, as other tools write them."""

import json

import torch

from tests.support.checkpoints import edited, load
from tests.support.edits import declare

MODELOPT_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
COMPRESSED_FP8 = MODELOPT_FP8 | {"strategy": "tensor", "symmetric": True}
ATTENTION = [f"model.layers.{layer}.self_attn" for layer in range(2)]


def scales_named(spelling, shape=(), dtype=torch.float32):
    """Scales for two layers, no two of them alike. `{0}` in the spelling stands for k and v."""
    names = [f"{module}.{spelling.format(part)}" for module in ATTENTION for part in "kv"]
    return {name: torch.full(shape, (index + 1) / 64, dtype=dtype) for index, name in enumerate(names)}


def with_cache(source, folder, scales, in_file=None, **settings):
    """A copy with these tensors and these keys of the quantization config, and with ModelOpt's file if `in_file`."""
    edited(source, folder, lambda tensors: tensors.update(scales), declare(**settings))
    if in_file:
        file = json.loads((source / "hf_quant_config.json").read_text())
        file["quantization"] |= in_file
        (folder / "hf_quant_config.json").write_text(json.dumps(file))
    return folder


def cache_tensors(folder):
    """All that attention holds beside its weights."""
    return {name: value for name, value in load(folder).items() if "self_attn" in name and "weight" not in name}
