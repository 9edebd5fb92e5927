"""Means over a text's tokens, with standard errors that allow for related neighbours."""

import torch
from torch import Tensor

from moeconv.report import Estimate, binomial_error

_SPAN_TOKENS = 64  # neighbours' errors are related, so standard errors come from the means of spans
_MAX_LOSS = 100.0  # keeps a broken model's perplexity finite


def estimate_mean(values: Tensor) -> Estimate:
    """Estimate the mean of one value per token, given in the text's order."""
    flat = values.flatten()
    spans = flat.tensor_split(max(len(flat) // _SPAN_TOKENS, 2))
    span_means = torch.stack([span.mean() for span in spans])
    error_by_span = span_means.std() / len(spans) ** 0.5
    # A few spans may agree by chance, so the error is at least what independent tokens would give.
    error_by_token = flat.std() / len(flat) ** 0.5
    return Estimate(float(flat.mean()), float(max(error_by_span, error_by_token)))


def estimate_share(values: Tensor) -> Estimate:
    """Estimate the mean of values between 0 and 1. Its error is at least the binomial's."""
    mean = estimate_mean(values)
    return Estimate(mean.value, max(mean.standard_error, binomial_error(mean.value, values.numel())))


def estimate_perplexity(losses: Tensor) -> Estimate:
    """Estimate the perplexity from each token's negative log-probability."""
    loss = estimate_mean(losses)
    mean_and_error = torch.tensor([loss.value, loss.standard_error], dtype=torch.float64)
    mean, error = mean_and_error.nan_to_num(_MAX_LOSS).clamp(max=_MAX_LOSS)
    return Estimate(float(mean.exp()), float(mean.exp() * error))
