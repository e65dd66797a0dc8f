"""Paired intervals for differences in success and for ratios of cost."""

from dataclasses import dataclass
from math import exp, hypot, sqrt

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from ablation.errors import require


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float


def _t(degrees: int, confidence: float) -> float:
    return float(stdtrit(degrees, (1 + confidence) / 2))


def compare(baseline: ArrayLike, candidate: ArrayLike, *, confidence: float = 0.95) -> Interval:
    """Candidate minus baseline, from two seeds x items tables of success.

    A paired Student t over the per-seed means, widened by the item component of the table of differences.
    """
    before, after = np.asarray(baseline, float), np.asarray(candidate, float)
    require(
        before.ndim == 2 and before.shape == after.shape and before.shape[0] >= 2 and before.shape[1] >= 1,
        f"compare needs two seeds x items tables of one shape, with 2 seeds or more; got {before.shape} and "
        f"{after.shape}.",
    )
    differences = after - before
    require(np.isfinite(differences).all(), "compare was given a value that is not finite. Score a diverged run 0.")
    seeds, items = differences.shape
    mean, by_seed, by_item = float(differences.mean()), differences.mean(1), differences.mean(0)
    half_width = _t(seeds - 1, confidence) * sqrt(by_seed.var(ddof=1) / seeds)
    if items > 1:
        residuals = differences - by_seed[:, None] - by_item + mean
        residual_square = (residuals**2).sum() / ((seeds - 1) * (items - 1))
        item_variance = max(0.0, seeds * by_item.var(ddof=1) - residual_square) / (seeds * items)
        half_width = hypot(half_width, _t(items - 1, confidence) * sqrt(item_variance))
    return Interval(mean, mean - half_width, mean + half_width)


def mean_interval(values: ArrayLike, *, confidence: float = 0.95) -> Interval:
    """The Student t interval of a mean."""
    column = np.asarray(values, float).reshape(-1, 1)
    return compare(np.zeros_like(column), column, confidence=confidence)


def cost_ratio(baseline: ArrayLike, candidate: ArrayLike, *, confidence: float = 0.95) -> Interval:
    """Candidate over baseline, from paired timings: the geometric mean of the ratios."""
    logs = mean_interval(np.log(np.divide(candidate, baseline)), confidence=confidence)
    return Interval(exp(logs.mean), exp(logs.low), exp(logs.high))
