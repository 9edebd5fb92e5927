import pytest
import torch

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import edited


def dry_run(source, recipe, tmp_path):
    (tmp_path / "recipe.toml").write_text(f'format = "mxfp8"\n{recipe}')
    return moeconv.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.toml", dry_run=True)


@pytest.mark.parametrize(
    ("key", "tensor"),
    [("shared_experts", "mlp.shared_mlp.up_proj.weight"), ("dense", "side_mlp.gate_up_proj.weight")],
)
def test_a_part_that_would_stay_as_it_is(qwen, key, tensor, tmp_path):
    def add_part(tensors):
        tensors[f"model.layers.0.{tensor}"] = torch.ones(128, 256).bfloat16()

    source = edited(qwen, tmp_path / "in", add_part, lambda config: config.update(model_type="novel_moe"))
    with pytest.raises(MoeconvError, match=f"{key} can have no effect.*{tensor}"):
        dry_run(source, f'{key} = "same"', tmp_path)
    dry_run(source, f'{key} = "bf16"', tmp_path)


def test_a_part_that_the_model_lacks(qwen, tmp_path):
    assert any("dense has no effect" in line for line in dry_run(qwen, 'dense = "same"', tmp_path).warnings)
    assert not moeconv.quantize(qwen, tmp_path / "out", recipe="qwen3-mxfp8", dry_run=True).warnings


def test_a_family_that_no_usual_engine_loads_is_written_with_that_warning(zoo, tmp_path):
    report = moeconv.quantize(zoo("dbrx"), tmp_path / "out", format="mxfp8", dry_run=True)
    assert report.serve.keys() == {"trtllm"}
    assert "vLLM loads this model in no form that moeconv writes" in " ".join(report.warnings)
