"""The rule that turns two tables of success into a verdict."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ablation.stats.intervals import Interval, compare

ArmVerdict = Literal["better", "worse", "equivalent", "inconclusive"]

MIN_SEEDS = 3


@dataclass(frozen=True)
class Ruling:
    verdict: ArmVerdict | None = None
    difference: Interval | None = None
    gain_ruled_out: bool = False  # the interval lies below the margin
    reason: str | None = None  # why there is no verdict, or why the interval did not decide it


def judge(difference: Interval, margin: float) -> ArmVerdict:
    if -margin < difference.low and difference.high < margin:
        return "equivalent"
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "inconclusive"


def rule(baseline: ArrayLike, arm: ArrayLike, confidence: float, margin: float) -> Ruling:
    """From two seeds x items tables."""
    before, after = np.asarray(baseline), np.asarray(arm)
    if len(before) < MIN_SEEDS:
        return Ruling(reason=f"A verdict needs {MIN_SEEDS} paired seeds, and it has {len(before)}.")
    difference = compare(before, after, confidence=confidence)
    if not (before.any() or after.any()):
        reason = "No run of either arm solved an item, so the metric cannot tell them apart."
        return Ruling("inconclusive", difference, reason=reason)
    return Ruling(judge(difference, margin), difference, gain_ruled_out=difference.high < margin)


def is_decided(verdict: ArmVerdict | None, gain_ruled_out: bool) -> bool:
    return gain_ruled_out or verdict in ("better", "worse", "equivalent")


def word_for(verdict: ArmVerdict | None, gain_ruled_out: bool) -> str | None:
    """The verdict as a reader sees it."""
    return "no gain" if verdict == "inconclusive" and gain_ruled_out else verdict
