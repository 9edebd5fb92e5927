"""The integer checkpoints of compressed-tensors, GPTQ, AWQ and AutoRound are read, converted and quantized."""

from functools import partial

import pytest
import torch

import moeconv
from moeconv.errors import Malformed, MoeconvError
from moeconv.models.model import open_model
from tests.support import integers
from tests.support.checkpoints import EXPERT, assert_same_tensors, edited, load, make_qwen, quantization_config
from tests.support.commands import run
from tests.support.findings import fault_codes
from tests.support.integers import (
    auto_round_config,
    awq,
    awq_config,
    compressed_tensors_config,
    gptq,
    gptq_config,
    group_of,
    int_quantized,
    pack_quantized,
    write,
)

UP = f"{EXPERT}.up_proj"
gptq_v2 = partial(gptq, less=0)


def packed(**rounding):
    return compressed_tensors_config(group_of(**rounding)), pack_quantized, rounding


def unpacked(inputs, **rounding):
    config = compressed_tensors_config(group_of(inputs=inputs, **rounding), packing="int-quantized")
    return config, int_quantized, rounding


def as_gptq(**rounding):
    return gptq_config(**rounding), gptq, rounding


ASYMMETRIC = {"symmetric": False}
# By "<format> <dialect>" and any remark: the config, how a matrix is stored, and how it is rounded.
FORMS = {
    "int4 compressed-tensors": packed(group=32),
    "int4-channel compressed-tensors": packed(group=-1),
    "int4-asym-g64 compressed-tensors": packed(group=64, symmetric=False),
    "int8a16 compressed-tensors": packed(bits=8, group=-1),
    "int8a16-asym-g128 compressed-tensors": packed(bits=8, symmetric=False),
    "int8 compressed-tensors": unpacked("int", bits=8, group=-1),
    "int4a8 compressed-tensors": unpacked("float"),
    "int4ai8-g128 compressed-tensors": unpacked("int"),
    "int4 compressed-tensors actorder": (
        compressed_tensors_config(group_of(group=32, actorder="group")),
        pack_quantized,
        {"group": 32, "shuffled": True},
    ),
    "int4-g128 gptq": as_gptq(),
    "int4-channel gptq": as_gptq(group=-1),
    "int4-asym gptq": as_gptq(group=32, symmetric=False),
    "int8a16-g64 gptq": as_gptq(bits=8, group=64),
    "int8a16-asym-g128 gptq": as_gptq(bits=8, symmetric=False),
    "int4-g128 gptq v2": (gptq_config(checkpoint_format="gptq_v2"), gptq_v2, {}),
    "int4-asym gptq desc_act": (
        gptq_config(group=32, symmetric=False, desc_act=True),
        gptq,
        {"group": 32, "symmetric": False, "shuffled": True},
    ),
    "int4-asym-g128 awq": (awq_config(), awq, ASYMMETRIC),
    "int4-g128 awq": (awq_config(zero_point=False), awq, {}),
    "int4-g128 auto-round": (auto_round_config(), gptq, {"signed_scales": True}),
    "int4-asym-g128 auto-round awq": (auto_round_config("auto_round:auto_awq", symmetric=False), awq, ASYMMETRIC),
    "int4-asym-g128 auto-round own": (auto_round_config("auto_round", symmetric=False), gptq_v2, ASYMMETRIC),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_qwen(tmp_path_factory.mktemp("small"), layers=2, experts=3)


@pytest.fixture
def form(small, tmp_path):
    def make(name, **options):
        config, store, rounding = FORMS[name]
        return write(small, tmp_path / "model", config, store, **rounding, **options)

    return make


def assert_holds(folder, values):
    model = open_model(folder)
    for name, expected in values.items():
        assert torch.equal(model.read(name), expected), name


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_named_and_decodes_to_its_values(small, form, name):
    folder, values = form(name)
    inspection = moeconv.inspect(folder)
    assert [*inspection.formats, inspection.dialect] == name.split()[:2]
    assert inspection.parameters == moeconv.inspect(small).parameters
    assert_holds(folder, values)
    assert fault_codes(moeconv.verify(folder, source=small)) <= {"unsupported", "desc-act"}


@pytest.mark.parametrize(
    ("config", "qweight", "qzeros"),
    [(gptq_config(group=-1, symmetric=False), None, 0x6543210F), (awq_config(group=-1), 0x75316420, 0x02461357)],
)
def test_words_that_were_worked_out_by_hand(small, tmp_path, config, qweight, qzeros):
    """In GPTQ's, column c holds c and row r's zero point is r. In AWQ's, row r holds r under a zero point of 7 - r."""
    folder, _ = write(small, tmp_path / "a", config, awq if qweight else gptq, group=-1, symmetric=False)

    def plant(tensors):
        tensors[f"{UP}.qweight"].fill_(qweight or 0x76543210)
        tensors[f"{UP}.qzeros"].fill_(qzeros)
        tensors[f"{UP}.scales"].fill_(0.5)

    corner = open_model(edited(folder, tmp_path / "b", plant)).read(f"{UP}.weight")[:8, :8]
    rows, columns = torch.arange(8)[:, None], torch.arange(8)
    expected = (2 * rows - 7).expand(8, 8) if qweight else columns - rows
    assert torch.equal(corner, expected / 2)


@pytest.mark.parametrize("name", ["int4-asym gptq desc_act", "int4-asym-g128 awq"])
def test_dequantize_and_quantize(form, name, tmp_path):
    folder, values = form(name)
    (folder / "quantize_config.json").write_text("{}")
    moeconv.dequantize(folder, tmp_path / "bf16")
    decoded = load(tmp_path / "bf16")
    assert all(torch.equal(decoded[name], expected.bfloat16()) for name, expected in values.items())
    assert not (tmp_path / "bf16" / "quantize_config.json").exists()
    report = moeconv.quantize(folder, tmp_path / "int4", format="int4", backend="torch")
    assert {layer.fidelity for layer in report.layers if layer.format} == {"rounded twice"}
    assert moeconv.verify(tmp_path / "int4", source=folder).sound


def test_a_last_group_may_be_short(tmp_path):
    source = make_qwen(tmp_path / "source", intermediate=192)
    folder, values = write(source, tmp_path / "gptq", gptq_config(), gptq)
    assert_holds(folder, values)
    with pytest.raises(MoeconvError, match="part of a group"):
        moeconv.convert(folder, tmp_path / "out", dialect="compressed-tensors")


@pytest.mark.parametrize(
    "name", ["int4-g128 gptq", "int4-g128 auto-round", "int4-asym-g128 awq", "int8a16-asym-g128 gptq"]
)
def test_convert_changes_only_the_packing(small, form, name, tmp_path):
    folder, values = form(name)
    rounding = FORMS[name][2]
    moeconv.convert(folder, tmp_path / "out", dialect="compressed-tensors")
    expected, _ = write(small, tmp_path / "expected", {}, pack_quantized, **rounding)
    assert_same_tensors(load(tmp_path / "out"), load(expected))
    weights = quantization_config(tmp_path / "out")["config_groups"]["group_0"]["weights"]
    assert weights["symmetric"] == rounding.get("symmetric", True)
    assert_holds(tmp_path / "out", values)


def test_convert_packs_llm_compressors_w4afp8(tmp_path):
    config, store, _ = FORMS["int4a8 compressed-tensors"]
    folder, values = write(make_qwen(tmp_path / "source", intermediate=256), tmp_path / "model", config, store)
    moeconv.convert(folder, tmp_path / "out", dialect="compressed-tensors")
    assert quantization_config(tmp_path / "out")["format"] == "pack-quantized"
    assert_holds(tmp_path / "out", values)


def test_convert_takes_desc_act_only_with_static_groups(small, form, tmp_path):
    with pytest.raises(MoeconvError, match="desc_act"):
        moeconv.convert(form("int4-asym gptq desc_act")[0], dialect="compressed-tensors", dry_run=True)
    folder, values = write(small, tmp_path / "static", gptq_config(desc_act=True, static_groups=True), gptq)
    moeconv.convert(folder, tmp_path / "out", dialect="compressed-tensors")
    assert_holds(tmp_path / "out", values)


@pytest.mark.parametrize(
    ("name", "group"), [("int4-g128 gptq", 128), ("int4-g128 auto-round", 32), ("int4-channel gptq", 64)]
)
def test_quantize_to_the_same_groups_or_smaller_keeps_the_codes(form, name, group, tmp_path):
    folder, values = form(name)
    report = moeconv.quantize(folder, tmp_path / "out", format="int4", group_size=group, backend="torch")
    assert {layer.fidelity for layer in report.layers} == {"exact"}
    assert_holds(tmp_path / "out", values)


def test_negative_scales_do_not_reach_a_kernel_for_fp8_activations(tmp_path):
    source = make_qwen(tmp_path / "source", intermediate=256)
    folder, _ = write(source, tmp_path / "model", auto_round_config(), gptq, signed_scales=True)
    moeconv.quantize(folder, tmp_path / "out", format="int4a8", backend="torch")
    assert all((tensor > 0).all() for name, tensor in load(tmp_path / "out").items() if "scale" in name)
    assert moeconv.verify(tmp_path / "out", source=folder).sound


@pytest.mark.parametrize(
    "command",
    [
        partial(moeconv.convert, dialect="compressed-tensors"),
        partial(moeconv.quantize, format="int4", group_size=128),
        moeconv.dequantize,
    ],
)
def test_zero_points_under_a_symmetric_config_are_not_dropped(small, command, tmp_path):
    folder, _ = write(small, tmp_path / "model", gptq_config(), gptq, symmetric=False)
    with pytest.raises(Malformed, match="has zero points of its own"):
        command(folder, tmp_path / "out")


def test_rules_give_modules_their_own_formats(small, tmp_path):
    """Attention has the tensors that the experts have, and only the rule says that it is asymmetric."""
    config = gptq_config(dynamic={r"+:.*\.self_attn\.": {"sym": False}})
    experts, values = write(small, tmp_path / "a", config, gptq, only="experts")
    folder, more = write(experts, tmp_path / "b", config, gptq, only="_proj.weight", symmetric=False)
    assert {part.weights: part.format for part in moeconv.inspect(folder).parts if part.weights != "the rest"} == {
        "routed experts": "int4-g128",
        "attention": "int4-asym-g128",
    }
    assert_holds(folder, values | more)


def test_targets_tell_int4a8_from_int4(small, tmp_path):
    config = compressed_tensors_config(group_of(), group_of(inputs="float", targets=["re:.*experts.*"]))
    folder, _ = write(small, tmp_path, config, pack_quantized)
    formats = {part.weights: part.format for part in moeconv.inspect(folder).parts}
    assert (formats["routed experts"], formats["attention"]) == ("int4a8", "int4-g128")


def test_static_int8_has_its_input_scales(small, tmp_path):
    inputs = {"type": "int", "num_bits": 8, "strategy": "tensor", "dynamic": False}
    config = compressed_tensors_config(group_of(8, -1, inputs=inputs), packing="int-quantized")

    def store(matrix):
        return integers.int_quantized(matrix) | {"input_scale": torch.tensor([0.05])}

    folder, values = write(small, tmp_path, config, store, bits=8, group=-1)
    assert moeconv.inspect(folder).formats == ["int8-static"]
    assert_holds(folder, values)


def test_eval_runs_the_decoded_weights(speaking, texts, tmp_path):
    source = speaking("qwen3_moe")
    folder, _ = write(source, tmp_path / "awq", awq_config(), awq, symmetric=False)
    for file in source.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    moeconv.dequantize(folder, tmp_path / "bf16")
    options = {"text": texts[1], "samples": 8, "sequence_length": 64, "device": "cpu"}
    to_decoded, to_source = (moeconv.evaluate(folder, source=other, **options) for other in (tmp_path / "bf16", source))
    assert to_decoded.texts[0].kl.value < to_source.texts[0].kl.value / 20


@pytest.mark.parametrize("dialect", ["gptq", "awq", "auto-round"])
def test_a_dialect_that_is_only_read_is_no_choice(small, dialect, tmp_path):
    result = run("quantize", small, "--format", "int4", "--dialect", dialect, "-o", tmp_path / "out")
    assert result.exit_code != 0 and f"'{dialect}' is unknown" in result.output


@pytest.mark.parametrize("name", ["int4 compressed-tensors actorder", "int4a8 compressed-tensors", "int4-g128 gptq"])
def test_weight_sync_refuses_a_packing_that_is_only_read(form, name):
    with pytest.raises(MoeconvError, match=r"only reads|zero points"):
        moeconv.WeightSync(form(name)[0])
