"""Which runs of an arm have collapsed, and how often that may happen."""

from math import sqrt
from typing import NamedTuple

import numpy as np


class Line(NamedTuple):
    share: float  # of the arm's usual success
    drop: float  # the further fall that it asks for, past the least that is neither small nor noise


COLLAPSED, FAILED = Line(2 / 3, 0.0), Line(1 / 4, 0.1)  # a run under the second has collapsed beyond doubt
BOUND_CONFIDENCE = 0.95

_LEAST_DROP = 0.1
_NOISE_DEVIATIONS = 3


def runs_under(line: Line, table: np.ndarray) -> np.ndarray:
    """For each row of a seeds x items table, whether it lies that far below the upper quartile of the rows."""
    runs, items = table.mean(1), table.shape[1]
    usual = float(np.quantile(runs, 0.75))
    noise = _NOISE_DEVIATIONS * sqrt(usual * (1 - usual) / items) if items > 1 else 0.0
    return runs < min(usual * line.share, usual - max(_LEAST_DROP, noise) - line.drop)


def rate_bound(collapses: int, runs: int) -> float:
    """Clopper and Pearson's exact upper bound on the rate."""
    from scipy.special import betaincinv

    return float(betaincinv(collapses + 1, runs - collapses, BOUND_CONFIDENCE)) if collapses < runs else 1.0
