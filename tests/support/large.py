"""Checkpoints of real sizes, written at the speed of the disk."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.checkpoints import qwen_config
from tests.support.weights import gaussian


def make_large(folder, layers, experts, hidden, intermediate, vocabulary=64, shard_bytes=1.25e9, fill=True):
    """BF16, one tensor per expert. The same Gaussian values repeat throughout; without `fill` the experts are holes."""
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    for layer in (f"model.layers.{at}" for at in range(layers)):
        shapes |= {f"{layer}.{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (64, hidden) for name in "qkv"}  # one head, to keep it small
        shapes |= {f"{layer}.self_attn.{name}_norm": (64,) for name in "qk"}
        shapes |= {f"{layer}.self_attn.o_proj": (hidden, 64), f"{layer}.mlp.gate": (experts, hidden)}
        for expert in (f"{layer}.mlp.experts.{at}" for at in range(experts)):
            shapes |= {f"{expert}.down_proj": (hidden, intermediate)}
            shapes |= {f"{expert}.{name}_proj": (intermediate, hidden) for name in ("gate", "up")}
    headers, end = [{}], 0
    for name, shape in shapes.items():
        if end >= shard_bytes and name.endswith("down_proj"):
            headers.append({})
            end = 0
        headers[-1][f"{name}.weight"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    names = [f"model-{at + 1:05}-of-{len(headers):05}.safetensors" for at in range(len(headers))]
    values = gaussian(2**23 + 37).view(torch.uint8).numpy()

    def write(name, entries):
        header, size = json.dumps(entries).encode(), list(entries.values())[-1]["data_offsets"][1]
        header += b" " * (-len(header) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for done in range(0, size if fill else 0, len(values)):
                file.write(values[: size - done])
            for tensor, entry in entries.items():
                start, end = entry["data_offsets"]
                # Zeros at a shard's end, or throughout another tensor, would be refused as damage.
                if not fill and (".experts." not in tensor or end == size):
                    data = values[: min(end - start, 4096)]
                    file.seek(8 + len(header) + end - len(data))
                    file.write(data)
            file.truncate(8 + len(header) + size)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, names, headers))
    places = {tensor: name for name, entries in zip(names, headers, strict=True) for tensor in entries}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    settings = {
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    (folder / "config.json").write_text(json.dumps(qwen_config(layers, experts, hidden, intermediate) | settings))
    return folder
