"""A config of several formats must give each module the one in which it is stored."""

import pytest

import moeconv
from tests.support.checkpoints import edited
from tests.support.findings import fault_codes


@pytest.fixture
def mixed(qwen, tmp_path):
    def make(dialect, attention):
        recipe = tmp_path / "recipe.toml"
        recipe.write_text(f'format = "nvfp4"\nattention = "{attention}"')
        moeconv.quantize(qwen, tmp_path / "mixed", recipe=recipe, dialect=dialect, device="cpu")
        return tmp_path / "mixed"

    return make


def retargeted(change):
    """`change` gets the targets of the experts' group and of attention's, and returns new ones for both."""

    def edit(config):
        groups = config["quantization_config"]["config_groups"].values()
        experts, attention = sorted(groups, key=lambda group: group["weights"]["num_bits"])
        experts["targets"], attention["targets"] = change(experts["targets"], attention["targets"])

    return edit


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        (lambda experts, attention: (experts, attention), set()),
        (lambda experts, attention: (attention, experts), {"format-misdeclared"}),
        (lambda experts, attention: (["Linear"], attention), set()),
        (lambda experts, attention: (experts, ["Linear"]), set()),
        (lambda experts, attention: (["Linear"], ["re:.*qkv_proj", "re:.*o_proj"]), set()),
        (lambda experts, attention: (["Linear"], ["re:.*o_proj"]), {"format-misdeclared"}),
    ],
)
def test_the_targets_of_groups(mixed, change, faults, tmp_path):
    folder = edited(mixed("compressed-tensors", "fp8-block"), tmp_path / "edited", config=retargeted(change))
    assert fault_codes(moeconv.verify(folder, headers_only=True)) == faults


def test_exchanged_algorithms(mixed, tmp_path):
    def exchange(config):
        layers = config["quantization_config"]["quantized_layers"]
        experts, output = "model.layers.1.mlp.experts", "model.layers.1.self_attn.o_proj"
        layers[experts], layers[output] = layers[output], layers[experts]

    sound = mixed("modelopt", "mxfp8")
    assert moeconv.verify(sound, headers_only=True).sound
    result = moeconv.verify(edited(sound, tmp_path / "edited", config=exchange), headers_only=True)
    assert [(item.code, item.count) for item in result.findings if item.severity == "fault"] == [
        ("format-misdeclared", 4)
    ]
