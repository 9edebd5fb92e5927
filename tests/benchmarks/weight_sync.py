"""Times a whole Qwen3-30B-A3B update from stacked tensors, and what its check for NaN costs. Needs a GPU.

python -m tests.benchmarks.weight_sync
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch

import moeconv
from moeconv.conversion.sync.finite import DeviceCheck
from tests.support.large import make_large

LAYERS = 48
EXPERTS = 128
HIDDEN = 2048
INTERMEDIATE = 768
VOCABULARY = 151_936
TARGET_SECONDS = 0.15
TARGET_CHECK_COST = 0.05
ROWS = [
    ("mxfp8", {"kernel": "trtllm", "arch": "sm100"}),
    ("mxfp8", {"kernel": "cutlass", "arch": "sm100"}),
    ("mxfp8", {"kernel": "cutile", "arch": "sm90"}),
    ("mxfp8", {}),
    ("fp8-block", {"kernel": "cutlass", "arch": "sm90"}),
    ("nvfp4", {"kernel": "trtllm", "arch": "sm100"}),
]


def random(*shape):
    return (torch.randn(*shape, device="cuda") * 0.02).bfloat16()


def expert_weights():
    """Each layer's 1.2 GB is far beyond the GPU's cache, so one layer's values can stand for all."""
    stacked = {
        "gate_up_proj": random(EXPERTS, 2 * INTERMEDIATE, HIDDEN),
        "down_proj": random(EXPERTS, HIDDEN, INTERMEDIATE),
    }
    return {
        f"model.layers.{layer}.mlp.experts.{name}": value for layer in range(LAYERS) for name, value in stacked.items()
    }


def other_weights():
    """The rest of the model, which passes through."""
    shapes = {"mlp.gate": (EXPERTS, HIDDEN), "input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {"self_attn.q_proj": (4096, HIDDEN), "self_attn.o_proj": (HIDDEN, 4096)}
    shapes |= {f"self_attn.{name}_proj": (512, HIDDEN) for name in "kv"}
    shapes |= {f"self_attn.{name}_norm": (128,) for name in "qk"}
    weights = {
        f"model.layers.{layer}.{name}.weight": random(*shapes[name]) for layer in range(LAYERS) for name in shapes
    }
    return weights | {f"{name}.weight": random(VOCABULARY, HIDDEN) for name in ("model.embed_tokens", "lm_head")}


def by_layer(weights):
    """The order in which a trainer gives them."""
    return sorted(weights.items())


def seconds(sync, weights):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in sync(weights):
        pass
    torch.cuda.synchronize()
    return time.perf_counter() - started


def with_and_without_the_check(sync, weights):
    """Return the median seconds of both. The runs alternate, so that a drifting clock favours neither."""
    checked, unchecked = [], []
    for _ in range(10):
        checked.append(seconds(sync, weights))
        with patch.multiple(DeviceCheck, _new_flag=lambda *_: (), scan=lambda *_: None):
            unchecked.append(seconds(sync, weights))
    return statistics.median(checked[1:]), statistics.median(unchecked[1:])  # the first runs compile


def main():
    experts = expert_weights()
    updates = {"experts": by_layer(experts), "whole model": by_layer(experts | other_weights())}
    weight_count = sum(tensor.numel() for tensor in experts.values())
    print(f"{torch.cuda.get_device_name()}, {weight_count / 1e9:.0f}e9 expert weights")
    with tempfile.TemporaryDirectory() as folder:
        make_large(Path(folder), LAYERS, EXPERTS, HIDDEN, INTERMEDIATE, fill=False)  # the sync reads no weights
        for fmt, options in ROWS:
            sync = moeconv.WeightSync(folder, format=fmt, **options)
            for label, weights in updates.items():
                checked, unchecked = with_and_without_the_check(sync, weights)
                cost = checked / unchecked - 1
                line = f"{fmt:10} {' '.join(options.values()) or 'canonical':14} {label:12} {checked:.4f} s"
                line += f"  without the NaN check {unchecked:.4f} s: {cost:+.1%}, {verdict(cost, TARGET_CHECK_COST)}"
                if fmt == "mxfp8":
                    line += f"  seconds: {verdict(checked, TARGET_SECONDS)}"
                print(line, flush=True)


def verdict(value, target):
    return f"target {target} {'met' if value < target else 'MISSED'}"


if __name__ == "__main__":
    main()
