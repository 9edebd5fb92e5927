"""Each family's table is held to transformers' own model, and each family converts.

The weight check cannot see a family that was read wrongly, and these tests can. `--all-families` runs all of them.
"""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moeconv
from moeconv import MoeconvError
from moeconv.models.activation import Activation
from moeconv.models.families.registry import KNOWN, known_families
from moeconv.models.input_bounds import down_input_bound, input_bound
from moeconv.models.model import open_model
from moeconv.models.reference.moe import down_inputs, expert_outputs
from moeconv.numerics.tensor import dequantize
from moeconv.storage.tensors import CPU
from tests.support.checkpoints import load
from tests.support.findings import unexpected_faults
from tests.support.lively import load_in_transformers
from tests.support.weights import relative_error
from tests.support.zoo import FAMILIES, LEFT_OUT, ONLY_MXFP4, ONLY_NVFP4, UNSERVED

# transformers does not mark the experts of these, or holds them twice, so their tables are written by hand.
BY_HAND = ("dbrx", "diffusion_gemma", "ernie4_5_vl_moe", "jetmoe", "llama4")


def test_every_moe_model_in_transformers_has_a_table():
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    has_experts = re.compile(r"^@use_experts_implementation|^class \w+Experts\(", re.MULTILINE)
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    folders = {source.parent.name for source in sources if has_experts.search(source.read_text(encoding="utf-8"))}
    assert "mixtral" in folders
    with_table = {model_type_to_module_name(name) for name in known_families() if name in CONFIG_MAPPING_NAMES}
    lacking = sorted(folders - with_table - LEFT_OUT.keys())
    assert not lacking, f"Add {lacking} to tests/support/zoo.py, and generate their tables as docs/models.md says."


def test_every_family_of_the_zoo_has_a_table():
    assert FAMILIES.keys() <= known_families().keys()


def test_the_table_is_what_the_generator_writes(zoo, model_type):
    from moeconv.models.families.introspection import NotUnderstood, tables
    from moeconv.models.families.introspection.description import describe

    checkpoint = open_model(zoo(model_type)).checkpoint
    if model_type in BY_HAND:
        with pytest.raises(NotUnderstood):
            describe(checkpoint.config, checkpoint.tensors)
        return
    text = (KNOWN / f"{model_type}.toml").read_text()
    assert tables.updated(text, describe(checkpoint.config, checkpoint.tensors)) == text


def counterpart(loaded, experts):
    """The name of transformers' module that holds these weights. It is found by value, so no table's name counts."""
    wanted = experts.down.flatten().sort().values
    for name, parameter in loaded.named_parameters():
        if parameter.numel() == len(wanted) and torch.equal(parameter.flatten().sort().values, wanted):
            owner = name.removesuffix(".weight").rpartition(".")[0]
            return owner.removesuffix(".mlp") if owner.endswith("experts.mlp") else owner  # DBRX nests them
    raise AssertionError("transformers has no such weight")


def call_experts(module, tokens):
    """Expert e takes `tokens[e]`. A norm after each expert is outside the function that is quantized."""
    count, length, width = tokens.shape
    flat = tokens.reshape(-1, width)
    name = type(module).__name__
    if name == "Llama4TextExperts":
        return module(flat)
    if name == "JetMoeMoE":
        gate, up = module.input_linear(flat, [length] * count).chunk(2, dim=-1)
        return module.output_linear(module.activation(gate) * up, [length] * count)
    if getattr(module, "has_post_expert_norm", False):
        module.post_expert_norm.forward = lambda hidden, *_: hidden
    return module(flat, torch.arange(count).repeat_interleave(length)[:, None], torch.ones(len(flat), 1))


def decoded_mlps(model):
    for layer in model.layers:
        for mlp in layer.mlps:
            experts = model.stored(mlp).load(model.folder, range(mlp.count), CPU)
            yield layer, mlp, experts.map(lambda stack: dequantize(stack).float())


def test_every_mlp_computes_what_it_does_in_transformers(zoo, model_type):
    model, loaded = open_model(zoo(model_type)), load_in_transformers(zoo(model_type))
    generator = torch.Generator().manual_seed(0)
    for _, mlp, experts in decoded_mlps(model):
        module = loaded.get_submodule(counterpart(loaded, experts))
        # Gate's and up's outputs have an RMS of 1, 10 and 100, which reaches every clamp.
        for size in (1, 10, 100):
            tokens = (
                torch.randn(mlp.count, 8, mlp.hidden, generator=generator) * size / experts.up[0].norm(dim=1).mean()
            )
            expected = call_experts(module, tokens) if mlp.role == "routed" else module(tokens)
            assert relative_error(expert_outputs(experts, tokens), expected.view_as(tokens)) < 2e-6, mlp.module
        if mlp.activation != Activation() and mlp.activation.largest_output < torch.inf:
            unclamped = replace(experts, activation=Activation())
            assert relative_error(expert_outputs(unclamped, tokens), expected.view_as(tokens)) > 1


def run_language_model(loaded):
    ids = torch.randint(3, 200, (1, 16), generator=torch.Generator().manual_seed(0))
    if hasattr(loaded, "thinker"):
        loaded = loaded.thinker
    if loaded.config.model_type == "diffusion_gemma":
        loaded = loaded.model.encoder
    loaded(input_ids=ids, use_cache=False)


def test_the_input_bounds_hold_and_come_from_the_right_norm(zoo, model_type):
    model, loaded = open_model(zoo(model_type)), load_in_transformers(zoo(model_type))
    mlps = list(decoded_mlps(model))
    inputs = {}
    for _, mlp, experts in mlps:
        module = loaded.get_submodule(counterpart(loaded, experts))
        module.register_forward_pre_hook(lambda _, arguments, name=mlp.module: inputs.update({name: arguments[0]}))
    run_language_model(loaded)

    for layer, mlp, experts in mlps:
        if model_type == "flex_olmo":  # it norms only outputs
            with pytest.raises(MoeconvError, match="no norm"):
                input_bound(model, layer, mlp)
            continue
        if mlp.stored_under:  # no text reaches a second set of experts
            continue
        bound = input_bound(model, layer, mlp)
        tokens = inputs[mlp.module].reshape(-1, mlp.hidden)
        # The zoo's norms have gains of 1 and 32, so a bound from the wrong one is too small or far too large.
        assert 0.15 < (tokens / bound.gain).norm(dim=1).max() < 1.001, mlp.module
        assert tokens.abs().max() <= bound.amax
        assert down_inputs(experts, tokens.expand(mlp.count, -1, -1)).abs().max() <= down_input_bound(experts, bound)


def test_top_k_is_the_one_that_the_zoo_sets(zoo, model_type):
    assert moeconv.inspect(zoo(model_type)).top_k == (1 if model_type == "zaya" else 2)


@pytest.mark.parametrize("fmt", ["fp8-block", "nvfp4"])
def test_it_converts_verifies_and_decodes(zoo, model_type, fmt, tmp_path):
    source = zoo(model_type)
    if model_type in ONLY_MXFP4 or (model_type, fmt) == ("flex_olmo", "nvfp4"):
        with pytest.raises(MoeconvError, match="mxfp4"):
            moeconv.quantize(source, tmp_path / "out", format=fmt, device="cpu")
        fmt = "mxfp4"
    if model_type in ONLY_NVFP4 and fmt != "nvfp4":
        with pytest.raises(MoeconvError, match="loads only as nvfp4"):
            moeconv.quantize(source, tmp_path / "out", format=fmt, device="cpu")
        return
    report = moeconv.quantize(source, tmp_path / "out", format=fmt, device="cpu")
    assert not any("unknown" in warning for warning in report.warnings)
    verification = moeconv.verify(tmp_path / "out", source=source, device="cpu")
    assert not unexpected_faults(verification, model_type) and verification.sound != (model_type in UNSERVED)

    moeconv.dequantize(tmp_path / "out", tmp_path / "decoded", device="cpu")
    before, after = open_model(source), open_model(tmp_path / "decoded")
    changed = {
        name for model in (before, after) for layer in model.layers for mlp in layer.mlps for name in mlp.all_weights()
    }
    original, decoded = load(source), load(tmp_path / "decoded")
    assert original.keys() - changed == decoded.keys() - changed
    assert all(torch.equal(original[name], decoded[name]) for name in original.keys() - changed)  # the towers too
    for (_, mlp, first), (_, _, second) in zip(decoded_mlps(before), decoded_mlps(after), strict=True):
        for projection in mlp.projections:
            error = relative_error(second.projections[projection], first.projections[projection])
            assert error < 0.13 and (error > 0.01 or mlp.role != "routed"), mlp.module
