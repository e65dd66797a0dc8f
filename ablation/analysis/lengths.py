"""Whether an arm's answers are longer or shorter than its baseline's, at equal success.

Right and wrong answers differ in length, and so do items. An answer is therefore only set against the baseline's
answers to the same item, on the same seed, that the verifier judged the same way.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ablation.analysis.verdicts import MIN_SEEDS
from ablation.records import Evaluation, ItemOutcome
from ablation.stats.intervals import Interval, mean_interval


def length_difference(
    pairs: Sequence[tuple[Evaluation, Evaluation]], metric: str, outcomes: Sequence[bool], confidence: float
) -> Interval | None:
    """Arm minus baseline, in tokens, over answers that are right (True) or not. None if too few seeds have any."""
    rows = []
    for before, after in pairs:
        matched = [_matched(*items, metric, outcomes) for items in zip(before.items, after.items, strict=True)]
        totals, counts = (np.array(before.by_problem(column)) for column in zip(*matched, strict=True))
        if counts.any():
            # Each item's pull on a ratio of sums. The row's mean is that ratio, and its spread is the items' part.
            mean = totals.sum() / counts.sum()
            rows.append(mean + (totals - mean * counts) / counts.mean())
    return mean_interval(rows, confidence=confidence) if len(rows) >= MIN_SEEDS else None


def _matched(before: ItemOutcome, after: ItemOutcome, metric: str, outcomes: Sequence[bool]) -> tuple[float, float]:
    """The summed difference in length, and the number of answers that both sides can match."""
    total = count = 0.0
    for outcome in outcomes:
        usual, own = ([n for right, n in item.answers(metric) if right == outcome] for item in (before, after))
        if matches := min(len(usual), len(own)):
            total, count = total + matches * (fmean(own) - fmean(usual)), count + matches
    return total, count
