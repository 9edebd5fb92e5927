import math

import pytest
import torch

from moeconv.evaluation.estimates import estimate_mean, estimate_share


@pytest.mark.parametrize("tokens", [100, 127, 4088])
@pytest.mark.parametrize("period", [2, 6, 50, 10**6])
def test_errors_are_never_below_those_of_independent_tokens(tokens, period):
    """The disagreements are evenly spaced, so all spans look alike."""
    agrees = (torch.arange(1, tokens + 1) % period > 0).double()
    share = float(agrees.mean())
    binomial = math.sqrt(share * (1 - share) / tokens)
    assert estimate_share(agrees).standard_error >= max(binomial, 1 / tokens)
    assert estimate_mean(agrees).standard_error >= binomial


def test_related_neighbours_widen_the_error():
    long_runs = (torch.arange(4096) // 512 % 2).double()
    assert estimate_share(long_runs).standard_error > 5 * math.sqrt(0.25 / 4096)
