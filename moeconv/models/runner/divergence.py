"""Two models' next-token predictions, token by token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.models.runner.runner import Runner

_LOGITS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Comparison:
    """Each is `[rows, length - 1]`."""

    kl: Tensor
    same_top: Tensor
    source_loss: Tensor
    loss: Tensor


def compare_predictions(
    source: Runner, source_hidden: Tensor, other: Runner, hidden: Tensor, rows: Tensor
) -> Comparison:
    """From the models' last hidden states."""
    step = max(_LOGITS_AT_ONCE // (source.model.config.count("vocab_size") or 1), 1)
    flat = (
        each.flatten(0, 1).split(step)
        for each in (source_hidden[:, :-1], hidden[:, :-1], rows[:, 1:, None].to(hidden.device))
    )
    parts = []
    for theirs, ours, targets in zip(*flat, strict=True):
        wanted, actual = source.logits(theirs).log_softmax(-1), other.logits(ours).log_softmax(-1)
        losses = (-each.gather(1, targets)[:, 0] for each in (wanted, actual))
        parts.append(
            torch.stack([(wanted.exp() * (wanted - actual)).sum(1), wanted.argmax(1) == actual.argmax(1), *losses])
        )
    return Comparison(*torch.cat(parts, 1).double().cpu().unflatten(1, (len(rows), -1)))
