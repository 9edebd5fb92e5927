"""The verdict on a task: a one-sided test of whether the score dropped. Scores are out of 100."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

from moeconv.errors import MoeconvError
from moeconv.report import TaskResult

ALPHA, BETA = 0.05, 0.2  # the chances of failing a sound model, and of passing the smallest detectable drop
SIGMA = 50.0  # of one sample's score; no right-or-wrong score has more
_Z_ALPHA, _Z_BETA = NormalDist().inv_cdf(1 - ALPHA), NormalDist().inv_cdf(1 - BETA)


def unpaired(task: str, metric: str, scores: Sequence[float], reference: float) -> TaskResult:
    spread = SIGMA * math.sqrt(2 / len(scores))
    require_power(task, reference, len(scores), spread)
    return _verdict(task, metric, scores, reference, "unpaired", spread)


def paired(task: str, metric: str, scores: Sequence[float], references: Sequence[float]) -> TaskResult:
    """McNemar's test, when answers are right or wrong: only samples on which the models differ carry noise."""
    reference = fmean(references)
    require_power(task, reference, len(scores), _paired_spread([0.0] * len(scores), references))
    return _verdict(task, metric, scores, reference, "paired", _paired_spread(scores, references))


def require_power(task: str, reference: float, samples: int, spread: float) -> None:
    """`spread` is the standard error that a model which scores zero would have."""
    if not 0 < reference <= 100:
        raise MoeconvError(
            f"The reference score on {task} is {reference:g}, so no drop could show. Check the task and the reference."
        )
    if reference <= _Z_ALPHA * spread:
        raise MoeconvError(
            f"With {samples} samples of {task} and a reference of {reference:.3g}, even a score of zero would pass. "
            "Raise --limit."
        )


def _paired_spread(scores: Sequence[float], references: Sequence[float]) -> float:
    squares = math.fsum((ours - theirs) ** 2 for ours, theirs in zip(scores, references, strict=True))
    # Seeing no difference in n samples still allows a rate of about 3 in n.
    return math.sqrt(max(squares, 3 * 100**2)) / len(scores)


def _verdict(task: str, metric: str, scores: Sequence[float], reference: float, test: str, spread: float) -> TaskResult:
    score, threshold = fmean(scores), reference - _Z_ALPHA * spread
    return TaskResult(
        task, metric, len(scores), score, reference, test, threshold, (_Z_ALPHA + _Z_BETA) * spread, score >= threshold
    )
