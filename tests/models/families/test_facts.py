"""A family's config keys, layer path, towers and activation constants are fields of its table."""

import torch

import moeconv
from moeconv.models.model import open_model
from tests.support.checkpoints import edited, load

TABLE = """
[novel_moe]
layers = "blocks"
towers = ["talker"]
activation = { kind = "clamped-swiglu", keys = { limit = "clamp" }, defaults = { alpha = 1, beta = 0 } }
config_keys = { experts = ["moe_num_experts"], top_k = ["moe_k"] }
"""


def test_an_odd_family_needs_only_its_table(qwen, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace(".layers.", ".blocks.")] = tensors.pop(name)
        tensors["talker.blocks.7.mlp.up_proj.weight"] = torch.ones(8, 8).bfloat16()

    def configure(config):
        config.update(model_type="novel_moe", moe_num_experts=config.pop("num_experts"), moe_k=3, clamp=10)

    source = edited(qwen, tmp_path / "in", rename, configure)
    (tmp_path / "family.toml").write_text(TABLE)
    model = open_model(source, family=tmp_path / "family.toml")
    assert [layer.name for layer in model.layers] == ["model.blocks.0", "model.blocks.1"]
    assert (model.config.experts, model.config.top_k) == (4, 3)
    activation = model.layers[0].routed.activation
    assert (activation.alpha, activation.beta, activation.limit) == (1, 0, 10)
    moeconv.quantize(source, tmp_path / "out", format="mxfp8", family=tmp_path / "family.toml")
    assert "model.blocks.1.mlp.experts.3.up_proj.weight_scale" in load(tmp_path / "out")
