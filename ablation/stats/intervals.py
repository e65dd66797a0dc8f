"""Intervals for differences in success, and bounds on how often an arm's runs collapse."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from math import ceil, exp, floor, hypot, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ablation.errors import UsageError, require

POWER = 0.8
_MAX_SEEDS = 10**9
_EDGE = 1e-3  # keeps the logit finite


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
    noise: float = 0.0  # of one item on one seed; `seed` includes its mean over the items

    def on_items(self, items: int) -> "Spread":
        """As it would be if so many items were evaluated."""
        of_runs = max(0.0, self.seed**2 - self.noise**2 / self.items)
        return replace(self, seed=sqrt(of_runs + self.noise**2 / items) if self.noise else self.seed, items=items)

    def parts(self, confidence: float) -> tuple[float, float]:
        """The seeds' and the items' part of the half-width."""
        seed_part = _t(self.seeds - 1, confidence) * self.seed / sqrt(self.seeds)
        return seed_part, _t(self.items - 1, confidence) * self.item / sqrt(self.items) if self.item else 0.0

    def half_width(self, confidence: float) -> float:
        return hypot(*self.parts(confidence))

    def detectable(self, confidence: float) -> float:
        """The true difference whose interval excludes zero with the chance `POWER`."""
        return self.half_width(confidence) + self.half_width(2 * POWER - 1)


def _t(degrees: float, confidence: float) -> float:
    from scipy.special import stdtrit  # `make gpu-check` asks for no interval, and runs without scipy

    return float(stdtrit(degrees, (1 + confidence) / 2))


def spread(baseline: ArrayLike, candidate: ArrayLike) -> Spread:
    """The seed and item components of two seeds x items tables' differences."""
    before, after = paired_tables(baseline, candidate)
    return _spread(after - before)


def _spread(differences: np.ndarray) -> Spread:
    seeds, items = differences.shape
    by_seed, by_item = differences.mean(1), differences.mean(0)
    item_variance = residual_square = 0.0
    if items > 1:
        residuals = differences - by_seed[:, None] - by_item + differences.mean()
        residual_square = (residuals**2).sum() / ((seeds - 1) * (items - 1))
        item_variance = max(0.0, by_item.var(ddof=1) - residual_square / seeds)
    return Spread(float(by_seed.std(ddof=1)), sqrt(item_variance), seeds, items, sqrt(residual_square))


def compare(baseline: ArrayLike, candidate: ArrayLike, *, confidence: float = 0.95) -> Interval:
    """Candidate minus baseline, from two seeds x items tables of success.

    A paired Student t over the per-seed means, widened by the item component of the table of differences. For shares
    from 0 to 1, it is stretched near those ends, and is no narrower than items without variation allow.
    """
    require(0 < confidence < 1, f"confidence is a share such as 0.95, not {confidence}.")
    before, after = paired_tables(baseline, candidate)
    differences = after - before
    if not are_shares(before, after):
        return mean_interval(differences, confidence=confidence)
    mean, (seed_part, item_part) = float(differences.mean()), _spread(differences).parts(confidence)
    seeds, items = differences.shape
    least = _unseen_share(items, confidence) * float((np.ptp(differences, axis=0) < 1e-12).mean()) if items > 1 else 0.0
    runs, quantile = np.array([before.mean(1), after.mean(1)]), _t(seeds - 1, confidence)
    means, half_widths = runs.mean(1).tolist(), (quantile * runs.std(1, ddof=1) / sqrt(seeds)).tolist()
    below, above = (max(least, hypot(seed_part * _stretch(means, half_widths, way), item_part)) for way in (-1, 1))
    return Interval(mean, mean - below, mean + above)


def compare_unpaired(baseline: np.ndarray, candidate: np.ndarray, *, confidence: float = 0.95) -> Interval:
    """Welch's interval from one score for each run, stretched near 0 and 1 as that of `compare` is."""
    sides = baseline, candidate
    means, errors = (
        [float(side.mean()) for side in sides],
        [float(side.std(ddof=1)) / sqrt(len(side)) for side in sides],
    )
    mean, error = means[1] - means[0], hypot(*errors)
    if not error:
        return Interval(mean, mean, mean)
    degrees = 1 / sum((own / error) ** 4 / (len(side) - 1) for own, side in zip(errors, sides, strict=True))
    # Three runs that happen to agree would otherwise borrow the degrees of freedom of a much larger arm.
    degrees = min(degrees, 2 * (min(map(len, sides)) - 1))
    half_widths = [_t(len(side) - 1, confidence) * own for own, side in zip(errors, sides, strict=True)]
    below, above = (_t(degrees, confidence) * error * _stretch(means, half_widths, way) for way in (-1, 1))
    return Interval(mean, mean - below, mean + above)


def _unseen_share(items: int, confidence: float) -> float:
    """The largest share of all items that a sample of so many can miss altogether: about 3 / items at 95%."""
    return 1 - (1 - confidence) ** (1 / items)


def items_to_see(share: float, confidence: float) -> int:
    """The fewest items whose unseen share is under `share`."""
    return floor(log(1 - confidence) / log(1 - share)) + 1


def _stretch(means: list[float], half_widths: list[float], way: int) -> float:
    """Near 0 or 1, runs stray rarely and far, and only inwards, so a few of them understate that side.

    Each arm's own half-width is laid out along the logit scale, and the factor is the square of how much they grow.
    """
    if not (plain := hypot(*half_widths)):
        return 1.0
    return max(1.0, hypot(_reach(means[0], -way * half_widths[0]), _reach(means[1], way * half_widths[1])) / plain) ** 2


def _reach(mean: float, step: float) -> float:
    mean = min(max(mean, _EDGE), 1 - _EDGE)
    logit = log(mean / (1 - mean)) + step / (mean * (1 - mean))
    return 1 / (1 + exp(min(-logit, 700))) - mean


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
    """The Student t interval of a mean over seeds. A seeds x items table also gets its item component."""
    table = np.asarray(values, float)
    table = table.reshape(len(table), -1)
    mean, half_width = float(table.mean()), _spread(table).half_width(confidence)
    return Interval(mean, mean - half_width, mean + half_width)


def are_shares(*tables: np.ndarray) -> bool:
    return all(table.min() >= 0 and table.max() <= 1 for table in tables)


def paired_tables(baseline: ArrayLike, candidate: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    try:
        before, after = np.asarray(baseline, float), np.asarray(candidate, float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"A comparison needs two tables of numbers, with every item on every seed: {error}") from error
    require(
        before.ndim == 2 and before.shape == after.shape and before.shape[0] >= 2 and before.shape[1] >= 1,
        "A comparison needs two seeds x items tables of one shape, with 2 seeds or more; "
        f"got {before.shape} and {after.shape}.",
    )
    finite = np.isfinite(before).all() and np.isfinite(after).all()
    require(finite, "A score is not finite. Score a diverged run 0.")
    return before, after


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
