"""Compares two models' next-token predictions, or two classifiers' labels, token by token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.models.runner.runner import Runner

_LOGITS_AT_ONCE = 2**23

# Every token of a row but the last predicts the next one. Those positions are numbered row after row. Given a slice
# of them, this returns the finite log-probabilities `[positions, vocabulary]`. A whole text's would not fit in memory.
LogProbabilities = Callable[[slice], Tensor]


@dataclass(frozen=True)
class Comparison:
    """Every field is `[rows, length - 1]`, in float64 on the CPU."""

    kl: Tensor  # the KL divergence from the source, in nats
    same_top: Tensor  # 1 where both models rank the same token first, and otherwise 0
    # The negative log-probability of the token that follows. A classifier has none.
    source_loss: Tensor | None
    loss: Tensor | None


def compare_log_probabilities(
    source: LogProbabilities,
    quantized: LogProbabilities,
    rows: Tensor,
    vocabulary_size: int,
    predicts_tokens: bool = True,
) -> Comparison:
    """Compare two models' predictions for the token ids `rows`, `[rows, length]`, a chunk of positions at a time."""
    next_tokens = rows[:, 1:].reshape(-1, 1)
    chunk_size = max(_LOGITS_AT_ONCE // vocabulary_size, 1)
    kl, same_top, source_loss, loss = [], [], [], []
    for start in range(0, len(next_tokens), chunk_size):
        positions = slice(start, min(start + chunk_size, len(next_tokens)))
        expected = source(positions)
        actual = quantized(positions).to(expected.device)
        next_tokens = next_tokens.to(expected.device)  # this copies only the first time
        kl.append((expected.exp() * (expected - actual)).sum(1))
        same_top.append(expected.argmax(1) == actual.argmax(1))
        if predicts_tokens:
            source_loss.append(-expected.gather(1, next_tokens[positions]))
            loss.append(-actual.gather(1, next_tokens[positions]))

    def by_row(chunks: list[Tensor]) -> Tensor:
        return torch.cat(chunks).double().cpu().view(len(rows), -1)

    if not predicts_tokens:
        return Comparison(kl=by_row(kl), same_top=by_row(same_top), source_loss=None, loss=None)
    return Comparison(kl=by_row(kl), same_top=by_row(same_top), source_loss=by_row(source_loss), loss=by_row(loss))


def log_probabilities_from(runner: Runner, hidden: Tensor) -> LogProbabilities:
    """Return the predictions that follow from a runner's last hidden states, `[rows, length, H]`."""
    predicting = hidden[:, :-1].flatten(0, 1)
    return lambda positions: runner.logits(predicting[positions]).log_softmax(-1)


def compare_predictions(
    source: Runner, source_hidden: Tensor, other: Runner, hidden: Tensor, rows: Tensor
) -> Comparison:
    """Compare two runners' predictions for `rows`, given their last hidden states, `[rows, length, H]`."""
    return compare_log_probabilities(
        log_probabilities_from(source, source_hidden),
        log_probabilities_from(other, hidden),
        rows,
        source.vocabulary_size,
        predicts_tokens=source.kind != "classifier",
    )
