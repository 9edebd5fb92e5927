"""`verify` names the mistakes of integer checkpoints, and calls neither folded factors nor unread forms a fault."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moeconv
from moeconv.errors import Malformed, MoeconvError
from tests.support.checkpoints import EXPERT, load, make_qwen, read_json, save
from tests.support.findings import fault_codes, warning_codes
from tests.support.integers import (
    AWQ_ORDER,
    IN_ORDER,
    auto_round_config,
    awq,
    awq_config,
    compressed_tensors_config,
    gptq,
    gptq_config,
    group_of,
    pack_quantized,
    write,
)

ASYMMETRIC = {"symmetric": False}
PACKED = compressed_tensors_config(group_of())
PACKED_ASYMMETRIC = compressed_tensors_config(group_of(symmetric=False))
LAYER = "model.layers.1"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_qwen(tmp_path_factory.mktemp("small"), layers=2, experts=3)


def faults(folder, **options):
    """Some of these forms load in no engine, which is not what is tested."""
    return fault_codes(moeconv.verify(folder, **options)) - {"unsupported"}


def adding(store, codes=0, zeros=0):
    return lambda matrix: store(replace(matrix, codes=matrix.codes + codes, zeros=matrix.zeros + zeros))


# The finding, whether it shows without the source, the config, how a matrix is stored, and how it is rounded.
MISTAKES = {
    "v2 as v1": ("zero-points-off-by-one", True, gptq_config(), partial(gptq, less=0), {}),
    "v1 as v2": ("zero-points-off-by-one", True, gptq_config(checkpoint_format="gptq_v2"), gptq, {}),
    "asymmetric": ("zero-points-off-by-one", True, gptq_config(symmetric=False), partial(gptq, less=0), ASYMMETRIC),
    "AWQ less one": ("zero-points-off-by-one", True, awq_config(), adding(awq, zeros=-1), ASYMMETRIC),
    "8 bits": (
        "zero-points-off-by-one",
        False,
        gptq_config(8, symmetric=False),
        partial(gptq, less=0),
        {"bits": 8, "symmetric": False},
    ),
    "AWQ in order": ("awq-order", True, awq_config(), partial(awq, order=IN_ORDER, zeros_order=IN_ORDER), ASYMMETRIC),
    "AWQ's codes in order": ("awq-order", True, awq_config(), partial(awq, order=IN_ORDER), ASYMMETRIC),
    "AWQ's zeros in order": ("awq-order", True, awq_config(), partial(awq, zeros_order=IN_ORDER), ASYMMETRIC),
    "columns in AWQ's order": ("awq-order", False, PACKED, partial(pack_quantized, order=AWQ_ORDER), {}),
    "two's complement": ("offset-twice", True, PACKED, adding(pack_quantized, codes=-8), {}),
    "offset twice": ("offset-twice", True, gptq_config(group=32), adding(gptq, codes=8), {"group": 32}),
    "offset of 128": ("offset-twice", True, gptq_config(8), adding(gptq, codes=128), {"bits": 8}),
    "with zeros": ("offset-twice", True, PACKED_ASYMMETRIC, adding(pack_quantized, codes=8, zeros=8), ASYMMETRIC),
    "in zeros alone": ("offset-twice", True, PACKED_ASYMMETRIC, adding(pack_quantized, zeros=8), ASYMMETRIC),
    "undeclared desc_act": ("group-index-invalid", True, gptq_config(group=32), gptq, {"group": 32, "shuffled": True}),
    "uneven groups": (
        "group-index-invalid",
        True,
        gptq_config(desc_act=True, group=32),
        lambda matrix: gptq(replace(matrix, groups=matrix.groups * 100)),
        {"group": 32},
    ),
    "undeclared zero points": ("config-mismatch", True, gptq_config(), gptq, ASYMMETRIC),
    "spare zero points": ("config-mismatch", True, PACKED, pack_quantized, ASYMMETRIC),
    "other groups": ("tensor-incomplete", True, gptq_config(), gptq, {"group": 64}),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(small, name, tmp_path):
    code, shows_alone, config, store, rounding = MISTAKES[name]
    folder, _ = write(small, tmp_path / "model", config, store, **rounding)
    assert faults(folder, source=small) - {"desc-act"} == {code}
    assert faults(folder) - {"desc-act"} == ({code} if shows_alone else set())
    if shows_alone:
        with pytest.raises(Malformed):
            moeconv.dequantize(folder, tmp_path / "out")


@pytest.mark.parametrize(
    "reshape",
    [torch.sign, torch.abs, lambda weight: weight + 0.006, lambda weight: torch.full_like(weight, 0.02)],
    ids=["binary", "positive", "shifted", "constant"],
)
def test_odd_weights_are_no_mistake(small, reshape, tmp_path):
    tensors = {name: reshape(tensor) if "_proj" in name else tensor for name, tensor in load(small).items()}
    for config, store, rounding in ((awq_config(), awq, ASYMMETRIC), (gptq_config(), gptq, {})):
        assert faults(write(small, tmp_path, config, store, tensors=tensors, **rounding)[0]) == set()


def test_desc_act_is_a_fault_where_it_is_refused(small, tmp_path):
    folder, _ = write(small, tmp_path, gptq_config(desc_act=True), gptq, shuffled=True)
    assert fault_codes(moeconv.verify(folder, engine="vllm", headers_only=True)) == {"desc-act"}
    assert moeconv.verify(folder, engine="sglang", source=small).sound


def test_groups_must_not_straddle_ranks(small, tmp_path):
    folder, _ = write(small, tmp_path, PACKED_ASYMMETRIC, pack_quantized, symmetric=False)
    assert moeconv.verify(folder, engine="vllm", headers_only=True).sound
    (finding,) = [found for found in moeconv.verify(folder, engine="vllm", tp=2).findings if found.severity == "fault"]
    assert finding.code == "does-not-split" and "straddle" in finding.detail


@pytest.mark.parametrize(
    ("config", "store", "only", "expected"),
    [
        (gptq_config(dynamic={"-:.*attn.*": {}}), gptq, "experts", set()),
        (gptq_config(), gptq, "experts", set()),  # both engines ask the shards
        (gptq_config(dynamic={"-:.*attn.*": {}}), gptq, "_proj", {"wrongly-skipped"}),
        (gptq_config(dynamic={"+:.*attn": {}, "-:.*attn.*": {}}), gptq, "_proj", set()),
        (gptq_config(dynamic={"+:.*attn": {"bits": 8}}), gptq, "_proj", {"format-misdeclared"}),
        (gptq_config(modules_in_block_to_quantize=[["self_attn.o_proj"]]), gptq, "_proj", {"wrongly-skipped"}),
        (gptq_config(dynamic={"-:(": {}}), gptq, "_proj", {"config-invalid"}),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, gptq, "_proj", {"config-mismatch"}),
        (awq_config(), awq, "experts", {"not-skipped"}),
        (awq_config(modules_to_not_convert=["mlp.gate", "self_attn"]), awq, "experts", set()),
        (awq_config(modules_to_not_convert=["mlp"]), awq, "_proj", {"wrongly-skipped"}),
        (awq_config(), awq, "self_attn", {"experts-not-quantized"}),
        (auto_round_config(block_name_to_quantize="model.layers.0"), gptq, "_proj", {"wrongly-skipped"}),
    ],
)
def test_the_rules_for_modules_must_fit_the_tensors(small, config, store, only, expected, tmp_path):
    folder, _ = write(small, tmp_path, config, store, only)
    assert faults(folder, headers_only=True) == expected


def test_biases_of_zeros_are_not_missed_in_the_source(small, tmp_path):
    for value, expected in ((0, set()), (1, {"tensor-changed"})):

        def with_bias(matrix, value=value):
            return gptq(matrix) | {"bias": torch.full((len(matrix.codes),), value, dtype=torch.half)}

        folder, _ = write(small, tmp_path, gptq_config(), with_bias, "attn" if value else "_proj")
        assert faults(folder, source=small, engine="vllm") == expected
    with pytest.raises(MoeconvError, match="is not zero"):
        moeconv.verify(write(small, tmp_path, gptq_config(), with_bias)[0])


def folded(source, without=None, spread=0.5):
    """The source's tensors after AWQ's four moves. The tensor `without` is left as it was."""
    tensors = load(source)
    generator = torch.Generator().manual_seed(0)

    def move(divided, readers):
        factors = (torch.randn(len(tensors[f"{divided}.weight"]), generator=generator) * spread + 1).exp()
        changes = {f"{name}.weight": factors for name in readers}
        changes[f"{divided}.weight"] = 1 / (factors if "norm" in divided else factors[:, None])
        for name in changes.keys() - {f"{without}.weight"}:
            tensors[name] = (tensors[name] * changes[name]).bfloat16()

    experts = [f"{LAYER}.mlp.experts.{index}" for index in range(3)]
    move(f"{LAYER}.input_layernorm", [f"{LAYER}.self_attn.{name}_proj" for name in "qkv"])
    move(f"{LAYER}.self_attn.v_proj", [f"{LAYER}.self_attn.o_proj"])
    readers = [f"{expert}.{name}_proj" for expert in experts for name in ("gate", "up")]
    move(f"{LAYER}.post_attention_layernorm", [f"{LAYER}.mlp.gate", *readers])
    for expert in experts:
        move(f"{expert}.up_proj", [f"{expert}.down_proj"])
    return tensors


@pytest.mark.parametrize(("only", "spread"), [("_proj", 0.5), ("experts", 0.05), ("v_proj", 0.5), ("up_proj", 0.5)])
def test_folded_factors_are_no_fault(small, only, spread, tmp_path):
    folder, _ = write(small, tmp_path, awq_config(), awq, only, tensors=folded(small, spread=spread), symmetric=False)
    result = moeconv.verify(folder, source=small)
    assert "scales-folded" in warning_codes(result)
    assert fault_codes(result).isdisjoint({"weights-differ", "tensor-changed"})


@pytest.mark.parametrize(
    ("without", "code"),
    [
        (f"{LAYER}.input_layernorm", "weights-differ"),
        (f"{LAYER}.self_attn.k_proj", "weights-differ"),
        (f"{LAYER}.self_attn.o_proj", "weights-differ"),
        (f"{LAYER}.mlp.gate", "tensor-changed"),
        (f"{EXPERT}.gate_proj", "weights-differ"),
        (f"{EXPERT}.down_proj", "weights-differ"),
    ],
)
def test_factors_that_do_not_cancel_are_a_fault(small, without, code, tmp_path):
    folder, _ = write(small, tmp_path, awq_config(), awq, tensors=folded(small, without), symmetric=False)
    assert faults(folder, source=small) == {code}


def test_a_norm_that_changed_alone_is_a_fault(small, tmp_path):
    name = f"{LAYER}.post_attention_layernorm.weight"
    tensors = load(small) | {name: folded(small)[name]}
    folder, _ = write(small, tmp_path, awq_config(), awq, tensors=tensors, symmetric=False)
    assert faults(folder, source=small) == {"tensor-changed"}


def iq2(source, folder):
    tensors = load(source)
    layers = {f"model.layers.{index}.mlp.experts": {"quant_algo": "IQ2_XXS"} for index in range(2)}
    for name in [name for name in tensors if "experts" in name]:
        tensors[name] = torch.ones(len(tensors[name]), 1, 66, dtype=torch.uint8)
    layers["lm_head"] = {"quant_algo": "FP8"}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return save(folder, tensors, read_json(source) | {"quantization_config": config})


LUT_B = {"targets": ["re:.*experts.*"], "weights": {"num_bits": 3, "type": "codebook", "strategy": "block"}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (gptq_config(bits=3), "3-bit int in groups of 128"),
        (gptq_config(group=16), "in groups of 16"),
        (gptq_config(checkpoint_format="marlin"), "packed as marlin"),
        (gptq_config(pack_dtype="int16"), "in int16"),
        (gptq_config(dynamic={"+:.*experts": {"bits": 2, "group_size": 256}}), "2-bit"),
        (awq_config(version="gemv"), "packed as gemv"),
        (auto_round_config(data_type="nv_fp"), "nv_fp"),
        (auto_round_config(act_bits=8), "8-bit activations"),
        (compressed_tensors_config(group_of(bits=5)), "int5 by group of 128"),
        (compressed_tensors_config(group_of(), LUT_B), "codebook3"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "hqq"}, "hqq"),
        (iq2, "IQ2_XXS"),
    ],
)
def test_what_cannot_be_read_is_named_and_gets_no_verdict(small, config, words, tmp_path):
    if callable(config):
        folder = config(small, tmp_path)
    else:
        folder, _ = write(small, tmp_path, config, pack_quantized if "config_groups" in config else gptq)
    for command in (moeconv.inspect, moeconv.verify):
        with pytest.raises(MoeconvError, match=f"{words}.*cannot read") as raised:
            command(folder)
        assert not isinstance(raised.value, Malformed)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 130)
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "-:.", "(", "4"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bits", "-:", "(", ".*"]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("config", [gptq_config(), awq_config(), auto_round_config()], ids=lambda c: c["quant_method"])
def test_no_setting_crashes_the_headers(small, config, tmp_path):
    folder, _ = write(small, tmp_path / "model", config, awq if "zero_point" in config else gptq)
    keys = [*config, "dynamic", "modules_in_block_to_quantize", "checkpoint_format", "act_bits", "pack_dtype"]

    @settings(max_examples=25)
    @given(st.sampled_from(keys[1:]), JSON)
    def check(key, value):
        changed = read_json(small) | {"quantization_config": config | {key: value}}
        (folder / "config.json").write_text(json.dumps(changed))
        try:
            moeconv.verify(folder, headers_only=True)
        except MoeconvError as error:
            assert "cannot read" in str(error)

    check()
