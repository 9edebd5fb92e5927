"""Runs attention on a few sequences at a time, since some kinds take memory by the square of the length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TOKENS_AT_ONCE = 4096


def forward_in_batches(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a module's `forward` on parts of the batch, and join the results."""
    hidden = arguments[0] if arguments else options["hidden_states"]
    sequence_count = len(hidden)
    batch_size = max(_TOKENS_AT_ONCE // hidden.shape[1], 1)
    # A KV cache holds the whole batch, and cannot be split.
    has_cache = any(hasattr(value, "get_seq_length") for value in (*arguments, *options.values()))
    if hidden.ndim != 3 or sequence_count <= batch_size or has_cache:
        return forward(*arguments, **options)

    outputs: list[Any] = []
    for start in range(0, sequence_count, batch_size):
        batch = slice(start, start + batch_size)
        batch_options = {key: _select(value, batch, sequence_count) for key, value in options.items()}
        output = forward(*_select(arguments, batch, sequence_count), **batch_options)
        if isinstance(output, tuple):
            output = (output[0], None, *output[2:])  # the second item is the attention map, which is large
        outputs.append(output)
    return _join(outputs)


def _select(argument: Any, batch: slice, sequence_count: int) -> Any:
    """Return the batch's part of an argument. One that is not given by sequence stays whole."""
    if isinstance(argument, tuple):
        return tuple(_select(item, batch, sequence_count) for item in argument)
    if isinstance(argument, Tensor) and argument.ndim > 1 and len(argument) == sequence_count:
        return argument[batch]
    return argument


def _join(outputs: list[Any]) -> Any:
    if outputs[0] is None:
        return None
    if isinstance(outputs[0], tuple):
        return tuple(_join(list(items)) for items in zip(*outputs, strict=True))
    return torch.cat(outputs)
