"""Paired intervals for differences in success."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from math import ceil, hypot, sqrt

import numpy as np
from numpy.typing import ArrayLike

from ablation.errors import UsageError, require

POWER = 0.8
_MAX_SEEDS = 10**9


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Spread:
    """The standard deviations that make a paired difference uncertain."""

    seed: float  # of the per-seed means
    item: float  # of the items' own effects, without their sampling noise
    seeds: int
    items: int

    def half_width(self, confidence: float) -> float:
        seed_part = _t(self.seeds - 1, confidence) * self.seed / sqrt(self.seeds)
        return hypot(seed_part, _t(self.items - 1, confidence) * self.item / sqrt(self.items) if self.item else 0.0)

    def detectable(self, confidence: float) -> float:
        """The true difference whose interval excludes zero with the chance `POWER`."""
        return self.half_width(confidence) + self.half_width(2 * POWER - 1)


def _t(degrees: int, confidence: float) -> float:
    from scipy.special import stdtrit  # `make gpu-check` asks for no interval, and runs without scipy

    return float(stdtrit(degrees, (1 + confidence) / 2))


def spread(baseline: ArrayLike, candidate: ArrayLike) -> Spread:
    """The seed and item components of two seeds x items tables' differences."""
    return _spread(_differences(baseline, candidate))


def _spread(differences: np.ndarray) -> Spread:
    seeds, items = differences.shape
    by_seed, by_item = differences.mean(1), differences.mean(0)
    item_variance = 0.0
    if items > 1:
        residuals = differences - by_seed[:, None] - by_item + differences.mean()
        residual_square = (residuals**2).sum() / ((seeds - 1) * (items - 1))
        item_variance = max(0.0, by_item.var(ddof=1) - residual_square / seeds)
    return Spread(float(by_seed.std(ddof=1)), sqrt(item_variance), seeds, items)


def compare(baseline: ArrayLike, candidate: ArrayLike, *, confidence: float = 0.95) -> Interval:
    """Candidate minus baseline, from two seeds x items tables of success.

    A paired Student t over the per-seed means, widened by the item component of the table of differences.
    """
    require(0 < confidence < 1, f"confidence is a share such as 0.95, not {confidence}.")
    differences = _differences(baseline, candidate)
    mean, half_width = float(differences.mean()), _spread(differences).half_width(confidence)
    return Interval(mean, mean - half_width, mean + half_width)


def size_to_detect(seen: Spread, difference: float, confidence: float) -> Spread | None:
    """`seen` with the seeds and items that would detect `difference`; None if none would."""
    if replace(seen, seeds=_MAX_SEEDS, items=_MAX_SEEDS).detectable(confidence) >= difference / 2:
        return None
    # Seeds do not shrink the item component, so items grow until it takes at most half of the variance allowed.
    item_share = (replace(seen, seed=0.0).detectable(confidence) / difference) ** 2
    items = max(seen.items, ceil(2 * item_share * seen.items))

    def is_enough(seeds: int) -> bool:
        return replace(seen, seeds=seeds, items=items).detectable(confidence) <= difference

    return replace(seen, seeds=bisect_left(range(_MAX_SEEDS), True, lo=seen.seeds, key=is_enough), items=items)


def mean_interval(values: ArrayLike, *, confidence: float = 0.95) -> Interval:
    """The Student t interval of a mean."""
    column = np.asarray(values, float).reshape(-1, 1)
    return compare(np.zeros_like(column), column, confidence=confidence)


def _differences(baseline: ArrayLike, candidate: ArrayLike) -> np.ndarray:
    try:
        before, after = np.asarray(baseline, float), np.asarray(candidate, float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"compare needs two tables of numbers, with every item on every seed: {error}") from error
    require(
        before.ndim == 2 and before.shape == after.shape and before.shape[0] >= 2 and before.shape[1] >= 1,
        f"compare needs two seeds x items tables of one shape, with 2 seeds or more; got {before.shape} and "
        f"{after.shape}.",
    )
    finite = np.isfinite(before).all() and np.isfinite(after).all()
    require(finite, "compare was given a value that is not finite. Score a diverged run 0.")
    return after - before
