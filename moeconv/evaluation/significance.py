"""The verdict on a task: a one-sided test of whether the score dropped. Scores are out of 100."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

from moeconv.errors import MoeconvError
from moeconv.report import TaskResult

ALPHA = 0.05  # the chance of failing a model that is as good as its reference
BETA = 0.2  # the chance of passing a model that has dropped by the smallest detectable amount
SIGMA = 50.0  # the largest standard deviation that one right-or-wrong sample can have
_Z_ALPHA = NormalDist().inv_cdf(1 - ALPHA)
_Z_BETA = NormalDist().inv_cdf(1 - BETA)


def unpaired(task: str, metric: str, scores: Sequence[float], reference: float) -> TaskResult:
    """Test the samples' scores against a known score, which is taken to come from as many samples."""
    standard_error = SIGMA * math.sqrt(2 / len(scores))
    require_positive_reference(task, reference)
    _require_zero_would_fail(task, reference, len(scores), standard_error)
    return _verdict(task, metric, scores, reference=reference, test="unpaired", standard_error=standard_error)


def paired(task: str, metric: str, scores: Sequence[float], references: Sequence[float]) -> TaskResult:
    """Test the samples' scores against the source's on the same samples.

    For right-or-wrong answers this is McNemar's test: only the samples on which the models differ carry noise.
    """
    require_pairable(task, references)
    standard_error = _paired_standard_error(scores, references)
    return _verdict(task, metric, scores, reference=fmean(references), test="paired", standard_error=standard_error)


def require_positive_reference(task: str, reference: float) -> None:
    if not 0 < reference <= 100:
        raise MoeconvError(
            f"The reference score on {task} is {reference:g}, so no drop could show. Check the task and the reference."
        )


def require_pairable(task: str, references: Sequence[float]) -> None:
    """Raise if no model could fail a paired test against these scores."""
    reference = fmean(references)
    require_positive_reference(task, reference)
    zeros = [0.0] * len(references)
    _require_zero_would_fail(task, reference, len(references), _paired_standard_error(zeros, references))


def _require_zero_would_fail(task: str, reference: float, samples: int, standard_error: float) -> None:
    """`standard_error` is the one that a model which scores zero would have."""
    if reference <= _Z_ALPHA * standard_error:
        raise MoeconvError(
            f"With {samples} samples of {task} and a reference of {reference:.3g}, even a score of zero would pass. "
            "Raise --limit."
        )


def _paired_standard_error(scores: Sequence[float], references: Sequence[float]) -> float:
    squares = math.fsum((score - reference) ** 2 for score, reference in zip(scores, references, strict=True))
    # Seeing no difference in n samples still allows a rate of about 3 in n.
    return math.sqrt(max(squares, 3 * 100**2)) / len(scores)


def _verdict(
    task: str, metric: str, scores: Sequence[float], *, reference: float, test: str, standard_error: float
) -> TaskResult:
    score = fmean(scores)
    threshold = reference - _Z_ALPHA * standard_error
    return TaskResult(
        task=task,
        metric=metric,
        samples=len(scores),
        score=score,
        reference=reference,
        test=test,
        threshold=threshold,
        detectable_drop=(_Z_ALPHA + _Z_BETA) * standard_error,
        passed=score >= threshold,
    )
