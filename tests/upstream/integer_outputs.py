"""Real integer and MX outputs of llm-compressor and AutoRound, made on the CPU from a tiny Qwen3-MoE.

    python -m tests.upstream.integer_outputs SOURCE FOLDER [NAME ...]

writes each to FOLDER/<name>. SOURCE needs a tokenizer.
"""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from tests.upstream.other_tools import auto_round, model_free, oneshot


def _by_channel(source, folder):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, type="int", strategy="channel", symmetric=False)
    model_free(source, folder, QuantizationScheme(targets=["Linear"], weights=weights))


def _awq(source, folder):
    from llmcompressor.modifiers.transform.awq import AWQModifier

    with patch("torch.Tensor.pin_memory", lambda tensor: tensor):  # it pins its cache even without a GPU
        oneshot(source, folder, before=[AWQModifier()], scheme="W4A16_ASYM", targets="Linear")


def _smoothquant(source, folder):
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    mappings = [
        [["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"], "re:.*input_layernorm$"],
        [[r"re:.*mlp\.gate$", "re:.*gate_proj$", "re:.*up_proj$"], "re:.*post_attention_layernorm$"],
    ]
    oneshot(source, folder, before=[SmoothQuantModifier(mappings=mappings)], scheme="W8A8", targets="Linear")


def _intel(dialect, bits=4, group_size=128, sym=True):
    scheme = {"bits": bits, "group_size": group_size, "sym": sym, "data_type": "int", "act_bits": 16}
    return partial(auto_round, scheme=scheme, dialect=dialect)


LLM_COMPRESSOR = {
    **{name: partial(model_free, scheme=name) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4AFP8", "W4A8")},
    "by-channel": _by_channel,
    "awq": _awq,
    "smoothquant": _smoothquant,
}
AUTO_ROUND = {
    "auto-round": _intel("auto_round"),
    "auto-round-8": _intel("auto_round", bits=8),
    "auto-round-asym": _intel("auto_round", group_size=32, sym=False),
    "auto-round-mxfp4": partial(auto_round, scheme="MXFP4", dialect="auto_round"),
    "auto-round-mxfp8": partial(auto_round, scheme="MXFP8", dialect="auto_round"),
    "as-gptq": _intel("auto_gptq", group_size=64),
    "as-gptq-asym": _intel("auto_gptq", sym=False),
    "as-awq": _intel("auto_awq", sym=False),
    "as-awq-sym": _intel("auto_awq"),
}
OUTPUTS = LLM_COMPRESSOR | AUTO_ROUND


def make(name, source, root):
    """Writes one output, unless it is there, and returns its folder."""
    if not (root / name / "config.json").exists():
        OUTPUTS[name](source, root / name)
    return root / name


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for name in sys.argv[3:] or OUTPUTS:
        make(name, Path(sys.argv[1]), Path(sys.argv[2]))
