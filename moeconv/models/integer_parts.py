"""Holds the spare parts of integer weights to what the config says: zero points, `g_idx`, and a bias of zeros.

Where they contradict it, each reader gets other weights. So loading raises, and no later step can drop such a part.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects import words
from moeconv.models.dialects.scheme import GROUP_INDEX
from moeconv.models.dialects.stored import StoredWeight
from moeconv.numerics.tensor import QuantizedTensor


def require_symmetric(weights: Sequence[StoredWeight], zero_points: Tensor) -> None:
    """Raises `Malformed` unless all zero points `[matrices, rows, groups]` are in the middle of the codes' range."""
    is_wrong = (zero_points != 0).flatten(1).any(1)
    if not is_wrong.any():
        return
    modules = _modules_where(weights, is_wrong)
    first = zero_points[is_wrong][0]
    if (first == 1).all() or (first == -1).all():
        raise Malformed(
            "zero-points-off-by-one",
            modules,
            f"{modules[0]} is symmetric, and its zero points are one too {'high' if first.max() > 0 else 'low'}. "
            "The checkpoint_format gptq stores each less one, and gptq_v2 and AWQ do not. Correct it.",
        )
    raise Malformed(
        "config-mismatch",
        modules,
        f"{modules[0]} has zero points of its own, and the config calls it symmetric. Correct the config.",
    )


def require_no_bias(first_name: str, biases: Tensor) -> None:
    if biases.any():
        raise MoeconvError(
            f"{first_name}, or another expert's beside it, is not zero, and experts of this form have no bias "
            "that moeconv can read. Start from the unquantized model."
        )


def follow_group_index(weights: Sequence[StoredWeight], stack: QuantizedTensor, index: Tensor) -> QuantizedTensor:
    """Sort the stack's columns by their groups, which `index` gives for each of the weights that has that part.

    Raises `Malformed` if the groups are uneven, or if they are reordered and the config does not say so.
    """
    _, rows, columns = stack.shape
    in_order = torch.arange(columns, device=index.device) // stack.coding.block_of(rows, columns)[1]
    indexed = [weight for weight in weights if GROUP_INDEX in weight.parts]
    if not stack.coding.reordered:
        is_unset = (index == -1).all(1)  # as compressed-tensors leaves it
        if modules := _modules_where(indexed, (index != in_order).any(1) & ~is_unset):
            message = f"The g_idx of {modules[0]} reorders its groups, and the config does not declare desc_act."
            raise Malformed("group-index-invalid", modules, f"{message} Correct the config.")
        return stack

    groups, order = index.sort(stable=True)
    if modules := _modules_where(indexed, (groups != in_order).any(1)):
        message = f"The g_idx of {modules[0]} does not give each group its number of columns."
        raise Malformed("group-index-invalid", modules, f"{message} Download or quantize the model again.")
    bits = stack.coding.element.bits
    codes = words.unpack(stack.codes, bits).gather(2, order[:, None].expand(stack.shape))
    return replace(stack, codes=words.pack(codes, bits).view(stack.codes.dtype), column_places=order.argsort().int())


def _modules_where(weights: Sequence[StoredWeight], mask: Tensor) -> list[str]:
    """A stacked weight stands for all of its matrices."""
    by_weight = mask.view(len(weights), -1).any(1).tolist()
    return [weight.module for weight, is_set in zip(weights, by_weight, strict=True) if is_set]
