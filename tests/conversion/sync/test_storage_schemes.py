import pytest
import torch

from moeconv import MoeconvError, WeightSync
from tests.conversion.sync.served import (
    EXPERTS,
    SIZES,
    assert_decodes_to,
    decoded,
    every_storage_scheme,
    make_served,
    scheme_of,
    stacked,
    trainer_weights,
)
from tests.support.checkpoints import edited, load, qwen_tensors


def outline(tensors):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


@every_storage_scheme
@pytest.mark.parametrize("form", ["per expert", "stacked", "transposed"])
def test_every_scheme_decodes_to_the_trainers_weights(scheme, scale_dtype, form, tmp_path):
    weights = trainer_weights()
    stored = weights
    if scheme.stacked or form != "per expert":
        stored = stacked(weights, transposed=form == "transposed")
    served = make_served(tmp_path, scheme, stored, scale_dtype)
    if form != "per expert" and scheme.dialect == "quark":
        with pytest.raises(MoeconvError, match="a layout of Quark's own"):
            WeightSync(served)
        return
    if form == "transposed" and scheme.format.coding.block[:1] == (1,):
        with pytest.raises(MoeconvError, match="are transposed"):
            WeightSync(served)
        return
    sync = WeightSync(served)
    scales = {EXPERTS: (0.5, 0.25)} if "input_scale" in scheme.suffixes else None
    expected = {name: tensor for name, tensor in load(served).items() if "_proj.input_" not in name or EXPERTS in name}
    for trainers_form in (weights, stacked(weights)):
        update = dict(sync(trainers_form, input_scales=scales))
        assert outline(update) == outline(expected)
        assert_decodes_to(scheme, update, stored)


def test_one_input_scale_for_stacked_experts(tmp_path):
    weights = stacked(trainer_weights())
    name = f"{EXPERTS}.down_proj_input_scale"
    served = make_served(tmp_path / "a", scheme_of("fp8-static", "native"), weights)
    served = edited(served, tmp_path / "b", lambda tensors: tensors.update({name: torch.ones(())}))
    assert dict(WeightSync(served)(weights, input_scales={EXPERTS: (0.5, 0.25)}))[name].tolist() == 0.25


def test_fused_linears_of_which_one_is_unquantized(tmp_path):
    weights = trainer_weights()
    scheme = scheme_of("fp8", "native")
    shared = {
        name.replace("experts.0", "shared_expert"): tensor for name, tensor in weights.items() if "experts.0" in name
    }
    up, down = (f"model.layers.0.mlp.shared_expert.{name}_proj.weight" for name in ("up", "down"))

    def unquantize_down(tensors):
        tensors[down] = shared[down]
        del tensors[f"{down}_scale"]

    served = edited(make_served(tmp_path / "a", scheme, weights | shared), tmp_path / "b", unquantize_down)
    update = dict(WeightSync(served)(weights | shared))
    assert outline(update) == outline(load(served))
    assert torch.equal(update[down], shared[down])
    torch.testing.assert_close(decoded(scheme, update, up), shared[up].double(), rtol=0.06, atol=1e-4)


def test_what_cannot_be_sent_is_refused(tmp_path):
    weights = trainer_weights()
    fp8 = scheme_of("fp8", "compressed-tensors")
    plain = make_served(tmp_path / "plain", fp8, weights)

    def unquantize_down(tensors):
        for name in [name for name in weights if "down_proj" in name]:
            tensors[name] = weights[name]
            del tensors[f"{name}_scale"]

    def share_a_scale(tensors):
        tensors[f"{EXPERTS}.down_proj_weight_scale"] = torch.ones(())

    def rotate(config):
        config["quantization_config"]["transform_config"] = {"config_groups": {"R1": {"type": "hadamard"}}}

    narrow = stacked(qwen_tensors(**SIZES | {"intermediate": 64}))
    cases = {
        "are FP16": make_served(tmp_path / "a", scheme_of("fp8-channel", "compressed-tensors"), weights, "F16"),
        "both gate and up": make_served(tmp_path / "b", scheme_of("fp8-block", "native"), narrow),
        "share one scale": edited(make_served(tmp_path / "c", fp8, stacked(weights)), tmp_path / "d", share_a_scale),
        "different formats": edited(plain, tmp_path / "e", unquantize_down),
        "are rotated": edited(plain, tmp_path / "f", config=rotate),
        "neither a matrix": make_served(tmp_path / "g", fp8, weights | {"patch_proj.weight": torch.ones(2, 4, 4)}),
    }
    for message, served in cases.items():
        with pytest.raises(MoeconvError, match=message):
            WeightSync(served)
