"""Runs attention on a few sequences at a time, since some kinds take memory by the square of the length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_TOKENS_AT_ONCE = 4096
# These arguments are `[length, length]`, which looks like a row for each sequence if there are that many.
_SAME_FOR_ALL = ("relative_distance",)


def run_in_batches(layer: nn.Module, experts: nn.Module | None, norms: list[nn.Module]) -> None:
    """Make each part of a layer that has linears work in batches. The experts and their norms see the whole batch."""
    for child in layer.children():
        inside = set(child.modules())
        if experts in inside:
            continue
        if inside.isdisjoint(norms) and any(isinstance(grandchild, nn.Linear) for grandchild in child.children()):
            is_attention = "Attention" in type(child).__name__
            child.forward = partial(_forward_in_batches, child.forward, is_attention)
        else:
            run_in_batches(child, experts, norms)


def _forward_in_batches(forward: Callable[..., Any], is_attention: bool, /, *arguments: Any, **options: Any) -> Any:
    """Call a module's `forward` on parts of the batch, and join the results."""
    hidden = arguments[0] if arguments else options["hidden_states"]
    sequence_count = len(hidden)
    batch_size = max(_TOKENS_AT_ONCE // hidden.shape[1], 1)
    can_split = all(_can_split(value, sequence_count) for value in (*arguments, *options.values()))
    if hidden.ndim != 3 or sequence_count <= batch_size or not can_split:
        return forward(*arguments, **options)

    outputs: list[Any] = []
    for start in range(0, sequence_count, batch_size):
        batch = slice(start, start + batch_size)
        batch_options = {
            key: value if key in _SAME_FOR_ALL else _select(value, batch, sequence_count)
            for key, value in options.items()
        }
        output = forward(*_select(arguments, batch, sequence_count), **batch_options)
        if is_attention and isinstance(output, tuple) and getattr(output[1], "ndim", 0) == 4:
            output = (output[0], None, *output[2:])  # the second item is the attention map, which is large
        outputs.append(output)
    return _join(outputs)


def _can_split(argument: Any, sequence_count: int) -> bool:
    """A KV cache holds the whole batch, and so does a dictionary through which layers share keys and values."""
    if isinstance(argument, tuple):
        return all(_can_split(item, sequence_count) for item in argument)
    if type(argument) is dict:
        return bool(argument) and not _is_by_sequence(tuple(argument.values()), sequence_count)
    return argument is None or isinstance(argument, Tensor | int | float | str)


def _is_by_sequence(argument: Any, sequence_count: int) -> bool:
    if isinstance(argument, tuple):
        return any(_is_by_sequence(item, sequence_count) for item in argument)
    return isinstance(argument, Tensor) and argument.ndim > 1 and len(argument) == sequence_count


def _select(argument: Any, batch: slice, sequence_count: int) -> Any:
    """Return the batch's part of an argument. One that is not given by sequence stays whole."""
    if isinstance(argument, tuple):
        return tuple(_select(item, batch, sequence_count) for item in argument)
    return argument[batch] if _is_by_sequence(argument, sequence_count) else argument


def _join(outputs: list[Any]) -> Any:
    if outputs[0] is None:
        return None
    if isinstance(outputs[0], tuple):
        return tuple(_join(list(items)) for items in zip(*outputs, strict=True))
    return torch.cat(outputs)
