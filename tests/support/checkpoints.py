"""Small checkpoints, written and read with the safetensors library rather than with moeconv."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.weights import raw

EXPERT = "model.layers.1.mlp.experts.2"


def qwen_tensors(layers=2, experts=4, hidden=256, intermediate=128, dtype=torch.bfloat16, seed=0, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    shapes = {"model.embed_tokens": (64, hidden), "model.norm": (hidden,), "lm_head": (64, hidden)}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shapes |= {f"{layer}.self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        shapes |= {f"{layer}.self_attn.{name}_norm": (64,) for name in "qk"}
        shapes |= {f"{layer}.{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
        shapes[f"{layer}.mlp.gate"] = (experts, hidden)
        for expert in (f"{layer}.mlp.experts.{index}" for index in range(experts)):
            shapes |= {f"{expert}.{name}_proj": (intermediate, hidden) for name in ("gate", "up")}
            shapes[f"{expert}.down_proj"] = (hidden, intermediate)
    tensors = {}
    for name, shape in shapes.items():
        mean = 1.0 if len(shape) == 1 else 0.0  # A vector is a norm's gain.
        tensors[f"{name}.weight"] = (torch.randn(shape, generator=generator, device=device) * 0.03 + mean).to(dtype)
    return tensors


def qwen_config(layers=2, experts=4, hidden=256, intermediate=128, **_):
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "moe_intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_experts": experts,
        "num_experts_per_tok": min(experts, 8 if experts > 8 else 2),
        "norm_topk_prob": True,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": hidden // 64,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "vocab_size": 64,
        "torch_dtype": "bfloat16",
    }


def make_qwen(folder, shards=1, **sizes):
    return save(folder, qwen_tensors(**sizes), qwen_config(**sizes), shards)


def save(folder, tensors, config, shards=1):
    """With several shards, neighbours such as gate and up land in different ones."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    names = ["model.safetensors"]
    if shards > 1:
        names = [f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1)]
    places = {name: names[index % shards] for index, name in enumerate(tensors)}
    for shard in names:
        inside = {name: tensor.clone().contiguous() for name, tensor in tensors.items() if places[name] == shard}
        save_file(inside, folder / shard, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    return {
        name: tensor
        for shard in sorted(Path(folder).glob("*.safetensors"))
        for name, tensor in load_file(shard).items()
    }


def read_json(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def quantization_config(folder):
    return read_json(folder)["quantization_config"]


def edited(source, folder, tensors=None, config=None):
    """Save a changed copy. `tensors` and `config` are functions that change those dictionaries in place."""
    values = {name: tensor.clone() for name, tensor in load(source).items()}
    settings = read_json(source)
    if tensors:
        tensors(values)
    if config:
        config(settings)
    return save(folder, values, settings)


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(actual[name]), raw(tensor)), name


def decode(tensors, module):
    """One matrix in float64, as the engines read it. It shares nothing with moeconv's decoder."""
    part = {name.removeprefix(f"{module}."): value for name, value in tensors.items() if name.startswith(f"{module}.")}
    codes = part.get("weight_packed", part.get("weight"))
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        exponent, mantissa = nibbles >> 1 & 3, nibbles & 1
        values = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1)).double()
        values *= 1 - 2 * (nibbles >> 3)
    elif codes.dtype == torch.int32:
        values = (torch.stack([codes >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(-2) - 8).double()
    else:
        values = codes.double()
    scale = part.get("weight_scale_inv", part.get("weight_scale", torch.ones(())))
    scale = 2.0 ** (scale.double() - 127) if scale.dtype == torch.uint8 else scale.double()
    if scale.ndim == 2:
        height, width = (1, values.shape[1] // scale.shape[1]) if len(scale) == len(values) else (128, 128)
        scale = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(values), : values.shape[1]]
    return values * scale * part.get("weight_scale_2", 1) / part.get("weight_global_scale", 1)
