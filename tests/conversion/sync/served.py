"""Served checkpoints in every storage scheme, as other tools write them, and a decoder that checks updates to them."""

import pytest
import torch

from moeconv.models.dialects.dialect import Contents
from moeconv.models.dialects.registry import DIALECTS, WRITTEN_DIALECTS
from moeconv.models.dialects.scheme import schemes_of
from moeconv.numerics.elements import Integer
from moeconv.numerics.formats import all_formats
from tests.support.checkpoints import decode, qwen_config, qwen_tensors, save

SIZES = {"layers": 1, "experts": 2, "hidden": 384, "intermediate": 128}
EXPERTS = "model.layers.0.mlp.experts"
DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
}


def scheme_of(fmt, dialect):
    return next(scheme for scheme in schemes_of(all_formats()[fmt]) if scheme.dialect == dialect)


def _cases():
    for fmt in all_formats().values():
        dtypes = [None]
        if fmt.coding.scale_type not in ("e8m0", "bf16"):
            dtypes.append("BF16")
        if fmt.coding.scale_type in ("f32", "e8m0"):
            dtypes.append("F8_E8M0")
        for index, scheme in enumerate(schemes_of(fmt)):
            # A Qwen3-MoE in one format can be in none of these.
            if scheme.families or scheme.tables or (scheme.read_only and scheme.dialect in ("modelopt", "quark")):
                continue
            if isinstance(fmt.coding.element, Integer) and (fmt.source_only or scheme.read_only):
                continue  # tests/models/dialects/test_integers.py has those
            if scheme.dialect not in WRITTEN_DIALECTS:
                continue
            for dtype in dtypes:
                yield pytest.param(scheme, dtype, id=f"{fmt.name}-{index}-{scheme.dialect}-{dtype}")


every_storage_scheme = pytest.mark.parametrize(("scheme", "scale_dtype"), list(_cases()))


def trainer_weights():
    """Rows differ in size, so that a scale in the wrong place shows."""
    weights = qwen_tensors(**SIZES, seed=1)
    for index, tensor in enumerate(weights.values()):
        if tensor.ndim == 2:
            tensor *= torch.logspace(-0.5, 0.5, len(tensor))[:, None] * (1 + index % 3)
    return weights


def stacked(weights, transposed=False):
    """Return the weights with their experts stacked, as transformers holds them."""

    def stack(name):
        return torch.stack([weights[f"{EXPERTS}.{index}.{name}_proj.weight"] for index in range(SIZES["experts"])])

    stacks = {"gate_up_proj": torch.cat([stack("gate"), stack("up")], 1), "down_proj": stack("down")}
    rest = {name: tensor for name, tensor in weights.items() if EXPERTS not in name}
    return rest | {f"{EXPERTS}.{name}": tensor.mT if transposed else tensor for name, tensor in stacks.items()}


def is_quantized(name):
    return EXPERTS in name or "_proj" in name


def is_stored_in(scheme, name, weight):
    return is_quantized(name) and scheme.may_hold(name) and not (scheme.stacked and weight.ndim == 2)


def part_names(scheme, name):
    """Return the stored tensors' names for a weight, by part."""
    if name.endswith(".weight"):
        return {part: name.removesuffix("weight") + suffix for part, suffix in scheme.suffixes.items()}
    names = {part: f"{name}_{suffix}" for part, suffix in scheme.suffixes.items()}
    return names if scheme.stacked else names | {"codes": name}


def make_served(folder, scheme, weights, scale_dtype=None):
    """Its quantized tensors hold zeros, since an update depends only on their names, shapes and dtypes."""
    tensors = {}
    for name, weight in weights.items():
        if not is_stored_in(scheme, name, weight):
            tensors[name] = weight
            continue
        for part, stored in DIALECTS[scheme.dialect].tensors(scheme, "", tuple(weight.shape)).items():
            shape = weight.shape[:1] if weight.ndim == 3 and part.endswith("_scale") else stored.shape
            dtype = stored.dtype
            if scale_dtype and "scale" in part and dtype != "F8_E4M3":
                dtype = scale_dtype
            tensors[part_names(scheme, name)[part]] = torch.zeros(shape).to(DTYPES[dtype])
    declared = DIALECTS[scheme.dialect].declare(Contents({scheme: []}, [], "bfloat16"))
    return save(folder, tensors, qwen_config(**SIZES) | {"quantization_config": declared})


def decoded(scheme, update, name):
    """The weight in float64, from the tensors of an update."""
    parts = {part: update[key].cpu() for part, key in part_names(scheme, name).items() if part != "input_scale"}
    if scheme.stacked:
        parts["codes"] = parts["codes"].flatten(2)
    if parts["codes"].ndim == 2:
        return _decoded_matrix(scheme, parts)
    experts = [{part: tensor[index] for part, tensor in parts.items()} for index in range(len(parts["codes"]))]
    return torch.stack([_decoded_matrix(scheme, expert) for expert in experts])


def _decoded_matrix(scheme, parts):
    codes = parts["codes"]
    tensors = {"m.weight": codes.view(torch.uint8) if scheme.format.coding.element_type == "e2m1" else codes}
    if "block_scales" in parts:
        scales = parts["block_scales"]
        tensors["m.weight_scale"] = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    if "global_scale" in parts:
        tensors["m.weight_global_scale" if scheme.reciprocal else "m.weight_scale_2"] = parts["global_scale"].double()
    return decode(tensors, "m")


def assert_decodes_to(scheme, update, weights):
    for name, weight in weights.items():
        if not is_stored_in(scheme, name, weight):
            assert torch.equal(update[name].cpu(), weight)
            continue
        actual = decoded(scheme, update, name)
        expected = weight.double()
        row_errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        element = scheme.format.coding.element
        if element.bits == 4:
            assert row_errors.max() < 0.18, name
        elif isinstance(element, Integer):
            assert row_errors.max() < 0.025, name
        else:
            assert row_errors.max() < 0.04, name
            # Half a step of E4M3. Codes that were chosen for another scale than the stored one exceed it.
            large = expected.abs() > expected.abs().max() / 1000
            assert ((actual - expected) / expected)[large].abs().max() < 1 / 17 + 1e-6, name
