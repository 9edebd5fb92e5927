"""Integer checkpoints as other tools write them. This shares nothing with moeconv's readers."""

from dataclasses import dataclass

import torch

from tests.support.checkpoints import load, read_json, save

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
IN_ORDER = list(range(8))


@dataclass
class Rounded:
    """One matrix. Its codes `[out, in]` and zero points `[out, groups]` are unsigned."""

    bits: int
    codes: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    groups: torch.Tensor  # of each column

    @property
    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()


def rounded(weight, bits=4, group=128, symmetric=True, shuffled=False, signed_scales=False):
    """With `signed_scales`, a group's largest magnitude gets the lowest code, as in AutoRound."""
    weight, columns, half = weight.float(), weight.shape[1], 2 ** (bits - 1)
    groups = torch.arange(columns) // (columns if group == -1 else group)
    if shuffled:
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    members = [weight[:, groups == index] for index in range(int(groups.max()) + 1)]
    low = torch.stack([member.amin(1) for member in members], 1).clamp(max=0)
    high = torch.stack([member.amax(1) for member in members], 1).clamp(min=0)
    if signed_scales:
        scales = torch.where(high > -low, high, low) / -half
    else:
        scales = (2 * torch.maximum(high, -low) if symmetric else high - low) / (2 * half - 1)
    scales = scales.half()
    zeros = torch.full(scales.shape, half) if symmetric else (-low / scales).round().long()
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 2 * half - 1)
    return Rounded(bits, codes, zeros, scales, groups)


def in_words(codes, bits, order=IN_ORDER):
    """Packs the last axis into int32, with the code `order[i]` of each word in its place i from the lowest."""
    per_word = 32 // bits
    by_word = (codes % 2**bits).unflatten(-1, (-1, per_word))[..., order[:per_word]]
    return (by_word << bits * torch.arange(per_word)).sum(-1).int()


def gptq(matrix, less=1):
    return {
        "qweight": in_words(matrix.codes, matrix.bits).T,
        "qzeros": in_words(matrix.zeros.T - less, matrix.bits),
        "scales": matrix.scales.T,
        "g_idx": matrix.groups.int(),
    }


def awq(matrix, order=AWQ_ORDER, zeros_order=AWQ_ORDER):
    return {
        "qweight": in_words(matrix.codes.T, 4, order),
        "qzeros": in_words(matrix.zeros.T, 4, zeros_order),
        "scales": matrix.scales.T,
    }


def pack_quantized(matrix, order=IN_ORDER):
    parts = {
        "weight_packed": in_words(matrix.codes, matrix.bits, order),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor(matrix.codes.shape),
    }
    if len(matrix.zeros.unique()) > 1:
        parts["weight_zero_point"] = in_words(matrix.zeros.T, matrix.bits).T
    if (matrix.groups.diff() < 0).any():
        parts["weight_g_idx"] = matrix.groups.int()
    return parts


def int_quantized(matrix):
    return {"weight": (matrix.codes - matrix.zeros[:, :1]).char(), "weight_scale": matrix.scales}


def gptq_config(bits=4, group=128, symmetric=True, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": False} | more


def awq_config(group=128, **more):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    return config | {"modules_to_not_convert": ["mlp.gate"]} | more


def auto_round_config(packing="auto_round:auto_gptq", bits=4, group=128, symmetric=True, **more):
    config = {"quant_method": "auto-round", "bits": bits, "group_size": group, "sym": symmetric, "data_type": "int"}
    routers = {r".*mlp\.gate$": {"bits": 16}}
    return (
        config | {"packing_format": packing, "block_name_to_quantize": "model.layers", "extra_config": routers} | more
    )


def group_of(bits=4, group=128, symmetric=True, inputs=None, targets=("Linear",), **more):
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric}
    weights |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    if isinstance(inputs, str):
        inputs = {"type": inputs, "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}
    return {"targets": list(targets), "weights": weights | more, "input_activations": inputs}


def compressed_tensors_config(*groups, packing="pack-quantized"):
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }


def write(source, folder, config, store, only="_proj", tensors=None, **rounding):
    """Quantizes the linears with `only` in their names, and returns the folder and the values of those weights.

    `store` turns a `Rounded` into its tensors. `tensors` replaces the source's.
    """
    stored, values = {}, {}
    for name, tensor in (tensors or load(source)).items():
        if only not in name or tensor.ndim != 2:
            stored[name] = tensor
            continue
        matrix = rounded(tensor, **rounding)
        values[name] = matrix.values
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in store(matrix).items()}
    return save(folder, stored, read_json(source) | {"quantization_config": config}), values
