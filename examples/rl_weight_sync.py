"""Sends a trainer's weights to an engine's buffers after each step, quantized, without leaving the device.

python examples/rl_weight_sync.py [MODEL]

Without MODEL it makes a tiny random Qwen3-MoE. It needs transformers.
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import moeconv


def tiny_model(folder: str) -> str:
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(vocab_size=256, num_hidden_layers=4, num_attention_heads=4, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def main(model: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)

    # Made once, from the config and headers. Given the quantized checkpoint that is served, it needs no options.
    sync = moeconv.WeightSync(model, recipe="rl-rollout")
    # These stand for the engine's parameters. With vLLM or SGLang, pass the pairs to its weight update instead.
    engine = {name: tensor.clone() for name, tensor in sync(trainer.named_parameters())}

    for step in range(3):
        tokens = torch.randint(trainer.config.vocab_size, (2, 32), device=device)
        trainer(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sent = sync.update(trainer.named_parameters(), engine)
        in_fp8 = [name for name in sent if engine[name].dtype == torch.float8_e4m3fn]
        print(f"step {step}: updated {len(sent)} tensors in place, {len(in_fp8)} of them in FP8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else tiny_model(scratch))
