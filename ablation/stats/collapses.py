"""Which runs of an arm have collapsed, and how often that may happen."""

from math import sqrt

import numpy as np

# Shares of the arm's usual success. A run under the first has collapsed, and one under the second beyond doubt.
COLLAPSED, FAILED = 2 / 3, 1 / 4
BOUND_CONFIDENCE = 0.95

_LEAST_DROP = 0.1
_NOISE_DEVIATIONS = 3


def runs_under(share: float, table: np.ndarray) -> np.ndarray:
    """For each row of a seeds x items table, whether it is under `share` of the rows' upper quartile, beyond noise."""
    runs, items = table.mean(1), table.shape[1]
    usual = float(np.quantile(runs, 0.75))
    noise = _NOISE_DEVIATIONS * sqrt(usual * (1 - usual) / items) if items > 1 else 0.0
    return runs < min(usual * share, usual - max(_LEAST_DROP, noise))


def rate_bound(collapses: int, runs: int) -> float:
    """Clopper and Pearson's exact upper bound on the rate."""
    from scipy.special import betaincinv

    return float(betaincinv(collapses + 1, runs - collapses, BOUND_CONFIDENCE)) if collapses < runs else 1.0
